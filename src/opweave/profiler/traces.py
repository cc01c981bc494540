"""Events as files for other tools: Chrome traces and collapsed stacks."""

from __future__ import annotations

import gzip
import json
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opweave.profiler.events import FunctionEvent

Path = str | os.PathLike[str]


def _traced(event: FunctionEvent) -> dict[str, Any]:
    details = {
        "Input Dims": event.input_shapes,
        "Input type": event.input_dtypes,
        "Call stack": ";".join(event.stack),
        "Bytes": event.cpu_memory_usage,
        "flops": event.flops,
    }
    return {
        "ph": "X",
        "cat": event.activity_type,
        "name": event.name,
        "pid": os.getpid(),
        "tid": event.thread,
        "ts": event.time_range.start,
        "dur": round(event.cpu_time_total, 3),
        "args": {name: value for name, value in details.items() if value},
    }


def write_trace(path: Path, events: Iterable[FunctionEvent], metadata: Mapping[str, Any]) -> None:
    trace = {"schemaVersion": 1, "displayTimeUnit": "ms", **metadata}
    text = json.dumps({**trace, "traceEvents": [*map(_traced, events)]})
    with (gzip.open if os.fspath(path).endswith(".gz") else open)(path, "wb") as file:
        file.write(text.encode())


def write_stacks(path: Path, events: Iterable[FunctionEvent]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        for event in events:
            frames = [
                "_".join(each.replace(";", ",").split()) for each in (event.key, *event.stack)
            ]
            if (microseconds := round(event.self_cpu_time_total)) > 0:
                print(";".join(reversed(frames)), microseconds, file=file)


def tensorboard_trace_handler(
    dir_name: Path, worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[Any], None]:
    """An `on_trace_ready` that puts each trace in a file of its own, named as TensorBoard wants."""

    def save(profile: Any) -> None:
        os.makedirs(dir_name, exist_ok=True)
        worker = worker_name or f"{platform.node()}_{os.getpid()}"
        name = f"{worker}.{time.time_ns()}.pt.trace.json{'.gz' * use_gzip}"
        profile.export_chrome_trace(os.path.join(dir_name, name))

    return save
