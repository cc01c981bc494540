"""The profiler's older interface."""

from __future__ import annotations

from typing import Any

from opweave import profiler
from opweave.profiler import record_function
from opweave.profiler.events import EventList, Totals

__all__ = ["profile", "record_function"]


class profile(profiler.profile):
    """`profiler.profile`, which does nothing unless `enabled`."""

    def __init__(self, enabled: bool = True, **options: Any) -> None:
        # These choose devices other than the CPU, and which of PyTorch's two recorders runs.
        for name in ("use_cuda", "use_device", "use_kineto"):
            options.pop(name, None)
        super().__init__(**options)
        self.enabled = enabled

    def start(self) -> None:
        if self.enabled:
            super().start()

    @property
    def function_events(self) -> EventList:
        return self.events()

    @property
    def self_cpu_time_total(self) -> float:
        return self.events().self_cpu_time_total

    def table(self, *args: Any, **kwargs: Any) -> str:
        return self.events().table(*args, **kwargs)

    def total_average(self) -> Totals:
        return self.events().total_average()

    def __str__(self) -> str:
        return self.table()
