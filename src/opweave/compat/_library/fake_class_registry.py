"""Fake classes for script objects, under the name that PyTorch gives them."""

from opweave.core.dispatch.script_objects import (
    FakeScriptObject,
    deregister_fake_class,
    find_fake_class,
    has_fake_class,
    register_fake_class,
)
