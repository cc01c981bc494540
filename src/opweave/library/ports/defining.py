"""Declares a ported operator. Its own package adds the rules for autograd and fake tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from opweave.core import dtypes
from opweave.core.dispatch.resolution import Kernel
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.library.rules import library_for


def port(schema: str) -> Callable[[Kernel], Kernel]:
    namespace, _, declaration = schema.partition("::")
    name, _, rest = declaration.partition("(")
    key = "CPU" if rest.startswith("Tensor ") else "CompositeExplicitAutograd"

    def define(kernel: Kernel) -> Kernel:
        library = library_for(namespace, None)
        library.define(declaration)
        library.impl(name, kernel, key)
        return kernel

    return define


def port_as_unsupported(schema: str) -> None:
    @port(schema)
    def refuse(*args: Any) -> NoReturn:
        raise NotImplementedError(f"opweave does not support {schema.partition('(')[0]}")


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def widened(tensor: Tensor) -> Tensor:
    """The values in float32 or float64, outside any graph."""
    require(tensor.is_floating_point(), f"expected floating point values, not {tensor.dtype}")
    return tensor.detach().to(dtypes.float64 if tensor.dtype is dtypes.float64 else dtypes.float32)


def values_of(tensor: Tensor) -> Array:
    return widened(tensor).numpy()
