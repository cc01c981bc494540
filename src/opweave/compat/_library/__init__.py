"""The names of `torch._library`."""

from opweave.compat._library import effects, fake_class_registry
from opweave.core.dispatch.script_objects import register_fake_class
