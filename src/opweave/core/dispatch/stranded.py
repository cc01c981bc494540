"""The `Stranded` layer: a tensor whose storage has shrunk from under it can't be read."""

from __future__ import annotations

from typing import NoReturn

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import Key
from opweave.core.tensor import Tensor, shallow_copy


def refuse_stranded(*args: object) -> NoReturn:
    raise RuntimeError(
        "a tensor lies outside its storage, which was resized: resize_ the storage back first"
    )


def _build(op: OpOverload, keys: int) -> Kernel | None:
    if Tag.inplace_view in op.tags:
        return None
    if op is aten.detach.default:  # `.data` is the usual way back to the storage
        return lambda tensor: shallow_copy(tensor, Tensor)
    return refuse_stranded


register_fallback(Key.Stranded.bit, Layer(_build))
