"""The names of `torch._library.effects`."""

from opweave.core.dispatch.script_objects import EffectType
