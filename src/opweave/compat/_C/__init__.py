"""The names of `torch._C` that programs use."""

from opweave.compat._C import _functorch
from opweave.core.dispatch.modes import ModeKey as _TorchDispatchModeKey
from opweave.core.dispatch.modes import stack_for
from opweave.core.dispatch.overrides import without_overrides as DisableTorchFunction
from opweave.core.dispatch.overrides import (
    without_subclass_overrides as DisableTorchFunctionSubclass,
)
from opweave.core.dispatch.script_objects import ScriptObject
from opweave.core.dispatch.tags import Tag
from opweave.core.generator import Generator
from opweave.core.keys import (
    AUTOGRAD,
    EXCLUDED_SHIFT,
    GRAD_MODE,
    RUNTIME,
    DispatchKey,
    DispatchKeySet,
)
from opweave.core.state import changed_keys, set_included, state
from opweave.core.tensor import Tensor
from opweave.core.tensor import disabled_torch_dispatch as _disabled_torch_dispatch_impl
from opweave.core.tensor import disabled_torch_function as _disabled_torch_function_impl
from opweave.core.tensor_methods import TensorMethods as TensorBase
from opweave.core.unsupported import unsupported as _unsupported
from opweave.operators.linalg.matrices import LinAlgError as _LinAlgError
from opweave.schema import FunctionSchema as _Declared
from opweave.schema import Signature as FunctionSchema

_TensorBase = TensorBase
# For the annotations of `symbolic` methods, which only TorchScript's exporter calls.
Graph = _unsupported("_C.Graph")
Value = _unsupported("_C.Value")


def parse_schema(text: str) -> FunctionSchema:
    declared = _Declared.parse(text)
    return FunctionSchema(declared.namespace or "aten", declared)


def _dispatch_keys(tensor: Tensor) -> DispatchKeySet:
    return DispatchKeySet.from_raw_repr(tensor._keys & RUNTIME)


def _dispatch_tls_local_include_set() -> DispatchKeySet:
    return DispatchKeySet.from_raw_repr(state.keys & RUNTIME)


def _dispatch_tls_local_exclude_set() -> DispatchKeySet:
    return DispatchKeySet.from_raw_repr(state.keys >> EXCLUDED_SHIFT & RUNTIME)


def _ExcludeDispatchKeyGuard(keys: DispatchKeySet) -> changed_keys:
    return changed_keys(exclude=keys.bits & RUNTIME)


def _IncludeDispatchKeyGuard(key: DispatchKey) -> changed_keys:
    return changed_keys(include=key.bit)


def _AutoDispatchBelowAutograd() -> changed_keys:
    return changed_keys(exclude=AUTOGRAD)


def _DisableTorchDispatch() -> changed_keys:
    return changed_keys(exclude=DispatchKey.Python.bit)


def _len_torch_dispatch_stack() -> int:
    return stack_for(DispatchKey.Python).count()


def _set_grad_enabled(mode: bool) -> None:
    set_included(GRAD_MODE, mode)


def _get_tracing_state() -> None:
    """TorchScript is never tracing."""


def _log_api_usage_once(event: str) -> None:
    """opweave keeps no usage log."""
