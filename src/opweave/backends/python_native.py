"""Switches for kernels in the GPU languages Triton and CuTe, of which opweave has none.

What a program sets can be read back, and changes no result.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from opweave.backends.properties import flag_attribute
from opweave.core.flags import Flag, scoped

_disabled_operations: set[str] = set()
_disabled_keys: set[str] = set()


class DSLController:
    """The switch of one language."""

    available = False
    version = None

    def __init__(self, name: str) -> None:
        self.name, self._flag = name, Flag(f"{name}.enabled", True)

    @property
    def enabled(self) -> bool:
        return self._flag.get()

    @enabled.setter
    def enabled(self, value: bool) -> None:
        flag_attribute(self._flag).__set__(sys.modules[__name__], value)

    def enable(self) -> None:
        self.enabled = True

    def disable(self) -> None:
        self.enabled = False

    def disabled(self) -> AbstractContextManager[None]:
        return scoped({self._flag: False})

    def __repr__(self) -> str:
        return f"DSLController({self.name}, unavailable, {'en' if self.enabled else 'dis'}abled)"


cutedsl, triton = _CONTROLLERS = DSLController("cutedsl"), DSLController("triton")
all_dsls = [each.name for each in _CONTROLLERS]
available_dsls = [each.name for each in _CONTROLLERS if each.available]


def get_dsl_operations(dsl_name: str) -> list[str]:  # noqa: ARG001  # there are none
    return []


def is_dsl_disabled(dsl_name: str) -> bool:
    return any(each.name == dsl_name and not each.enabled for each in _CONTROLLERS)


def disable_operations(*op_symbols: str) -> None:
    _disabled_operations.update(op_symbols)


def enable_operations(*op_symbols: str) -> None:
    _disabled_operations.difference_update(op_symbols)


def is_operation_disabled(op_symbol: str) -> bool:
    return op_symbol in _disabled_operations


@contextmanager
def operations_disabled(*op_symbols: str) -> Iterator[None]:
    added = set(op_symbols) - _disabled_operations
    disable_operations(*added)
    try:
        yield
    finally:
        enable_operations(*added)


def disable_dispatch_keys(*dispatch_keys: str) -> None:
    _disabled_keys.update(dispatch_keys)


def enable_dispatch_keys(*dispatch_keys: str) -> None:
    _disabled_keys.difference_update(dispatch_keys)
