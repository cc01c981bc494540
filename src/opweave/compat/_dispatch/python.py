"""Switching the `py_impl` rules of overloads on and off, for one thread."""

from opweave.compat._C import _DisablePythonDispatcher as no_python_dispatcher
from opweave.compat._C import _EnablePreDispatch as enable_pre_dispatch
from opweave.compat._C import _EnablePythonDispatcher as enable_python_dispatcher
