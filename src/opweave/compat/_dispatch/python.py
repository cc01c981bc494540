"""Switching the `py_impl` rules of overloads on and off, for one thread."""

from opweave.core.keys import Key
from opweave.core.state import changed_keys


def enable_python_dispatcher() -> changed_keys:
    return changed_keys(include=Key.PythonDispatcher.bit)


def no_python_dispatcher() -> changed_keys:
    return changed_keys(drop=Key.PythonDispatcher.bit)
