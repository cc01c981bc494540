"""`profile`: turns the timeline on and off, and gives what it recorded."""

from __future__ import annotations

import enum
import json
import warnings
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import Any, Self

from opweave.core.dispatch.overload import forget_routes
from opweave.native import timeline
from opweave.profiler import traces
from opweave.profiler.events import EventList, events_of
from opweave.profiler.schedules import ProfilerAction

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


class ProfilerActivity(enum.Enum):
    CPU = 0
    XPU = 1
    CUDA = 2


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU}


def _use(line: timeline.Timeline | None) -> None:
    timeline.current = line
    forget_routes()  # They are built with timing or without, so no call has to ask.


class profile:
    """Records what all threads do between `start` and `stop`, or in a `with` block.

    With a `schedule`, call `step` after each turn of the loop. `on_trace_ready` gets the profile
    at the end of each recorded stretch.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        self.activities = set(activities or supported_activities())
        if ProfilerActivity.CPU not in self.activities:
            raise NotImplementedError("opweave can profile only ProfilerActivity.CPU")
        if with_modules:
            warnings.warn("with_modules concerns TorchScript alone: try with_stack", stacklevel=2)
        self.schedule, self.on_trace_ready, self.acc_events = schedule, on_trace_ready, acc_events
        self.with_stack, self.step_num = with_stack, 0
        self.current_action = ProfilerAction.NONE
        wanted = {"shapes": record_shapes, "memory": profile_memory, "flops": with_flops}
        self._events = EventList(columns=frozenset(name for name in wanted if wanted[name]))
        self._metadata: dict[str, Any] = {}
        self._line: timeline.Timeline | None = None
        self._step_label: timeline.Span | None = None
        self._origin = perf_counter_ns()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        action = self.schedule(self.step_num) if self.schedule else ProfilerAction.RECORD
        if action not in _RECORDING:
            self.stop()
        elif self._line is None:
            if timeline.current is not None:
                raise RuntimeError("another profile is being taken: stop that one first")
            self._line = timeline.Timeline(bool(self._events.columns), self.with_stack)
            _use(self._line)
        self.current_action = action
        if self.schedule and self._line:
            self._step_label = timeline.start_label(f"ProfilerStep#{self.step_num}")

    def step(self) -> None:
        """End one turn of the loop, and start the next."""
        if self._step_label is not None:
            self._step_label.__exit__()
            self._step_label = None
        self.step_num += 1
        if self.current_action is ProfilerAction.RECORD_AND_SAVE:
            self.stop()
        if self.schedule:
            self.start()

    def stop(self) -> None:
        line, self._line, now = self._line, None, perf_counter_ns()
        if line is None:
            return
        _use(None)
        found = events_of(line, self._origin, now, self._events.columns)
        self._events = EventList([*self._events * self.acc_events, *found], found.columns)
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)

    def events(self) -> EventList:
        """Every event of the last recorded stretch, or with `acc_events` of them all."""
        if self._line is not None and not self._events:
            raise RuntimeError("the profile is still being taken: stop it first")
        return self._events

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0
    ) -> EventList:
        """The totals for each name. Print their `table()`."""
        return self.events().key_averages(group_by_input_shape, group_by_stack_n)

    def add_metadata(self, key: str, value: str) -> None:
        """Add an entry to the trace file."""
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self._metadata[key] = json.loads(value)

    def export_chrome_trace(self, path: traces.Path) -> None:
        """Write a file for Perfetto or chrome://tracing, compressed if its name ends in `.gz`."""
        traces.write_trace(path, self.events(), self._metadata)

    def export_stacks(self, path: traces.Path, metric: str = "self_cpu_time_total") -> None:
        """Write collapsed stacks, for a flame graph."""
        if not self.with_stack or metric != "self_cpu_time_total":
            raise ValueError(
                "export_stacks needs with_stack=True, and has one metric: self CPU time"
            )
        traces.write_stacks(path, self.events())
