"""`ops.profiler`: named ranges of time, whose two ends can stand in a graph."""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np

from opweave.core.dispatch import namespaces
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.script_objects import EffectType, ScriptObject
from opweave.core.keys import Key
from opweave.core.tensor import Tensor
from opweave.native import timeline
from opweave.operators.numpy_exchange import from_numpy
from opweave.schema import FunctionSchema

_RANGE = "__torch__.torch.classes.profiler._RecordFunction"


class RecordFunction(ScriptObject, name="profiler::_RecordFunction"):
    """A range that starts when it is made. A profile shows it as `record_function`'s."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args
        self._span = timeline.start_label(name)

    def end(self) -> None:
        if self._span is not None and self._span.end is None:
            self._span.__exit__()


# The older operators pass a tensor, which holds a number from here.
_open: dict[int, RecordFunction] = {}
_numbers = itertools.count()


def _enter(name: str, args: str | None) -> Tensor:
    _open[number := next(_numbers)] = RecordFunction(name, args)
    return from_numpy(np.array(number))


def _exit(handle: Tensor) -> None:
    if (found := _open.pop(handle._array.item(), None)) is not None:
        found.end()


def _define(name: str, kernels: dict[str, Kernel]) -> None:
    for rest, kernel in kernels.items():
        op = namespaces.define("profiler", FunctionSchema.parse(name + rest))
        op.register(Key.CompositeExplicitAutograd, kernel)
        op.effect = EffectType.ORDERED


def _declare(name: str, kernels: dict[str, Kernel]) -> None:
    namespaces.define_later("profiler", name, partial(_define, name, kernels))


_declare("_record_function_enter", {"(str name, str? args=None) -> Tensor": _enter})
_declare("_record_function_enter_new", {f"(str name, str? args=None) -> {_RANGE}": RecordFunction})
_declare(
    "_record_function_exit",
    {
        "(Tensor handle) -> ()": _exit,
        f"._RecordFunction({_RANGE} record) -> ()": RecordFunction.end,
    },
)
