"""What the rules that choose kernels have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.compiler import loops
from opweave.compiler.ir import Launch, Loop, Ref
from opweave.core import dtypes
from opweave.core.tensor import adopt

# A rule gets a `Prelude`, the results, and then the operator's arguments.
# It returns the last step, or None to leave the call to Python.
Rule = Callable[..., Launch | Loop | None]


class Prelude(list[Any]):
    """The steps, such as copies, that must come before a kernel."""

    def copied(self, ref: Ref) -> Ref:
        self.append(loops.copy_loop(Ref.fresh(ref.dtype, ref.shape), ref))
        copy: Ref = self[-1].out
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
