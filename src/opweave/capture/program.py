"""`Program`: runs a function as its cached segments, with Python in between."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from opweave.capture import marks, modes
from opweave.capture.bytecode.decoding import decode
from opweave.capture.bytecode.frames import NULL, Frame
from opweave.capture.bytecode.machine import Machine
from opweave.capture.collector import collector_paused
from opweave.capture.config import DEFAULT_STANCE, config
from opweave.capture.dynamism import History
from opweave.capture.errors import (
    BackendCompilerFailed,
    FailOnRecompileLimitHit,
    RecompileError,
    describe,
    is_interrupt,
)
from opweave.capture.faults import report_fault
from opweave.capture.segments import Segment, Settings, capture, values_of
from opweave.capture.skipping import run_frame
from opweave.capture.tracer import TooLong
from opweave.native.locks import renewed_lock
from opweave.nn.modules.module import Module

log = logging.getLogger("opweave.compile")
_lock = renewed_lock()
MOST_POSITIONS = 1024


def _start(fn: Any, args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class Site:
    """A position that capture starts from, and the segments that it has for it."""

    def __init__(self, dynamic: bool | None, is_entry: bool) -> None:
        self.is_entry = is_entry  # Its values are then a function, arguments and keywords.
        self.segments: list[Segment] = []
        self.keywords: list[tuple[str, ...]] = []  # of the call that each was captured for
        self.spent: set[tuple[str, ...]] = set()  # those that have reached the limit
        self.by_use: list[Segment] = []  # the same, with the one that fitted last in front
        self.history = History(dynamic)
        # Once it has given up: how many instructions Python runs from here. None for all.
        self.is_closed = False
        self.steps: int | None = None
        self.is_rehearsed = False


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
        self.entry = Site(self.settings.dynamic, is_entry=True)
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
        except BaseException as error:  # The program's `finally` and `with` blocks must see it.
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
            site = Site(self.settings.dynamic, is_entry)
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
        is_closed = site.is_closed or (site.is_entry and tuple(values[2]) in site.spent)
        if not is_closed and config.stance.name != "eager_on_recompile":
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
        if not self._may_capture(site, values, place):
            return None
        try:
            names = _names(function) if site.is_entry else {}
            segment = capture(frames, site.history, self.settings, names)
        except (Exception, TooLong) as error:
            self._give_up(error, title)
            site.is_closed = True
            return None
        found = segment.interruption
        if config.log_graph_breaks and found and found.location and not found.routine:
            log.warning("graph break: %s\n%s", found.reason, describe(found.location))
        site.segments.append(segment)
        site.by_use = [segment, *site.segments[:-1]]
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

    def _may_capture(self, site: Site, values: list[Any], place: str) -> bool:
        segments, limit = site.segments, self.settings.recompile_limit
        limit = config.recompile_limit if limit is None else limit
        if segments and not site.is_entry and all(each.graph is None for each in segments):
            is_idle = len(segments) > 1 and all(each.is_idle for each in segments)
            if is_idle or len(segments) >= limit:  # Values keep changing, with nothing to compile.
                site.steps = min(filter(None, (each.steps for each in segments)), default=0) + 1
                site.is_closed = True
                return False
        if config.stance.name == "fail_on_recompile" or (segments and config.error_on_recompile):
            cause = "error_on_recompile is set"
            if config.stance.name == "fail_on_recompile":
                cause = "the stance is 'fail_on_recompile'"
            problem = f"Detected recompile of {place} while {cause}"
            raise RecompileError(problem + _failures(segments, values))
        # Calls with other keywords are other uses of a function, and each has its own allowance.
        keywords = tuple(values[2]) if site.is_entry else ()
        alike = [x for x, given in zip(segments, site.keywords, strict=False) if given == keywords]
        if len(alike) < limit and len(segments) < config.accumulated_recompile_limit:
            if segments and config.log_recompiles:
                log.warning("recompiling %s%s", place, _failures(segments, values))
            site.keywords[len(segments) :] = [keywords]
            return True
        limit = limit if len(alike) >= limit else config.accumulated_recompile_limit
        problem = f"{place} has reached the recompile limit of {limit}"
        if segments:
            problem += f". This no longer holds: {(alike or segments)[-1].check.failure(values)}"
        if self.settings.fullgraph or config.fail_on_recompile_limit_hit:
            raise FailOnRecompileLimitHit(problem)
        site.spent.add(keywords)
        site.is_closed = not site.is_entry or len(segments) >= config.accumulated_recompile_limit
        log.warning("%s. Calls that fit no graph now run eagerly.", problem)
        return False


def _failures(segments: Sequence[Segment], values: list[Any]) -> str:
    lines = "".join(f"\n  {each.check.failure(values)}" for each in segments)
    return lines and f", as these no longer hold:{lines}"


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
