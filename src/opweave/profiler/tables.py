"""Events as a table of text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0}
_BYTES = {"GB": 1 << 30, "MB": 1 << 20, "KB": 1 << 10}


def _time(value: float, unit: str | None) -> str:
    unit = unit or next((name for name, size in _MICROSECONDS.items() if value >= size), "us")
    return f"{value / _MICROSECONDS[unit]:.3f}{unit}"


def _memory(count: int) -> str:
    fitting = (f"{count / size:.2f} {name}" for name, size in _BYTES.items() if count >= size)
    return next(fitting, f"{count} B")


def _cut(text: object, width: int | None) -> str:
    line = " ".join(str(text).splitlines())
    return line if width is None or len(line) <= width else line[: max(width - 3, 0)] + "..."


def table(
    events: Any,
    sort_by: str | None = None,
    row_limit: int = 100,
    max_src_column_width: int | None = 75,
    max_name_column_width: int | None = 55,
    max_shapes_column_width: int | None = 80,
    header: str | None = None,
    top_level_events_only: bool = False,
    time_unit: str | None = None,
) -> str:
    """A row for each item, the greatest `sort_by` first. A negative `row_limit` shows them all."""
    if time_unit is not None and time_unit not in _MICROSECONDS:
        raise ValueError(f"time_unit must be 's', 'ms' or 'us', not {time_unit!r}")
    rows = [x for x in events if not (top_level_events_only and getattr(x, "cpu_parent", None))]
    if not rows:
        return ""
    if sort_by is not None:
        attribute = sort_by.replace("cuda", "device")
        if not isinstance(getattr(rows[0], attribute, None), int | float):
            raise ValueError(f"can't sort by {sort_by!r}: try 'self_cpu_time_total' or 'count'")
        rows.sort(key=lambda row: getattr(row, attribute), reverse=True)
    whole = events.self_cpu_time_total
    columns: dict[str, Callable[[Any], str]] = {
        "Name": lambda row: _cut(row.key, max_name_column_width),
        "Self CPU %": lambda row: f"{row.self_cpu_time_total / (whole or 1):.2%}",
        "Self CPU": lambda row: _time(row.self_cpu_time_total, time_unit),
        "CPU total %": lambda row: f"{row.cpu_time_total / (whole or 1):.2%}",
        "CPU total": lambda row: _time(row.cpu_time_total, time_unit),
        "CPU time avg": lambda row: _time(row.cpu_time, time_unit),
    }
    if "memory" in events.columns:
        columns["CPU Mem"] = lambda row: _memory(row.cpu_memory_usage)
        columns["Self CPU Mem"] = lambda row: _memory(row.self_cpu_memory_usage)
    columns["# of Calls"] = lambda row: str(row.count)
    if "flops" in events.columns:
        columns["Total MFLOPs"] = lambda row: f"{row.flops / 1e6:.3f}" if row.flops else "--"
    if any(row.input_shapes for row in rows):
        columns["Input Shapes"] = lambda row: _cut(row.input_shapes, max_shapes_column_width)
    if any(row.stack for row in rows):
        columns["Source Location"] = lambda row: _cut(" < ".join(row.stack), max_src_column_width)
    shown = rows if row_limit < 0 else rows[:row_limit]
    cells = [list(columns), *([cell(row) for cell in columns.values()] for row in shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    is_text = [name in ("Name", "Input Shapes", "Source Location") for name in columns]
    pads = [str.ljust if each else str.rjust for each in is_text]
    titles, *lines = (
        "  ".join(pads[i](cell, widths[i]) for i, cell in enumerate(row)).rstrip() for row in cells
    )
    rule = "  ".join("-" * width for width in widths)
    total = f"Self CPU time total: {_time(whole, time_unit)}\n"
    return "\n".join([*([header] if header else []), rule, titles, rule, *lines, rule, total])
