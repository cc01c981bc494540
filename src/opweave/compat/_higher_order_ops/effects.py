"""The effects of operators, under the names that PyTorch gives them."""

from typing import Any

from opweave.core.dispatch.script_objects import EffectType as _EffectType
from opweave.library.rules import overload_of
from opweave.library.rules import register_effect as _register_effectful_op


def _get_effect(op: Any) -> _EffectType | None:
    return overload_of(op).effect


def has_effects(op: Any) -> bool:
    return getattr(op, "effect", None) is not None
