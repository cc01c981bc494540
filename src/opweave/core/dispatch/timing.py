"""The wrapper that routes have while a profile is being taken, and at no other time."""

from __future__ import annotations

from typing import Any

from opweave.core.dispatch.resolution import Kernel
from opweave.core.keys import Key, bits
from opweave.core.tensor import Tensor
from opweave.native import timeline

_WITH_DATA = bits(Key.CPU, Key.QuantizedCPU)
_WITHOUT_DATA = bits(Key.Fake, Key.Meta)


def _operand(value: Any) -> tuple[Any, Any]:
    return (value._shape, value._dtype) if isinstance(value, Tensor) else ((), None)


def timed(op: Any, keys: int, kernel: Kernel) -> Kernel:
    """`kernel`, with a span around each call, if calls with these keys compute anything."""
    if not keys & _WITH_DATA or keys & _WITHOUT_DATA:
        return kernel
    name = op._schema.name
    allocates = not any(each.alias_info for each in op._schema.arguments)

    def call(*args: Any) -> Any:
        line = timeline.current
        # Each layer of a call passes it on through another route of the same operator.
        if line is None or ((outer := line.innermost()) is not None and outer.name == name):
            return kernel(*args)
        if not line.keeps_shapes:
            with line.span(name, "cpu_op"):
                return kernel(*args)
        with line.span(name, "cpu_op", [*map(_operand, args)]) as span:
            result = kernel(*args)
        listed = result if isinstance(result, tuple | list) else (result,)
        span.results = [_operand(each) for each in listed if isinstance(each, Tensor)]
        span.allocates = allocates
        return result

    return call
