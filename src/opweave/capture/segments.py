"""A segment: one graph, from a position in the program up to its end or the next graph break."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from opweave.amp import autocast_mode
from opweave.capture import modes, rules  # noqa: F401
from opweave.capture.bytecode.frames import NULL, Code, Frame, Unread
from opweave.capture.dynamism import History
from opweave.capture.errors import Break, Location, Unsupported
from opweave.capture.guards import Check, Guards
from opweave.capture.memo import Memo
from opweave.capture.rebuilding import Rebuilder
from opweave.capture.script import listed
from opweave.capture.tracer import TooLong, Tracer
from opweave.core.tensor import Tensor
from opweave.fx.graph_module import GraphModule

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
# A break inside a library is moved out to the user's call, which Python runs whole. Not in these.
_RESUMABLE = ("opweave.nn.", "opweave.autograd.grad_mode", "opweave.capture.program")


class Settings(NamedTuple):
    backend: Backend
    fullgraph: bool
    dynamic: bool | None


class Place(NamedTuple):
    """A frame without its values."""

    code: Code
    globals: dict[str, Any]
    next: int


@dataclass(slots=True)
class Segment:
    """`check.run(values)` gives the graph's inputs, and `held`.

    `rebuild(held, outputs)` gives the function's result, or else each place's slots and stack.
    """

    check: Check
    memo: Memo
    graph: Callable[..., Any] | None
    run: Any  # the graph, perhaps without the checks that the guards have made
    rebuild: Callable[..., Any]
    places: Sequence[Place]
    # The thread's modes before and after: one object, if they are the same.
    first_modes: modes.Modes
    last_modes: modes.Modes
    # Whether running the graph changes nothing, so that Python may start over after an error.
    is_repeatable: bool
    module: GraphModule | None
    interruption: Break | None
    # How many instructions it covers, if it neither calls an operator nor enters a function.
    idle_steps: int | None


def values_of(frames: Sequence[Frame]) -> list[Any]:
    return [value for frame in frames for value in (*frame.slots, *frame.stack)]


@contextmanager
def _capturing() -> Iterator[None]:
    """Whatever modes a trace switches, the thread gets its own back."""
    before, weights = modes.current(), autocast_mode._settings.weights
    autocast_mode._settings.weights = {}
    try:
        yield
    finally:
        modes.set_modes(*before)
        autocast_mode._settings.weights = weights


def _memory(tensor: Tensor) -> int:
    return id(tensor if tensor._storage is None else tensor._storage)


def _sharing(written: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    """Which tensors lie in the memory of one that is written to, and at what offset."""
    owners = {_memory(each): index for index, each in enumerate(written)}
    pairs = ((index, owners.get(_memory(each))) for index, each in enumerate(tensors))
    return [
        (index, owner, tensors[index]._offset - written[owner]._offset)
        for index, owner in pairs
        if owner is not None
    ]


class _Attempt:
    """One trace of the frames, up to the step `stop` if there is one."""

    def __init__(
        self, frames: Sequence[Frame], history: History, settings: Settings, names: dict[str, str]
    ) -> None:
        self.settings, self.guards = settings, Guards(names)
        self.tracer = Tracer([], self.guards, history, settings.fullgraph)
        self.start_depth = self.deepest = self.depth = len(frames)
        self.first_modes = modes.current()
        modes.guard(self.guards)
        count = 0
        for frame in frames:
            labels = (*frame.code.slot_names, *(f"stack[{i}]" for i in range(len(frame.stack))))
            unread = []
            for label, value in zip(labels, (*frame.slots, *frame.stack), strict=True):
                unread.append(Unread(value, self.guards.read(f"values[{count}]", label)))
                count += 1
            slots, stack = unread[: len(frame.slots)], unread[len(frame.slots) :]
            self.tracer.frames.append(Frame(frame.code, frame.globals, slots, stack, frame.next))

        for frame in self.tracer.frames:
            is_calling = frame is not self.tracer.frames[-1]
            if handler := frame.code.instructions[frame.next - is_calling].handler:
                self.tracer.resumed_in.append((frame, handler))

    def run(self, stop: int | None) -> Any:
        """The function's result, or NULL at `stop`."""
        tracer, result = self.tracer, NULL
        frames, resumed = tracer.frames, self.depth
        while tracer.steps != stop and result is NULL:
            self.depth = len(frames)
            self.deepest = max(self.deepest, self.depth)
            if self.depth <= resumed:  # A resumed frame's stack is read when its turn comes.
                resumed = self.depth - 1
                self._read_stack(frames[-1])
            try:
                result = tracer.step()
            except (Exception, GeneratorExit) as error:
                failure = Break(
                    f"{type(error).__name__} is raised: {error}", step=tracer.births[id(error)][1]
                )
                failure.location = tracer.failures[id(error)]
                raise failure from error
            tracer.steps += 1
        if frames and (outer := self.outside_libraries(len(frames))) != tracer.steps:
            raise Break("a library is left", step=outer)
        return result

    def _read_stack(self, frame: Frame) -> None:
        frame.stack[:] = [
            self.tracer.admit(each.value, each.source) if type(each) is Unread else each
            for each in frame.stack
        ]

    def outside_libraries(self, depth: int) -> int:
        """The current step, or the one that called the library that it is in."""
        step = self.tracer.steps
        for frame in reversed(self.tracer.frames[:depth]):
            if frame.born is None or not frame.is_library or frame.module.startswith(_RESUMABLE):
                break
            step = frame.born
        return step

    def _check_ending(self, is_repeatable: bool) -> None:
        tracer = self.tracer
        for left in (tracer.handled, *tracer.tokens):
            if left is not None:
                step = tracer.births[id(left)][1]
                raise Break("an error is being handled, or a context variable is set", step=step)
        for generator, frame in tracer.generators:
            if generator.gi_suspended and frame.protection() and not tracer.closes_idly(generator):
                step = tracer.births[id(generator)][1]
                raise Break("a generator is left inside a `try` or `with`", step=step)
        if not (is_repeatable or tracer.first_attempt is None or tracer.fullgraph):
            reason = "an operator in or after a `try` may fail in a graph that writes or draws"
            raise Break(reason, step=tracer.first_attempt)

    def finish(self, result: Any, where: Location) -> Callable[[Break | None], Segment]:
        """End the trace. What is left to do needs the thread's modes as they were."""
        tracer, recorder = self.tracer, self.tracer.recorder
        is_repeatable = recorder.watcher.is_repeatable and not recorder.written_inputs()
        self._check_ending(is_repeatable)
        rebuilder, last_modes = Rebuilder(tracer), modes.current()
        if result is NULL:
            result = tuple([(tuple(each.slots), tuple(each.stack)) for each in tracer.frames])
        rebuild = rebuilder.finish(result)
        tracer.guard_aliasing()
        has_graph = bool(recorder.calls)
        module = recorder.finish(rebuilder.outputs, where) if has_graph else None
        inputs = list(recorder.inputs.values()) if has_graph else []

        def build(interruption: Break | None) -> Segment:
            examples = [example for _, example in inputs]
            graph = None if module is None else self.settings.backend(module, examples)
            if module is not None and not callable(graph):
                raise RuntimeError(f"a backend must return a callable, not {type(graph).__name__}")
            shortcut = getattr(type(graph), "behind_guards", None)
            run = graph if shortcut is None else shortcut(graph, module, examples)
            if shortcut is None:  # Such a backend looks for overlaps itself.
                self._guard_memory()
            # Afterwards, because a backend may assume more about sizes.
            self.guards.assumptions(tracer.env)
            wanted = listed(source.name for source, _ in inputs), listed(rebuilder.held)
            check = self.guards.finish(wanted, (x.source.name for x in tracer.changed.values()))
            places = [Place(each.code, each.globals, each.next) for each in tracer.frames]
            first = self.first_modes
            last = first if last_modes == first else last_modes
            is_idle = not has_graph and self.deepest == self.start_depth
            return Segment(
                *(check, Memo(check), graph, run, rebuild, places, first, last),
                *(is_repeatable, module, interruption),
                tracer.steps if is_idle else None,
            )

        return build

    def _guard_memory(self) -> None:
        """A backend sees which inputs overlap, and may rely on that where one is written to."""
        recorder, guards = self.tracer.recorder, self.guards
        written = [recorder.inputs[node] for node in recorder.written_inputs()]
        tensors = [pair for pair in recorder.inputs.values() if isinstance(pair[1], Tensor)]
        if written and len(tensors) > 1:
            expected = _sharing(*([value for _, value in group] for group in (written, tensors)))
            given = ", ".join(listed(s.name for s, _ in group) for group in (written, tensors))
            guards.require(
                f"{guards.constant(_sharing)}({given}) == {guards.constant(expected)}",
                "the tensors that are written to share memory with the same others",
            )


def capture(
    frames: Sequence[Frame], history: History, settings: Settings, names: dict[str, str]
) -> Segment:
    """Trace as far as possible. After a break, the trace starts over and stops just before it."""
    stop: int | None = None
    interruption: Break | None = None
    while True:
        with _capturing():
            attempt = _Attempt(frames, history, settings, names)
            tracer = attempt.tracer
            try:
                build = attempt.finish(attempt.run(stop), tracer.location())
                break
            except Break as found:
                step = (
                    attempt.outside_libraries(attempt.depth) if found.step is None else found.step
                )
                found.location = found.location or tracer.location()
                if settings.fullgraph:
                    raise Unsupported(f"{found.reason}\n{describe(found.location)}") from (
                        found.__cause__
                    )
                if isinstance(found, TooLong):
                    raise
                stop = step if stop is None else max(min(step, stop - 1), 0)
                interruption = interruption or found
            finally:
                tracer.is_finished = True
    if interruption is not None:  # They would keep the whole trace alive.
        interruption.__traceback__ = interruption.__cause__ = interruption.__context__ = None
    return build(interruption)


def describe(location: Location) -> str:
    text = linecache.getline(location.filename, location.line).strip()
    return f"  at {location}" + f"\n    {text}" * bool(text)
