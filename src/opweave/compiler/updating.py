"""Computes an input's new value in the input's own memory, once nothing needs the old one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opweave.compiler.ir import (
    Buffer,
    Call,
    Function,
    Launch,
    Ref,
    buffer_of,
    substitute,
    values_in,
)


def _moved(value: Any, homes: Mapping[Buffer, Buffer]) -> Any:
    if type(value) is Ref and value.buffer in homes:
        return value._replace(buffer=homes[value.buffer])
    if type(value) is Launch:
        arguments, writes = ([_moved(x, homes) for x in y] for y in (value.arguments, value.writes))
        fallback = _moved(value.fallback, homes)
        return replace(value, arguments=arguments, writes=writes, fallback=fallback)
    if type(value) is Call and any(buffer_of(each) in homes for each in value.reads):
        args, kwargs = substitute((value.args, value.kwargs), lambda each: _moved(each, homes))
        results = args[0] if value.is_in_place else value.results
        return replace(value, args=args, kwargs=kwargs, results=results)
    return value


def _reads_where_it_writes(launch: Launch, old: Buffer, new: Buffer) -> bool:
    out, *operands = launch.refs()
    is_direct = launch.is_pointwise and out.buffer is new
    return is_direct and all(each[1:] == out[1:] for each in operands if each.buffer is old)


def update_in_place(function: Function, updates: Mapping[int, int]) -> None:
    """`updates` says which outputs are the new values of which inputs. They may become those."""
    if not updates:
        return
    body, outputs = function.body, list(function.outputs)
    times: dict[Buffer, list[int]] = {}
    for time, item in enumerate(body):
        for value in (*item.reads, *item.writes):
            times.setdefault(buffer_of(value), []).append(time)
    shown = Counter(map(buffer_of, values_in(outputs)))
    homes: dict[Buffer, Buffer] = {}
    idle: set[int] = set()
    for position, source in updates.items():
        old, new = function.inputs[source], outputs[position]
        if type(new) is not Ref or new.buffer not in times or new[1:] != old[1:]:
            continue
        if (
            shown[old.buffer]
            or shown[new.buffer] > 1
            or not (old.fills_buffer and new.fills_buffer)
        ):
            continue
        before, after = times.get(old.buffer, [-1]), times[new.buffer]
        first = body[after[0]]
        if type(first) is not Launch or all(each.buffer is not new.buffer for each in first.writes):
            continue
        calls = (body[time] for time in (*before, *after) if time >= 0 and type(body[time]) is Call)
        if any(call.may_keep_arguments for call in calls):
            continue
        if before[-1] == after[0] and _reads_where_it_writes(first, old.buffer, new.buffer):
            idle.update([after[0]] * (first.name == "copy"))
        elif before[-1] >= after[0]:
            continue
        homes[new.buffer], outputs[position] = old.buffer, old
    function.body = [_moved(item, homes) for time, item in enumerate(body) if time not in idle]
    function.outputs = outputs
