"""The wrapper that tensors once needed to take part in autograd."""

from __future__ import annotations

import warnings
from typing import Any

from opweave.autograd import engine
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor


class _EveryTensor(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_EveryTensor):
    """Gives a new leaf on the memory of `data`. Every tensor counts as a `Variable`."""

    _execution_engine = engine

    def __new__(
        cls, data: Tensor | None = None, requires_grad: bool = False, volatile: bool = False
    ) -> Any:
        if not isinstance(data, Tensor | None):
            raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
        if volatile:
            warnings.warn("volatile has no effect: use torch.no_grad()", stacklevel=2)
        return (aten.empty((0,)) if data is None else data.detach()).requires_grad_(requires_grad)
