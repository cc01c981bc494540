"""What a profile found: single events, and their totals by name. Times are in microseconds."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from opweave.native.timeline import Span, Timeline
from opweave.profiler.tables import table

_Shapes = Sequence[Sequence[int]]


class DeviceType(enum.Enum):
    CPU = 0
    CUDA = 1


class Interval(NamedTuple):
    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


def _product(left: int) -> Callable[[_Shapes, _Shapes], int]:
    return lambda given, made: 2 * prod(made[0]) * given[left][-1]


def _convolution(given: _Shapes, made: _Shapes) -> int:
    return 2 * prod(made[0]) * prod(given[1][1:])


def _attention(given: _Shapes, made: _Shapes) -> int:  # noqa: ARG001
    query, key, value = given[:3]
    return 2 * prod(query[:-1]) * key[-2] * (key[-1] + value[-1])


# The arithmetic of the direct algorithm, from the shapes of the arguments and of the results.
_OPERATIONS = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::matmul", "aten::linear"), _product(0)),
    **dict.fromkeys(("aten::addmm", "aten::baddbmm"), _product(1)),
    **dict.fromkeys(("aten::conv1d", "aten::conv2d", "aten::conv3d"), _convolution),
    "aten::scaled_dot_product_attention": _attention,
}


@dataclass(eq=False, kw_only=True)
class Totals:
    """The calls that share a name, and maybe shapes or a stack. "self" leaves out inner events."""

    key: str
    count: int = 0
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0
    flops: int = 0
    input_shapes: list[list[int]] = field(default_factory=list)
    stack: list[str] = field(default_factory=list)
    device_type = DeviceType.CPU
    device_time = device_time_total = self_device_time_total = 0.0
    device_memory_usage = self_device_memory_usage = 0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / max(self.count, 1)

    def add(self, other: Totals) -> None:
        self.count += other.count
        self.cpu_time_total += other.cpu_time_total
        self.self_cpu_time_total += other.self_cpu_time_total
        self.cpu_memory_usage += other.cpu_memory_usage
        self.self_cpu_memory_usage += other.self_cpu_memory_usage
        self.flops += other.flops


@dataclass(eq=False, kw_only=True)
class FunctionEvent(Totals):
    """One call of an operator, a backward node, a compiled kernel or a labelled block."""

    name: str
    activity_type: str
    time_range: Interval
    thread: int
    input_dtypes: list[str]
    cpu_parent: FunctionEvent | None = field(repr=False)
    cpu_children: list[FunctionEvent] = field(default_factory=list, repr=False)

    def ancestors(self) -> Iterator[FunctionEvent]:
        event = self
        while event.cpu_parent is not None:
            yield (event := event.cpu_parent)


class EventList(list[Any]):
    """Events or their totals, with the optional columns that were recorded for them."""

    def __init__(self, rows: Iterable[Totals] = (), columns: frozenset[str] = frozenset()) -> None:
        super().__init__(rows)
        self.columns = columns

    @property
    def self_cpu_time_total(self) -> float:
        return sum(each.self_cpu_time_total for each in self)

    def key_averages(
        self, group_by_input_shapes: bool = False, group_by_stack_n: int = 0
    ) -> EventList:
        groups: dict[str, Totals] = {}
        for event in self:
            shapes = event.input_shapes if group_by_input_shapes else []
            stack = event.stack[:group_by_stack_n]
            if (identity := repr((event.key, shapes, stack))) not in groups:
                groups[identity] = Totals(key=event.key, input_shapes=shapes, stack=stack)
            groups[identity].add(event)
        return EventList(groups.values(), self.columns)

    def total_average(self) -> Totals:
        total = Totals(key="Total")
        for each in self:
            total.add(each)
        return total

    table = table

    def __str__(self) -> str:
        return self.table()


def _event(span: Span, parent: FunctionEvent | None, origin: int, stop: int) -> FunctionEvent:
    end = stop if span.end is None else min(span.end, stop)
    times = Interval((span.start - origin) / 1e3, (max(end, span.start) - origin) / 1e3)
    return FunctionEvent(
        name=span.name,
        key="ProfilerStep*" if span.name.startswith("ProfilerStep#") else span.name,
        activity_type=span.kind,
        count=1,
        time_range=times,
        cpu_time_total=times.elapsed_us(),
        self_cpu_time_total=times.elapsed_us(),
        thread=span.thread,
        input_shapes=[list(shape) for shape, _ in span.operands],
        input_dtypes=[str(dtype or "").removeprefix("torch.") for _, dtype in span.operands],
        stack=span.stack,
        cpu_parent=parent,
    )


def events_of(line: Timeline, origin: int, stop: int, columns: frozenset[str]) -> EventList:
    """The events of a finished timeline. Those that were still running end at `stop`."""
    events: dict[Span, FunctionEvent] = {}
    for span in line.spans[:]:
        parent = events.get(span.parent) if span.parent else None
        event = events[span] = _event(span, parent, origin, stop)
        if parent is not None:
            parent.cpu_children.append(event)
            parent.self_cpu_time_total -= event.cpu_time_total
        formula = _OPERATIONS.get(span.name) if "flops" in columns and span.results else None
        if formula and not any(each.flops for each in event.ancestors()):
            event.flops = formula(event.input_shapes, [shape for shape, _ in span.results])
    for span, event in reversed(events.items()):
        if "memory" in columns:
            inner = sum(each.cpu_memory_usage for each in event.cpu_children)
            sizes = [prod(shape) * dtype.itemsize for shape, dtype in span.results]
            event.self_cpu_memory_usage = 0 if inner or not span.allocates else sum(sizes)
            event.cpu_memory_usage = inner + event.self_cpu_memory_usage
        if "shapes" not in columns:
            event.input_shapes, event.input_dtypes = [], []
    return EventList(events.values(), columns)
