"""What belongs to a thread: its dispatch keys, grad mode, modes and default device."""

from __future__ import annotations

import threading
from typing import Any

from opweave._interrupts import atomic
from opweave.core.keys import (
    AUTOGRAD,
    EXCLUDED_SHIFT,
    GRAD_MODE,
    Key,
    bits,
)

CPU_KEYS = bits(Key.CPU, Key.AutogradCPU)
META_KEYS = bits(Key.Meta, Key.AutogradMeta)


class ThreadState(threading.local):
    def __init__(self) -> None:
        # Joined to the keys of a call's tensors, this is what the routes of an operator are
        # cached by. The excluded keys are in the upper bits.
        self.keys = bits(Key.BackendSelect, Key.ADInplaceOrView) | GRAD_MODE
        # The keys of new CPU tensors, which lack autograd in inference mode.
        self.fresh_keys = CPU_KEYS
        self.default_device: Any = None
        self.outer_devices: list[Any] = []
        self.function_modes: list[Any] = []
        self.mode_stacks: dict[int, Any] = {}
        self.fake_modes: list[Any] = []
        self.interpreters: list[Any] = []
        self.dual_level: Any = None
        self.saved_tensor_hooks: list[Any] = []
        self.flags: dict[Any, Any] = {}
        # Whether `export` is tracing a model.
        self.exporting = False
        # Whether `compile` is turning bytecode into a graph.
        self.capturing = False
        # A trace's copies of what only Python can alias. A write to one would be lost.
        self.stand_ins: list[Any] | None = None


state = ThreadState()


def is_grad_enabled() -> bool:
    """Whether this thread records operations for autograd."""
    return bool(state.keys & GRAD_MODE)


def is_inference_mode_enabled() -> bool:
    """Whether this thread is inside `inference_mode`."""
    return not state.fresh_keys & AUTOGRAD


def is_excluded(keys: int) -> bool:
    return bool(state.keys >> EXCLUDED_SHIFT & keys)


@atomic
def set_included(keys: int, included: bool) -> None:
    state.keys = state.keys | keys if included else state.keys & ~keys


class changed_keys:
    """Change the thread's keys for the length of a `with` block. Other bits are left alone."""

    __slots__ = ("_raised", "_touched", "_before")

    def __init__(
        self, *, include: int = 0, drop: int = 0, exclude: int = 0, admit: int = 0
    ) -> None:
        self._raised = include | exclude << EXCLUDED_SHIFT
        self._touched = self._raised | drop | admit << EXCLUDED_SHIFT

    def __enter__(self) -> None:
        self._before = state.keys
        state.keys = self._before & ~self._touched | self._raised

    @atomic
    def __exit__(self, *_: object) -> None:
        state.keys = state.keys & ~self._touched | self._before & self._touched
