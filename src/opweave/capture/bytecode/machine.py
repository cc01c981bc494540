"""`Machine`: steps through a stack of frames, doing to values just what Python does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.capture.bytecode.frames import NULL, RETURN, Frame


class Machine:
    """Runs what capture leaves to Python. The tracer is a subclass that does things in thought."""

    catches: Any = BaseException

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.handled: BaseException | None = None

    def do(self, function: Any, /, *args: Any) -> Any:
        return self.enter(function, args, {})

    def enter(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call, or a frame that will produce it."""
        if (handled := self.handled) is None:
            return function(*args, **kwargs)
        # So that `sys.exception()` and the context of a new error are right.
        traceback = handled.__traceback__
        try:
            raise handled
        except BaseException:  # noqa: BLE001
            handled.__traceback__ = traceback
            return function(*args, **kwargs)

    def scope(self, scope: dict[str, Any]) -> dict[str, Any]:
        """A function's globals, as a value that the machine may be given."""
        return scope

    def step(self, floor: int = 0) -> Any:
        """Run one instruction. NULL, unless the frame above the lowest `floor` ones is left.

        Then the answer is that frame's value. An error that it does not handle is raised.
        """
        frames = self.frames
        frame = frames[-1]
        run, argument, _, _, _ = frame.code.instructions[frame.next]
        frame.next += 1
        try:
            if (outcome := run(self, frame, frame.stack, argument)) is None:
                return NULL
        except self.catches as error:
            self.unwind(error, floor)
            return NULL
        if type(outcome) is Frame:
            self.push(outcome)
            return NULL
        frames.pop()
        if outcome is RETURN:
            frame.slots = []
        if len(frames) == floor:
            return frame.stack.pop()
        frames[-1].stack.append(frame.stack.pop())
        return NULL

    def push(self, frame: Frame) -> None:
        self.frames.append(frame)

    def unwind(self, error: BaseException, floor: int = 0) -> None:
        """Go to the nearest handler in the frames above `floor`, or else raise."""
        while len(self.frames) > floor:
            frame = self.frames[-1]
            self.pass_through(frame, error)
            if (handler := frame.current.handler) is not None:
                del frame.stack[handler.depth :]
                frame.stack += [0, error] if handler.pushes_position else [error]
                frame.next = handler.target
                return
            self.frames.pop()
        raise error

    def pass_through(self, frame: Frame, error: BaseException) -> None:
        if frame.current.name != "RERAISE" and not frame.module.startswith("opweave.capture."):
            frame.add_to_traceback(error)

    def is_unwinding(self) -> bool:
        """Whether an error is being handled, or is on its way to a handler."""
        stack = self.frames[-1].stack
        return self.handled is not None or any(isinstance(each, BaseException) for each in stack)

    def finish(self, floor: int = 0) -> Any:
        while (result := self.step(floor)) is NULL:
            pass
        return result
