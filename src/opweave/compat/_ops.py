"""The names of `torch._ops`."""

from opweave.core.dispatch.base import OperatorBase, TransformType
from opweave.core.dispatch.higher_order import HigherOrderOperator
from opweave.core.dispatch.higher_order import _Namespace as _HigherOrderNamespace
from opweave.core.dispatch.higher_order import registered as _higher_order_ops
from opweave.core.dispatch.mode_stacks import ModeKey, ModeStack, TorchDispatchMode, stack_for
from opweave.core.dispatch.namespaces import Namespaces as _Ops
from opweave.core.dispatch.namespaces import OpNamespace as _OpNamespace
from opweave.core.dispatch.namespaces import OpOverloadPacket, dl_open_guard, ops
from opweave.core.dispatch.overload import (
    OpOverload,
    TorchBindOpOverload,
    add_cached_op,
    get_cached_ops,
    reset_cached_ops,
)
from opweave.core.dispatch.resolution import resolve_key
from opweave.core.keys import ALIASES, DispatchKey

_ModeStackStateForPreDispatch = ModeStack
cached_ops = get_cached_ops()


def is_included_in_alias(key: DispatchKey, alias: DispatchKey) -> bool:
    return key is alias or bool(ALIASES.get(alias, 0) & key.bit)


def mode_stack_state_for_pre_dispatch() -> ModeStack:
    return stack_for(DispatchKey.PreDispatch)


def _set_mode_pre_dispatch(mode: TorchDispatchMode) -> None:
    mode_stack_state_for_pre_dispatch().push(mode)


def unset_mode_pre_dispatch(
    mode_key: ModeKey | None, schema_check: bool = False
) -> TorchDispatchMode | None:
    if schema_check != (mode_key is None):
        raise AssertionError("pass either a mode key or schema_check=True")
    mode = _get_dispatch_mode_pre_dispatch(mode_key)
    return mode and mode_stack_state_for_pre_dispatch().remove(mode)


def _pop_mode_from_pre_dispatch() -> TorchDispatchMode:
    return mode_stack_state_for_pre_dispatch().pop()


def _get_dispatch_mode_pre_dispatch(mode_key: ModeKey | None) -> TorchDispatchMode | None:
    if mode_key is ModeKey.FAKE:
        raise AssertionError("the pre-dispatch stack has no slot for a fake mode")
    return mode_stack_state_for_pre_dispatch().find(mode_key)


def _get_current_dispatch_mode_pre_dispatch() -> TorchDispatchMode | None:
    return mode_stack_state_for_pre_dispatch().top()


def _len_torch_dispatch_stack_pre_dispatch() -> int:
    return mode_stack_state_for_pre_dispatch().count()
