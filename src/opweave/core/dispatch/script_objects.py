"""Opaque objects as operator arguments, and the fakes that stand in for them while tracing."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from opweave.core.keys import FAKE_OBJECT, Key

FakeClass = TypeVar("FakeClass", bound=type)
_fake_classes: dict[str, Any] = {}
script_classes: dict[str, type[ScriptObject]] = {}


class EffectType(enum.Enum):
    """Calls with an effect are neither dropped from a graph nor reordered."""

    ORDERED = "Ordered"


class ScriptObject:
    """The base of classes that schemas name as `__torch__.torch.classes.<namespace>.<Name>`.

    A subclass gives its name as `class Queue(ScriptObject, name="mylib::Queue")`.
    """

    _script_name: ClassVar[str]
    _keys = 0

    def __init_subclass__(cls, name: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if name is not None:
            cls._script_name = dotted(name)
            script_classes[cls._script_name] = cls

    def __obj_flatten__(self) -> tuple[tuple[str, Any], ...]:
        """The state from which a fake class builds its stand-in."""
        return tuple(vars(self).items())


class FakeScriptObject:
    """Stands in for a `ScriptObject`. A call that has one runs only `py_impl` rules."""

    _keys = Key.PythonDispatcher.bit | FAKE_OBJECT

    def __init__(self, wrapped_obj: Any, script_class_name: str, x: ScriptObject | None) -> None:
        self.wrapped_obj, self.script_class_name, self.real_obj = wrapped_obj, script_class_name, x
        self._script_name = dotted(script_class_name)
        for name in dir(wrapped_obj):
            if not name.startswith("_") and callable(method := getattr(wrapped_obj, name)):
                setattr(self, name, method)


def dotted(name: str) -> str:
    """`ns.Name`, from that, `ns::Name` or a schema's long form."""
    return name.removeprefix("__torch__.torch.classes.").replace("::", ".")


def register_fake_class(qualname: str, fake_class: Any = None) -> Callable[[FakeClass], FakeClass]:
    """Register the class, with a classmethod `__obj_unflatten__`, that fakes a script class."""

    def register(kind: FakeClass) -> FakeClass:
        if not hasattr(kind, "__obj_unflatten__"):
            raise RuntimeError(f"{kind.__name__} must define the classmethod __obj_unflatten__")
        _fake_classes[dotted(qualname)] = kind
        return kind

    return register if fake_class is None else register(fake_class)


def deregister_fake_class(qualname: str) -> Any:
    if not has_fake_class(qualname):
        raise RuntimeError(f"{qualname} has no fake class")
    return _fake_classes.pop(dotted(qualname))


def has_fake_class(qualname: str) -> bool:
    return dotted(qualname) in _fake_classes


def find_fake_class(qualname: str) -> Any:
    return _fake_classes.get(dotted(qualname))


def fake_object(real: ScriptObject, convert: Callable[[Any], Any]) -> FakeScriptObject:
    """The stand-in for `real`, with `convert` applied to each value of its state."""
    if (kind := find_fake_class(real._script_name)) is None:
        raise RuntimeError(f"{real._script_name} has no fake class: use register_fake_class")
    flat = tuple((name, convert(value)) for name, value in real.__obj_flatten__())
    name = f"__torch__.torch.classes.{real._script_name}"
    return FakeScriptObject(kind.__obj_unflatten__(flat), name, real)
