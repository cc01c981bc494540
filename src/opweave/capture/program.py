"""`Program`: runs a function as its cached segments, with Python in between."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from opweave.capture import marks, modes
from opweave.capture.bytecode.decoding import decode
from opweave.capture.bytecode.frames import NULL, Frame
from opweave.capture.bytecode.machine import Machine
from opweave.capture.config import DEFAULT_STANCE, config
from opweave.capture.errors import (
    BackendCompilerFailed,
    describe,
    is_interrupt,
)
from opweave.capture.faults import report_fault
from opweave.capture.segments import Segment, Settings, capture, values_of
from opweave.capture.sites import Site, log
from opweave.capture.skipping import run_frame
from opweave.capture.tracer import TooLong
from opweave.core.collector import collector_paused
from opweave.native.locks import renewed_lock
from opweave.nn.modules.module import Module

_lock = renewed_lock()
MOST_POSITIONS = 1024


def _start(fn: Any, args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class _Handover(NamedTuple):
    """What Python is to run between two segments."""

    machine: Machine
    steps: int | None  # None for all that is left
    suspect: Any = None  # an error that Python should raise too, or else it was a bug of ours
    skips_frame: bool = False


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
        self.entry = Site(self.settings, is_entry=True)
        # Where Python hands over: after a break, and at the calls of a frame that it runs itself.
        self.sites: dict[Any, Site] = {}
        # In the order in which they were captured.
        self.segments: list[Segment] = []
        self._forced: Program | None = None  # for the backend that a stance asks for

    def __call__(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], site: Site | None = None
    ) -> Any:
        if config.disable or modes.is_intercepted():
            return function(*args, **kwargs)
        values: list[Any] = [function, args, kwargs]
        site = site or self.entry
        if (
            config.stance is not DEFAULT_STANCE
            and (other := self._deputy(site, values)) is not self
        ):
            return function(*args, **kwargs) if other is None else other(function, args, kwargs)
        segment, inputs, held = self._select(site, values, None, function)
        if segment is None:
            return function(*args, **kwargs)
        first_modes = segment.first_modes
        try:
            step = _leave(segment, held, _run_graph(segment, inputs, values, None))
            if type(step) is not _Handover:
                return step
            del inputs, held, values
            while (result := self._run_python(step)) is NULL:
                step = self._resume(step.machine.frames, function)
                if type(step) is not _Handover:
                    return step
            return result
        except BaseException as error:
            # It may have come between a graph that switches a mode and the code that switches back.
            if is_interrupt(error):
                modes.set_modes(*first_modes)
            raise

    def _deputy(self, site: Site, values: list[Any]) -> Program | None:
        """The program to which the stance gives a call, or None for Python."""
        name, backend = config.stance
        if name == "force_eager":
            return None
        if backend is self.settings.backend:
            return self
        if name == "default" and backend is not None:
            if self._forced is None or self._forced.settings.backend is not backend:
                self._forced = Program(self.settings._replace(backend=backend))
            return self._forced
        if not name.endswith("then_compile") or site.segments or site.is_rehearsed:
            return self
        # The first call only shows its sizes, so that the second knows which of them change.
        site.is_rehearsed = True
        if backend is not None:
            deputy = Program(self.settings._replace(backend=backend))
            deputy.entry.history = site.history
            return deputy
        settings = Settings(lambda graph, examples: graph, False, self.settings.dynamic)
        with _lock, suppress(TooLong):
            capture(_first_frames(values), site.history, settings, _names(values[0]))
        return None

    def _resume(self, frames: list[Frame], function: Any) -> Any:
        """Run the segment that starts at these frames. The result, or a handover."""
        try:
            site = self._site(tuple([(each.code, each.next, id(each.globals)) for each in frames]))
            values = values_of(frames)
            segment, inputs, held = self._select(site, values, frames, function)
            if segment is None:
                return _Handover(Machine(frames), site.steps)
            outputs = _run_graph(segment, inputs, values, frames)
        except BaseException as error:  # noqa: BLE001  # The program's `finally` and `with` blocks must see it.
            frames[-1].next += 1
            (machine := Machine(frames)).unwind(error)
            return _Handover(machine, None)
        return _leave(segment, held, outputs)

    def _run_python(self, handover: _Handover) -> Any:
        """Run some instructions, and any handling of an error. The result, if the function ends."""
        machine, steps, suspect, skips_frame = handover
        if skips_frame:
            token = marks.frame_runner.set(self._run_frame)
            try:
                return self._run_python(handover._replace(skips_frame=False))
            finally:
                marks.frame_runner.reset(token)
        if steps is None:
            result = machine.finish()
            if suspect is not None:
                report_fault(suspect)
            return result
        while (result := machine.step()) is NULL:
            steps -= 1
            if steps <= 0 and not machine.is_unwinding():
                break
        return result

    def _run_frame(self, function: Any, args: Any, kwargs: Any) -> Any:
        return run_frame(function, args, kwargs, self._call_from_frame)

    def _call_from_frame(self, function: Any, args: Any, kwargs: Any) -> Any:
        site = self._site(getattr(function, "__code__", type(function)), is_entry=True)
        return self(function, tuple(args), kwargs, site)

    def _site(self, key: Any, is_entry: bool = False) -> Site:
        if (site := self.sites.get(key)) is None:
            site = Site(self.settings, is_entry)
            site.is_closed = len(self.sites) >= MOST_POSITIONS
            if not site.is_closed:
                self.sites[key] = site
        return site

    def _select(
        self, site: Site, values: list[Any], frames: list[Frame] | None, function: Any
    ) -> tuple[Segment | None, Any, Any]:
        if frames is not None and (
            config.disable or config.stance.name == "force_eager" or modes.is_intercepted()
        ):
            return None, None, None
        known = len(site.segments)
        for segment in site.by_use:
            if type(found := segment.memo.run(values)) is tuple:
                if segment is not site.by_use[0]:
                    site.by_use = [segment, *(x for x in site.segments if x is not segment)]
                return segment, found[0], found[1]
        if not site.leaves_to_python(values):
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
        title = self.settings.name or _title(function)
        place = title if site.is_entry else f"{title} after {frames[-1].location}"
        if not site.may_capture(values, place):
            return None
        try:
            names = _names(function) if site.is_entry else {}
            segment = capture(frames, site.history, self.settings, names)
        except (Exception, TooLong) as error:  # noqa: BLE001
            self._give_up(error, title)
            site.is_closed = True
            return None
        found = segment.interruption
        if config.log_graph_breaks and found and found.location and not found.routine:
            log.warning("graph break: %s\n%s", found.reason, describe(found.location))
        site.add(segment, values)
        self.segments.append(segment)
        return segment

    def _give_up(self, error: Exception | TooLong, title: str) -> None:
        """Raise the error of a capture, or tell the user why Python takes over."""
        if isinstance(error, TooLong):
            log.warning("%s runs eagerly: %s", title, error.reason)
        elif isinstance(error, BackendCompilerFailed) and config.suppress_errors:
            log.warning("%s runs eagerly: %s", title, error)
        elif isinstance(error, BackendCompilerFailed) or self.settings.fullgraph:
            raise error
        else:
            report_fault(error)


def _first_frames(values: list[Any]) -> list[Frame]:
    return [Frame(decode(_start.__code__), globals(), list(values), [], 0)]


def _run_graph(segment: Segment, inputs: Any, values: list[Any], frames: list[Frame] | None) -> Any:
    """The graph's outputs, or if it fails, a handover for Python to start over."""
    if segment.graph is None:
        return ()
    saved = segment.recovery.save(inputs) if segment.needs_saving else None
    try:
        return segment.run(*inputs)
    except BaseException as error:
        modes.set_modes(*segment.first_modes)
        if not segment.recovery.undo(error, inputs, saved):
            raise
        machine = Machine(frames or _first_frames(values))
        return _Handover(machine, None, None if segment.recovery.is_handled else error)


def _leave(segment: Segment, held: Any, outputs: Any) -> Any:
    """Replay the side effects. The function's result, or a handover."""
    if type(outputs) is _Handover:
        return outputs
    result = segment.rebuild(held, outputs)
    if segment.last_modes is not segment.first_modes:
        modes.set_modes(*segment.last_modes)
    if not segment.places:
        return result
    pairs = zip(segment.places, result, strict=True)
    machine = Machine(
        [Frame(p.code, p.globals, list(slots), list(stack), p.next) for p, (slots, stack) in pairs]
    )
    if (found := segment.interruption) is None:
        return _Handover(machine, 1)
    # Only for the call that was traced is it certain that Python raises too.
    suspect, found.suspect = found.suspect, None
    return _Handover(machine, None if suspect else 1, suspect, found.skips_frame)
