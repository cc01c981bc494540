"""The `*_copy` operators, which give what a view shows in contiguous memory of its own."""

from __future__ import annotations

from typing import Any

from opweave.core import devices
from opweave.core.dispatch.arguments import map_tensors
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.operators import reshaping, splits, strided, views
from opweave.operators.declare import Declaration, Expose, composite


def _own_memory(view: Tensor) -> Tensor:
    return view.clone(memory_format=devices.contiguous_format)


def _declare_copy(view: Declaration, expose: Expose = Expose.FUNCTION) -> None:
    (schema,) = view.schemas
    overload = schema.partition("(")[0].partition(".")[2] or "default"
    unaliased = schema.replace("(a -> *)", "").replace("(a)", "")

    @composite(unaliased.replace(view.name, f"{view.name}_copy", 1), expose=expose)
    def copy(*args: Any) -> Any:
        return map_tensors(_own_memory, getattr(getattr(aten, view.name), overload).call(args))


_declare_copy(splits.narrow, Expose.BOTH)
for _view in (
    *(views.alias, views.detach, views.view_, views.view_dtype, views.expand, strided.as_strided),
    *(views.transpose, views.permute, reshaping.t, views.diagonal, views.unfold),
    *(views.unsqueeze, views.squeeze, views.squeeze_one, views.squeeze_all),
    *(views.select, views.slice_, splits.split_evenly, splits.split_with_sizes, splits.unbind),
):
    _declare_copy(_view)
