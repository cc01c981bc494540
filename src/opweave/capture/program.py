"""`Program`: runs a function as its cached segments, with Python in between."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from opweave.capture import modes
from opweave.capture.bytecode.decoding import decode
from opweave.capture.bytecode.frames import NULL, Frame
from opweave.capture.bytecode.machine import Machine
from opweave.capture.collector import collector_paused
from opweave.capture.dynamism import History
from opweave.capture.errors import Unsupported
from opweave.capture.segments import Segment, Settings, capture, describe, values_of
from opweave.capture.tracer import TooLong
from opweave.native.locks import renewed_lock
from opweave.nn.modules.module import Module

log = logging.getLogger("opweave.compile")
_lock = renewed_lock()
MOST_POSITIONS = 1024


class Config:
    """The settings of `compile` for the whole process."""

    __slots__ = ("recompile_limit", "log_recompiles", "log_graph_breaks", "prepare_weights")

    def __init__(self) -> None:
        topics = os.environ.get("OPWEAVE_LOGS", os.environ.get("TORCH_LOGS", "")).split(",")
        self.recompile_limit = 8
        self.prepare_weights = True
        self.log_recompiles, self.log_graph_breaks = (
            "recompiles" in topics,
            "graph_breaks" in topics,
        )

    @property
    def cache_size_limit(self) -> int:
        return self.recompile_limit

    @cache_size_limit.setter
    def cache_size_limit(self, limit: int) -> None:
        self.recompile_limit = limit


config = Config()


def _start(fn: Any, args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class Site:
    """A position that capture starts from, and the segments that it has for it."""

    def __init__(self, dynamic: bool | None) -> None:
        self.segments: list[Segment] = []
        self.by_use: list[Segment] = []  # the same, with the one that fitted last in front
        self.history = History(dynamic)
        # Once it has given up: how many instructions Python runs from here. None for all.
        self.is_closed = False
        self.steps: int | None = None


def _names(function: Any) -> dict[str, str]:
    """What to call the arguments in messages and graphs."""
    is_module, names = isinstance(function, Module), []
    with suppress(TypeError, ValueError):  # not every callable has a signature
        parameters = inspect.signature(function.forward if is_module else function).parameters
        names = [
            name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
    by_position = {f"args[{index}]": name for index, name in enumerate(names)}
    by_keyword = {f"kwargs[{name!r}]": name for name in names}
    return (
        by_position
        | by_keyword
        | {"fn": "self" if is_module or inspect.ismethod(function) else "fn"}
    )


def _title(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


class Program:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.reset()

    def reset(self) -> None:
        self.entry = Site(self.settings.dynamic)
        self.resumptions: dict[tuple[Any, ...], Site] = {}
        # In the order in which they were captured.
        self.segments: list[Segment] = []

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if modes.is_intercepted():
            return function(*args, **kwargs)
        values: list[Any] = [function, args, kwargs]
        site, frames = self.entry, None
        while True:
            segment, inputs, held = self._select(site, values, frames, function)
            if segment is None:
                if frames is None:
                    return function(*args, **kwargs)
                machine, steps = Machine(frames), site.steps
            else:
                outputs, error = _run_graph(segment, inputs)
                if error is None:
                    result = segment.rebuild(held, outputs)
                    if segment.last_modes is not segment.first_modes:
                        modes.set_modes(*segment.last_modes)
                    if not segment.places:
                        return result
                    machine, steps = Machine(_resumed(segment, result)), 1
                    del result
                else:
                    machine, steps = Machine(frames or _first_frames(values)), None
                    if not (segment.is_repeatable and isinstance(error, Exception)):
                        machine.frames[-1].next += 1
                        machine.unwind(error)
                    # Otherwise Python starts over, and raises the error where it belongs.
                del outputs, error
            del inputs, held, values
            if (result := _run_python(machine, steps)) is not NULL:
                return result
            frames = machine.frames
            site, values = self._site(frames), values_of(frames)

    def _site(self, frames: Sequence[Frame]) -> Site:
        key = tuple([(each.code, each.next, id(each.globals)) for each in frames])
        if (site := self.resumptions.get(key)) is None:
            site = Site(self.settings.dynamic)
            site.is_closed = len(self.resumptions) >= MOST_POSITIONS
            if not site.is_closed:
                self.resumptions[key] = site
        return site

    def _select(
        self, site: Site, values: list[Any], frames: list[Frame] | None, function: Any
    ) -> tuple[Segment | None, Any, Any]:
        if frames is not None and modes.is_intercepted():
            return None, None, None
        known = len(site.segments)
        for segment in site.by_use:
            if type(found := segment.memo.run(values)) is tuple:
                if segment is not site.by_use[0]:
                    site.by_use = [segment, *(x for x in site.segments if x is not segment)]
                return segment, found[0], found[1]
        if not site.is_closed:
            with _lock, collector_paused():
                for segment in site.segments[max(known - 1, 0) :]:  # others' work while it waited
                    if type(found := segment.check.run(values)) is tuple:
                        return segment, found[0], found[1]
                added = self._extend(site, values, frames or _first_frames(values), function)
            if added is not None and type(found := added.check.run(values)) is tuple:
                return added, found[0], found[1]
        return None, None, None

    def _extend(
        self, site: Site, values: list[Any], frames: list[Frame], function: Any
    ) -> Segment | None:
        idle = [each.idle_steps for each in site.segments]
        if site is not self.entry and len(idle) > 1 and None not in idle:
            # Values keep changing, and there is nothing to compile.
            site.is_closed, site.steps = True, min(filter(None, idle), default=0) + 1
            return None
        if site.segments and not self._may_recompile(site, values, frames, function):
            site.is_closed = True
            return None
        names = _names(function) if site is self.entry else {}
        try:
            segment = capture(frames, site.history, self.settings, names)
        except TooLong as problem:
            log.warning("%s runs eagerly: %s", _title(function), problem.reason)
            site.is_closed = True
            return None
        found = segment.interruption
        if config.log_graph_breaks and found and found.location and not found.routine:
            log.warning("graph break: %s\n%s", found.reason, describe(found.location))
        site.segments.append(segment)
        site.by_use = [segment, *site.segments[:-1]]
        self.segments.append(segment)
        return segment

    def _may_recompile(
        self, site: Site, values: list[Any], frames: list[Frame], function: Any
    ) -> bool:
        title = _title(function) + ("" if site is self.entry else f" after {frames[-1].location}")
        if len(site.segments) < config.recompile_limit:
            if config.log_recompiles:
                failures = "".join(f"\n  {each.check.failure(values)}" for each in site.segments)
                log.warning("recompiling %s, as these no longer hold:%s", title, failures)
            return True
        problem = (
            f"{title} has reached the recompile limit of {config.recompile_limit}. "
            f"This no longer holds: {site.segments[-1].check.failure(values)}"
        )
        if self.settings.fullgraph:
            raise Unsupported(problem)
        log.warning("%s. Calls that fit no graph now run eagerly.", problem)
        return False


def _first_frames(values: list[Any]) -> list[Frame]:
    return [Frame(decode(_start.__code__), globals(), list(values), [], 0)]


def _resumed(segment: Segment, contents: Any) -> list[Frame]:
    pairs = zip(segment.places, contents, strict=True)
    return [
        Frame(p.code, p.globals, list(slots), list(stack), p.next) for p, (slots, stack) in pairs
    ]


def _run_graph(segment: Segment, inputs: Any) -> tuple[Any, BaseException | None]:
    if segment.graph is None:
        return (), None
    try:
        return segment.run(*inputs), None
    except BaseException as error:
        modes.set_modes(*segment.first_modes)
        return None, error


def _run_python(machine: Machine, steps: int | None) -> Any:
    """Run some instructions, and any handling of an error. The result, if the function ends."""
    if steps is None:
        return machine.finish()
    while (result := machine.step()) is NULL:
        steps -= 1
        if steps <= 0 and not machine.is_unwinding():
            break
    return result
