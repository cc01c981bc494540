"""Which functions become nodes of a graph, where all others are interpreted."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from opweave.capture.values import ATOMS, SYMBOLIC, is_a
from opweave.core.dispatch.namespaces import OpOverloadPacket
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor
from opweave.fake import FakeTensor
from opweave.library.custom import CustomOpDef

_OVERRIDABLE = overridable(len).__code__
_OPERATOR_MODULES = (
    *("opweave.operators.", "opweave.nn.functional.", "opweave.autograd.members"),
    *("opweave.core.tensor", "opweave.core.dispatch.public", "opweave.core.promotion"),
)
# Methods that only report sizes, strides and dtypes.
DESCRIPTIVE = frozenset(
    {"size", "dim", "numel", "stride", "element_size", "__len__"}
    | {"is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_inference"}
)
# What deals in memory, in the autograd graph or in the state of the process.
UNTRACEABLE = frozenset(
    """backward grad detach_ requires_grad_ register_hook register_post_accumulate_grad_hook
    retain_grad numpy __array__ __array_wrap__ __dlpack__ __dlpack_device__ to_dlpack from_dlpack
    from_numpy frombuffer storage _typed_storage untyped_storage storage_offset data_ptr
    const_data_ptr is_set_to _is_view share_memory_ is_shared pin_memory apply_ map_ as_subclass
    _make_subclass _make_wrapper_subclass __new__ __getstate__ __reduce_ex__ __deepcopy__ __repr__
    __format__ set_printoptions set_default_tensor_type _record_function_enter
    _record_function_enter_new _record_function_exit""".split()  # noqa: SIM905
)


def is_operator(function: Any) -> bool:
    if type(function) is not FunctionType:
        return is_a(function, (OpOverload, OpOverloadPacket, CustomOpDef))
    if function.__code__ is _OVERRIDABLE:
        return str(function.__module__).partition(".")[0] in ("opweave", "torch")
    return str(function.__globals__.get("__name__")).startswith(_OPERATOR_MODULES)


def is_built_in(function: Any) -> bool:
    if is_a(function, OpOverload):
        return function.declaration is not None
    return type(function) is FunctionType and is_operator(function)


def method_name(function: Any) -> str | None:
    name = function.__name__ if type(function) is FunctionType else ""
    return name if getattr(Tensor, name, None) is function else None


def is_result(value: Any) -> bool:
    """Whether a trace can hold what an operator gave."""
    if is_a(value, tuple) or type(value) is list:
        return all(map(is_result, value))
    return type(value) is FakeTensor or type(value) in ATOMS or type(value) in SYMBOLIC
