"""A segment: one graph, from a position in the program up to its end or the next graph break."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from opweave.amp import autocast_mode
from opweave.capture import modes, rules  # noqa: F401
from opweave.capture.bytecode import primitives
from opweave.capture.bytecode.frames import NULL, Code, Frame, Unread
from opweave.capture.dynamism import History
from opweave.capture.errors import (
    BackendCompilerFailed,
    Break,
    Location,
    Unsupported,
    describe,
    is_interrupt,
)
from opweave.capture.faults import CompilerFaultWarning
from opweave.capture.guards import Check, Guards
from opweave.capture.hazards import memory_of
from opweave.capture.memo import Memo
from opweave.capture.rebuilding import Rebuilder
from opweave.capture.recovery import Recovery, plan_recovery
from opweave.capture.script import listed
from opweave.capture.tracer import TooLong, Tracer
from opweave.core.state import state
from opweave.core.tensor import Tensor, memory_id
from opweave.fx.graph_module import GraphModule

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
_Result = TypeVar("_Result")
# A break inside a library is moved out to the user's call, which Python runs whole. Not in these.
_RESUMABLE = ("opweave.nn.", "opweave.autograd.grad_mode", "opweave.capture.program")


class Settings(NamedTuple):
    backend: Backend
    fullgraph: bool
    dynamic: bool | None
    recompile_limit: int | None = None
    name: str | None = None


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
    recovery: Recovery
    needs_saving: bool
    module: GraphModule | None
    interruption: Break | None
    steps: int  # how many instructions it covers
    is_idle: bool  # whether it neither calls an operator nor enters a function


def values_of(frames: Sequence[Frame]) -> list[Any]:
    return [value for frame in frames for value in (*frame.slots, *frame.stack)]


def _apart(trace: Callable[[], _Result]) -> _Result:
    """Whatever modes a trace switches, and wherever it is interrupted, the thread keeps its own."""
    thread, autocast = vars(state), vars(autocast_mode._settings)
    thread_before, autocast_before = dict(thread), dict(autocast)
    try:
        thread.update(flags=dict(state.flags), mode_stacks={}, stand_ins=[])
        autocast.update(weights={})
        return trace()
    finally:
        try:
            thread |= thread_before
        finally:
            autocast |= autocast_before


def _sharing(written: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    """Which tensors lie in the memory of one that is written to, and at what offset."""
    owners = {memory_id(each): index for index, each in enumerate(written)}
    pairs = ((index, owners.get(memory_id(each))) for index, each in enumerate(tensors))
    return [
        (index, owner, tensors[index]._offset - written[owner]._offset)
        for index, owner in pairs
        if owner is not None
    ]


def _compiled(backend: Backend, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    try:
        graph = backend(module, examples)
    except Exception as error:
        if is_interrupt(error) or isinstance(error, CompilerFaultWarning):
            raise
        problem = f"the backend raised {type(error).__name__}: {error}"
        raise BackendCompilerFailed(problem, error) from error
    if not callable(graph):
        raise BackendCompilerFailed(f"a backend must return a callable, not {type(graph).__name__}")
    return graph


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

    def trace(self, stop: int | None) -> Callable[[Break | None], Segment]:
        return self.finish(self.run(stop), self.tracer.location())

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
                if is_interrupt(error) or id(error) not in tracer.failures:
                    raise
                failure = Break(
                    f"{type(error).__name__} is raised: {error}", step=tracer.births[id(error)][1]
                )
                failure.location = tracer.failures[id(error)]
                *_, (origin, _) = traceback.walk_tb(error.__traceback__)
                if isinstance(error, Exception) and origin.f_code is not primitives.throw.__code__:
                    failure.suspect = error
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

    def _check_copies(self, outputs: Sequence[Any]) -> None:
        """A copy that stands for a live view may only be read, and only inside the graph."""
        shown = {memory_of(each) for each in outputs if isinstance(each, Tensor)}
        for copy, step in self.tracer.copies:
            if memory_of(copy) in shown or memory_of(copy) in self.tracer.recorder.watcher.written:
                raise Break("a quantized weight is written to, or outlives the graph", step=step)

    def _check_ending(self) -> None:
        tracer = self.tracer
        tracer.check_sharing()
        for left in (tracer.handled, *tracer.tokens):
            if left is not None:
                step = tracer.births[id(left)][1]
                raise Break("an error is being handled, or a context variable is set", step=step)
        for generator, frame in tracer.generators:
            if generator.gi_suspended and frame.is_protected and not tracer.closes_idly(generator):
                step = tracer.births[id(generator)][1]
                raise Break("a generator is left inside a `try` or `with`", step=step)

    def finish(self, result: Any, where: Location) -> Callable[[Break | None], Segment]:
        """End the trace. What is left to do needs the thread's modes as they were."""
        tracer, recorder = self.tracer, self.tracer.recorder
        self._check_ending()
        rebuilder, last_modes = Rebuilder(tracer), modes.current()
        if result is NULL:
            result = tuple([(tuple(each.slots), tuple(each.stack)) for each in tracer.frames])
        rebuild = rebuilder.finish(result)
        self._check_copies(rebuilder.outputs)
        tracer.guard_aliasing()
        if has_graph := bool(recorder.calls):
            tracer.guard_patches()
        module = recorder.finish(rebuilder.outputs, where) if has_graph else None
        inputs = list(recorder.inputs.values()) if has_graph else []
        recovery = plan_recovery(tracer)

        def build(interruption: Break | None) -> Segment:
            examples = [example for _, example in inputs]
            graph = None if module is None else _compiled(self.settings.backend, module, examples)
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
            needs_saving = bool(recovery.inputs or recovery.generators)
            return Segment(
                *(check, Memo(check), graph, run, rebuild, places, first, last),
                *(recovery, needs_saving, module, interruption, tracer.steps, is_idle),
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
    may_inline = True
    while True:
        attempt = _Attempt(frames, history, settings, names)
        tracer = attempt.tracer
        tracer.may_inline = may_inline
        try:
            build = _apart(partial(attempt.trace, stop))
            break
        except Break as found:
            if settings.fullgraph and tracer.has_inlined:
                may_inline = False  # What can't be interpreted may still be a node.
                continue
            step = attempt.outside_libraries(attempt.depth) if found.step is None else found.step
            found.location = found.location or tracer.location()
            if settings.fullgraph:
                problem = f"{found.reason}\n{describe(found.location)}"
                raise Unsupported(problem) from found.__cause__
            if isinstance(found, TooLong):
                raise
            stop = step if stop is None else max(min(step, stop - 1), 0)
            interruption = interruption or found
        finally:
            tracer.is_finished = True
    if interruption is not None:  # They would keep the whole trace alive.
        interruption.__traceback__ = interruption.__cause__ = interruption.__context__ = None
    return build(interruption)
