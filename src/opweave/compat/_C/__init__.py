"""The names of `torch._C` that programs use."""

import opweave as _VariableFunctionsClass  # Pickles find `relu` as its attribute.
from opweave.compat._C import _functorch, _nn
from opweave.compat._C._dispatcher import (
    _after_ADInplaceOrView_keyset,
    _after_autograd_keyset,
    _are_functorch_transforms_active,
    _AutoDispatchBelowADInplaceOrView,
    _AutoDispatchBelowAutograd,
    _DisablePythonDispatcher,
    _DisableTorchDispatch,
    _dispatch_autogradother_backends,
    _dispatch_get_backend_keyset_from_autograd,
    _dispatch_has_backend_fallback,
    _dispatch_has_computed_kernel_for_dispatch_key,
    _dispatch_has_kernel,
    _dispatch_has_kernel_for_any_dispatch_key,
    _dispatch_has_kernel_for_dispatch_key,
    _dispatch_is_alias_key,
    _dispatch_is_included_in_alias,
    _dispatch_kernel_for_dispatch_key_is_fallthrough,
    _dispatch_key_name,
    _dispatch_key_parse,
    _dispatch_keys,
    _dispatch_keyset_full,
    _dispatch_keyset_full_after,
    _dispatch_tls_is_dispatch_key_excluded,
    _dispatch_tls_is_dispatch_key_included,
    _dispatch_tls_local_exclude_set,
    _dispatch_tls_local_include_set,
    _dispatch_tls_set_dispatch_key_excluded,
    _dispatch_tls_set_dispatch_key_included,
    _EnablePreDispatch,
    _EnablePythonDispatcher,
    _ExcludeDispatchKeyGuard,
    _ForceDispatchKeyGuard,
    _get_dispatch_mode,
    _get_dispatch_stack_at,
    _get_schema,
    _IncludeDispatchKeyGuard,
    _is_torch_function_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _PreserveDispatchKeyGuard,
    _SetExcludeDispatchKeyGuard,
)
from opweave.core.devices import device
from opweave.core.dispatch.modes import ModeKey as _TorchDispatchModeKey
from opweave.core.dispatch.overrides import without_overrides as DisableTorchFunction
from opweave.core.dispatch.overrides import (
    without_subclass_overrides as DisableTorchFunctionSubclass,
)
from opweave.core.dispatch.script_objects import ScriptObject
from opweave.core.dispatch.tags import Tag
from opweave.core.dtypes import dtype
from opweave.core.generator import Generator
from opweave.core.geometry import Size
from opweave.core.keys import GRAD_MODE, DispatchKey, DispatchKeySet
from opweave.core.state import set_included
from opweave.core.tensor import Tensor
from opweave.core.tensor import disabled_torch_dispatch as _disabled_torch_dispatch_impl
from opweave.core.tensor import disabled_torch_function as _disabled_torch_function_impl
from opweave.core.tensor_methods import TensorMethods as TensorBase
from opweave.core.unsupported import unsupported as _unsupported
from opweave.operators.linalg.matrices import LinAlgError as _LinAlgError
from opweave.schema import FunctionSchema as _Declared
from opweave.schema import Parameter as Argument
from opweave.schema import Signature as FunctionSchema

_TensorBase = TensorBase
# For the annotations of `symbolic` methods, which only TorchScript's exporter calls.
Graph = _unsupported("_C.Graph")
Value = _unsupported("_C.Value")


def parse_schema(text: str) -> FunctionSchema:
    declared = _Declared.parse(text)
    return FunctionSchema(declared.namespace or "aten", declared)


def _set_grad_enabled(mode: bool) -> None:
    set_included(GRAD_MODE, mode)


def _get_tracing_state() -> None:
    """TorchScript is never tracing."""


def _log_api_usage_once(event: str) -> None:
    """opweave keeps no usage log."""


def _get_privateuse1_backend_name() -> str:
    return "privateuseone"
