"""The thread's modes, which a trace really switches, and which a graph switches again."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from opweave.amp import autocast_mode
from opweave.capture.guards import Guards
from opweave.core import dtypes, flags
from opweave.core.keys import AUTOGRAD, EXCLUDED_SHIFT, GRAD_MODE, OWN_FLAGS, Key
from opweave.core.state import CPU_KEYS, state
from opweave.fx.node import has_side_effect

Modes = tuple[Any, ...]
SWITCHED_KEYS = GRAD_MODE | AUTOGRAD << EXCLUDED_SHIFT | Key.AutocastCPU.bit | OWN_FLAGS
_ORDINARY_KEYS = SWITCHED_KEYS | Key.BackendSelect.bit | Key.ADInplaceOrView.bit
_autocast = autocast_mode._settings
# The fields of thread state that traced code may use, by their owner.
FIELDS = {
    id(state): ("keys", "fresh_keys", "flags", "default_device", "exporting"),
    id(_autocast): ("dtype", "caches", "depth"),
}
_FLAGS = [each for each in vars(flags).values() if isinstance(each, flags.Flag)]
_FLAGS += flags.PRECISIONS.values()
_shared = attrgetter("shared")


def current() -> Modes:
    """The arguments of `set_modes` that lead back to the present."""
    return (
        state.keys & SWITCHED_KEYS,
        state.fresh_keys != CPU_KEYS,
        (_autocast.dtype, _autocast.caches, _autocast.depth),
        tuple(state.flags.items()),
    )


@has_side_effect
def set_modes(keys: int, inference: bool, autocast: Sequence[Any], own_flags: Any) -> None:
    """Set grad mode, inference mode, autocast and the thread's own flags."""
    state.keys = state.keys & ~SWITCHED_KEYS | keys
    state.fresh_keys = CPU_KEYS & ~AUTOGRAD if inference else CPU_KEYS
    _autocast.dtype, _autocast.caches, _autocast.depth = autocast
    if not _autocast.depth:
        autocast_mode.clear_autocast_cache()
    state.flags = dict(own_flags)


def is_intercepted() -> bool:
    """Whether a mode, a transform or another trace wants to see each operator."""
    return bool(
        state.keys & ~_ORDINARY_KEYS
        or state.function_modes
        or state.interpreters
        or state.saved_tensor_hooks
    )


def _settings() -> tuple[Any, ...]:
    is_optional = flags.matmul_precision.shared is flags.BF16_IF_FASTER
    return state.default_device, dtypes.get_default_dtype(), is_optional, *map(_shared, _FLAGS)


def guard(guards: Guards) -> None:
    for read, description in (
        (current, "grad mode, inference mode and autocast are the same"),
        (_settings, "the default dtype, the default device and the backends' flags are the same"),
    ):
        guards.require(f"{guards.constant(read)}() == {guards.constant(read())}", description)
