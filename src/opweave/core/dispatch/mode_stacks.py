"""Dispatch modes, and the stacks on which each thread keeps them."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from opweave._interrupts import atomic, scope
from opweave.core.keys import Key
from opweave.core.state import set_included, state


class ModeKey(enum.Enum):
    """The role of one of opweave's own modes."""

    FUNCTIONAL = enum.auto()
    PROXY = enum.auto()
    FAKE = enum.auto()


class TorchDispatchMode:
    """Inside `with`, gets every operator that this thread calls, after autograd has seen it."""

    supports_higher_order_operators = False
    _mode_key: ModeKey | None = None
    # `Key.PreDispatch` for a mode that wants operators before autograd, with composites whole.
    _dispatch_key: Key | None = None

    def __init__(self, _dispatch_key: Key | None = None) -> None:
        self._dispatch_key = _dispatch_key

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Self:
        stack_for(self._dispatch_key or Key.Python).push(self)
        return self

    @atomic
    def __exit__(self, *_: object) -> None:
        stack_for(self._dispatch_key or Key.Python).remove(self)


class ModeStack:
    """One thread's modes for one key, which the thread includes while there are any."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self.modes: list[TorchDispatchMode] = []

    def push(self, mode: TorchDispatchMode) -> None:
        self._insert(len(self.modes), mode)

    @atomic
    def _insert(self, place: int, mode: TorchDispatchMode) -> None:
        self.modes[place:place] = [mode]
        set_included(self.key.bit, True)

    @atomic
    def remove(self, mode: TorchDispatchMode) -> TorchDispatchMode:
        place = -1
        while self.modes[place] is not mode:
            place -= 1
        del self.modes[place]
        set_included(self.key.bit, self.modes != [])
        return mode

    def top(self) -> TorchDispatchMode | None:
        return self.modes[-1] if self.modes else None

    def find(self, mode_key: ModeKey | None) -> TorchDispatchMode | None:
        return next((each for each in reversed(self.modes) if each._mode_key is mode_key), None)

    def count(self) -> int:
        return len(self.modes)

    def pop(self) -> TorchDispatchMode:
        if not self.modes:
            raise AssertionError(f"the {self.key.name} stack has no mode to pop")
        return self.remove(self.modes[-1])

    @scope
    def popped(self) -> Iterator[TorchDispatchMode]:
        place, mode = len(self.modes) - 1, self.pop()
        try:
            yield mode
        finally:
            self._insert(place, mode)


class PreDispatchStack(ModeStack):
    """Has one slot for the proxy mode and one above it for the functional mode.

    Any other mode, such as a schema checker, may enter only an empty stack, and stays on top.
    """

    _SLOTS = (ModeKey.PROXY, ModeKey.FUNCTIONAL)

    def push(self, mode: TorchDispatchMode) -> None:
        role = mode._mode_key
        if self.find(role) if role in self._SLOTS else self.modes:
            raise AssertionError(
                f"{type(mode).__name__} can't join {[type(each).__name__ for each in self.modes]}: "
                "the pre-dispatch stack has one slot for a proxy mode and one for a functional "
                "mode, and any other must enter first"
            )
        is_above_proxy = role is ModeKey.FUNCTIONAL and self.find(ModeKey.PROXY) is not None
        self._insert(int(is_above_proxy), mode)

    def get(self, index: int) -> TorchDispatchMode | None:
        return self.find(self._SLOTS[index])

    @property
    def _schema_check_mode(self) -> TorchDispatchMode | None:
        return self.find(None)


@atomic
def stack_for(key: Key) -> ModeStack:
    if key.bit not in state.mode_stacks:  # hashing an enum would call Python
        kind = PreDispatchStack if key is Key.PreDispatch else ModeStack
        state.mode_stacks[key.bit] = kind(key)
    stack: ModeStack = state.mode_stacks[key.bit]
    return stack
