"""Making instances of `Tensor` subclasses, and keeping their class through operations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.core.dispatch.arguments import map_tensors
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import without_subclass_overrides
from opweave.core.dispatch.public import add_method, tensor_method
from opweave.core.keys import MAY_REQUIRE_GRAD
from opweave.core.tensor import AnyTensor, Tensor, shallow_copy


@tensor_method
def as_subclass(self: Tensor, cls: type[AnyTensor]) -> AnyTensor:
    """A view of this tensor that is an instance of `cls`."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"expected a subclass of Tensor, not {cls!r}")
    with without_subclass_overrides():
        view = aten.alias(self)
    result = shallow_copy(view, cls)
    result._base, result._autograd = view._base, view._autograd
    result._keys |= view._keys & MAY_REQUIRE_GRAD
    return result


def _make_subclass(cls: type[AnyTensor], data: Tensor, require_grad: bool = False) -> AnyTensor:
    """A leaf of class `cls` on the memory of `data`."""
    return shallow_copy(data, cls).requires_grad_(require_grad)


def __torch_function__(
    cls: type[Tensor],
    func: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Run the function, and give its results the class of the arguments."""
    if not all(issubclass(cls, each) for each in types):
        return NotImplemented
    with without_subclass_overrides():
        result = func(*args, **(kwargs or {}))
        return map_tensors(lambda t: t if isinstance(t, cls) else t.as_subclass(cls), result)


add_method("_make_subclass", staticmethod(_make_subclass))
add_method("__torch_function__", classmethod(__torch_function__))
