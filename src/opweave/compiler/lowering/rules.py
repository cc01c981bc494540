"""What the rules that choose kernels have in common."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import numpy as np

from opweave.compiler import loops
from opweave.compiler.ir import Buffer, Call, Launch, Loop, Ref
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor, adopt

# A rule gets a `Prelude`, the results, and then the operator's arguments.
# It returns the last step, or None to leave the call to Python.
Rule = Callable[..., Launch | Loop | None]

_MOST_KEPT_BYTES = 4 << 20


def _on_arrays(make: Callable[..., np.ndarray], *args: Any) -> Tensor:
    array = make(*[each._array if isinstance(each, Tensor) else each for each in args])
    return adopt(array, array.shape, dtypes.float32)


class Prelude(list[Any]):
    """The steps, such as copies, that must come before a kernel."""

    def __init__(self, needed: Container[Buffer]) -> None:
        self.needed = needed  # the results that anything reads

    def prepared(self, shape: Shape, make: Callable[..., np.ndarray], *args: Any) -> Ref:
        """The float32 array that `make` gives for the arrays of fixed arguments."""
        result = Ref.fresh(dtypes.float32, shape)
        result.buffer.is_steady = True
        self.append(Call(_on_arrays, (make, *args), {}, result))
        return result

    def copied(self, ref: Ref) -> Ref:
        copy = Ref.fresh(ref.dtype, ref.shape)
        if ref.buffer.is_steady and ref.numel * ref.dtype.itemsize <= _MOST_KEPT_BYTES:
            copy.buffer.is_steady = True
            self.append(Call(aten.clone.default, (ref,), {}, copy))
        else:
            self.append(loops.copy_loop(copy, ref))
        return copy

    def contiguous(self, ref: Ref) -> Ref:
        return ref if ref.is_contiguous else self.copied(ref)

    def reshaped(self, ref: Ref, *shape: int) -> Ref:
        return ref.reshaped(shape) or self.contiguous(ref).viewed(*shape)


def constant(array: np.ndarray) -> Ref:
    ref = Ref.fresh(dtypes.from_numpy(array.dtype), array.shape)
    ref.buffer.constant = adopt(np.array(array, order="C"), ref.shape, ref.dtype)
    return ref


def zeros(dtype: dtypes.dtype, *shape: int) -> Ref:
    return constant(np.zeros(shape, dtype.numpy))
