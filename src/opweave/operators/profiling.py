"""`ops.profiler`: named ranges of time, whose two ends can stand in a graph."""

from __future__ import annotations

import time
from functools import partial

from opweave.core.dispatch import namespaces
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.script_objects import EffectType, ScriptObject
from opweave.core.keys import Key
from opweave.schema import FunctionSchema

_RANGE = "__torch__.torch.classes.profiler._RecordFunction"


class RecordFunction(ScriptObject, name="profiler::_RecordFunction"):
    """A range that starts when it is made. Its times are those of `time.perf_counter_ns`."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args
        self.start_ns = time.perf_counter_ns()
        self.end_ns: int | None = None

    def end(self) -> None:
        if self.end_ns is None:
            self.end_ns = time.perf_counter_ns()


def _define(schema: str, kernel: Kernel) -> None:
    op = namespaces.define("profiler", FunctionSchema.parse(schema))
    op.register(Key.CompositeExplicitAutograd, kernel)
    op.effect = EffectType.ORDERED


def _declare(name: str, rest: str, kernel: Kernel) -> None:
    namespaces.define_later("profiler", name, partial(_define, name + rest, kernel))


_declare("_record_function_enter_new", f"(str name, str? args=None) -> {_RANGE}", RecordFunction)
_declare("_record_function_exit", f"._RecordFunction({_RANGE} _0) -> ()", RecordFunction.end)
