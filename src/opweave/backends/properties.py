"""Modules whose attributes are flags, and the freezing of those attributes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from opweave.core.flags import PRECISIONS, Flag, Precision, scoped

_frozen = Flag("frozen", False)


def disable_global_flags() -> None:
    """Forbid assignment to flags from now on. The `flags()` context managers still work."""
    _frozen.set(True)


def flags_frozen() -> bool:
    """Whether `disable_global_flags` is in force."""
    return _frozen.get()


def thawed() -> AbstractContextManager[None]:
    """Allow this thread to assign flags for the length of a `with` block."""
    return scoped({_frozen: False})


class ContextProp:
    """An attribute with a getter and a setter, which refuses assignment while flags are frozen."""

    def __init__(self, getter: Callable[[], Any], setter: Callable[[Any], Any]) -> None:
        self.getter, self.setter = getter, setter

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.getter()

    def __set__(self, instance: ModuleType, value: Any) -> None:
        if flags_frozen():
            raise RuntimeError(
                f"not allowed to set {instance.__name__} flags after disable_global_flags: "
                "use the flags() context manager"
            )
        self.setter(value)


class PropModule(ModuleType):
    """A stand-in for the module `m`, so that a subclass can give it `ContextProp`s."""

    def __init__(self, m: ModuleType, name: str) -> None:
        super().__init__(name, m.__doc__)
        self.m = m

    def __getattr__(self, name: str) -> Any:
        return getattr(self.m, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self.m), *dir(type(self)), *vars(self)})


def replace_module(name: str, kind: type[PropModule]) -> None:
    module = sys.modules[name]
    stand_in = sys.modules[name] = kind(module, name)
    stand_in.__spec__, stand_in.__package__ = module.__spec__, module.__package__


def flag_attribute(flag: Flag[Any]) -> ContextProp:
    return ContextProp(flag.effective if isinstance(flag, Precision) else flag.get, flag.set)


def assign(values: Mapping[Flag[Any], Any]) -> tuple[Any, ...]:
    """Set flags, all or none, and return their old values. `None` leaves a flag alone."""
    changes = {flag: value for flag, value in values.items() if value is not None}
    for flag, value in changes.items():
        flag.check(value)
    before = tuple(flag.own() if isinstance(flag, Precision) else flag.get() for flag in values)
    for flag, value in changes.items():
        flag.set(value)
    return before


def _get_fp32_precision_getter(backend: str, op: str) -> Callable[[], str]:
    return PRECISIONS[backend, op].effective


def _set_fp32_precision_setter(backend: str, op: str) -> Callable[[str], None]:
    return PRECISIONS[backend, op].set


class _FP32Precision:
    """The settings of one operation of one backend, such as `mkldnn.matmul`."""

    __slots__ = ("backend", "op")

    def __init__(self, backend: str, op: str) -> None:
        self.backend, self.op = backend, op

    @property
    def fp32_precision(self) -> str:
        return PRECISIONS[self.backend, self.op].effective()

    @fp32_precision.setter
    def fp32_precision(self, value: str) -> None:
        PRECISIONS[self.backend, self.op].set(value)


class Verbosity(AbstractContextManager["Verbosity"]):
    """Would turn on the log of a vendor's library. None is used, so there is nothing to log."""

    def __init__(self, level: int) -> None:
        self.level = level

    def __exit__(self, *_: object) -> None:
        return None
