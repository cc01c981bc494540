"""The queries and guards of the dispatcher that PyTorch has in `torch._C`."""

from functools import partial

from opweave.core import keys as keysets
from opweave.core.dispatch import namespaces, resolution
from opweave.core.dispatch.mode_stacks import ModeKey, TorchDispatchMode, stack_for
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.overrides import OVERRIDES
from opweave.core.keys import AUTOGRAD, EXCLUDED_SHIFT, RUNTIME, DispatchKey, DispatchKeySet
from opweave.core.state import changed_keys, is_excluded, set_included, state
from opweave.core.tensor import Tensor
from opweave.schema import Signature

KeyOrName = DispatchKey | str
_parse = _dispatch_key_parse = DispatchKey.parse
_set = DispatchKeySet.from_raw_repr


def _find(qualname: str) -> OpOverload:
    namespace, _, rest = qualname.partition("::")
    name, _, overload = rest.partition(".")
    packet = namespaces.find_packet(namespace, name)
    if packet is None or (overload or "default") not in packet._overloads:
        raise RuntimeError(f"the operator {qualname} does not exist")
    return packet._overloads[overload or "default"]


def _get_schema(name: str, overload: str) -> Signature:
    return _find(f"{name}.{overload}")._schema


def _dispatch_has_kernel(name: str) -> bool:
    try:
        _find(name)
    except RuntimeError:
        return False
    return True


def _dispatch_has_kernel_for_dispatch_key(name: str, key: KeyOrName) -> bool:
    return _parse(key) in _find(name).kernels


def _dispatch_has_kernel_for_any_dispatch_key(name: str, keys: DispatchKeySet) -> bool:
    return any(map(keys.has, _find(name).kernels))


def _dispatch_has_computed_kernel_for_dispatch_key(name: str, key: KeyOrName) -> bool:
    try:
        resolution.resolve_among(_find(name).kernels, _parse(key), name)
    except NotImplementedError:
        return False
    return True


def _dispatch_kernel_for_dispatch_key_is_fallthrough(name: str, key: KeyOrName) -> bool:
    return _find(name).kernels.get(_parse(key)) is resolution.FALLTHROUGH


def _dispatch_has_backend_fallback(key: KeyOrName) -> bool:
    return _parse(key) in resolution.fallbacks


def _dispatch_is_alias_key(key: KeyOrName) -> bool:
    return _parse(key) in keysets.ALIASES


def _dispatch_is_included_in_alias(key: KeyOrName, alias: KeyOrName) -> bool:
    return DispatchKeySet(_parse(alias)).has(_parse(key))


def _dispatch_key_name(key: KeyOrName) -> str:
    return _parse(key).name


def _dispatch_get_backend_keyset_from_autograd(key: KeyOrName) -> DispatchKeySet:
    return _set(keysets.BACKENDS_UNDER.get(_parse(key), 0))


def _dispatch_keyset_full() -> DispatchKeySet:
    return _set(RUNTIME)


def _dispatch_keyset_full_after(key: KeyOrName) -> DispatchKeySet:
    return _set(RUNTIME & ~keysets.at_or_above(_parse(key)) & ~DispatchKey.PythonDispatcher.bit)


_dispatch_autogradother_backends = _dispatch_get_backend_keyset_from_autograd("AutogradOther")
_after_autograd_keyset = _dispatch_keyset_full_after("AutogradOther")
_after_ADInplaceOrView_keyset = _dispatch_keyset_full_after("ADInplaceOrView")


def _dispatch_tls_is_dispatch_key_included(key: KeyOrName) -> bool:
    return bool(state.keys & _parse(key).bit)


def _dispatch_tls_is_dispatch_key_excluded(key: KeyOrName) -> bool:
    return is_excluded(_parse(key).bit)


def _dispatch_tls_set_dispatch_key_included(key: KeyOrName, value: bool) -> None:
    set_included(DispatchKeySet(_parse(key)).bits, value)


def _dispatch_tls_set_dispatch_key_excluded(key: KeyOrName, value: bool) -> None:
    set_included(DispatchKeySet(_parse(key)).bits << EXCLUDED_SHIFT, value)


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


def _SetExcludeDispatchKeyGuard(key: DispatchKey, excluded: bool) -> changed_keys:
    keys = DispatchKeySet(key).bits
    return changed_keys(exclude=keys) if excluded else changed_keys(admit=keys)


def _ForceDispatchKeyGuard(include: DispatchKeySet, exclude: DispatchKeySet) -> changed_keys:
    return changed_keys(
        include=include.bits & RUNTIME, exclude=exclude.bits & RUNTIME, drop=RUNTIME, admit=RUNTIME
    )


def _PreserveDispatchKeyGuard() -> changed_keys:
    return _ForceDispatchKeyGuard(
        _dispatch_tls_local_include_set(), _dispatch_tls_local_exclude_set()
    )


_AutoDispatchBelowADInplaceOrView = partial(
    changed_keys, exclude=AUTOGRAD | DispatchKey.ADInplaceOrView.bit
)
_EnablePythonDispatcher = partial(changed_keys, include=DispatchKey.PythonDispatcher.bit)
_DisablePythonDispatcher = partial(changed_keys, drop=DispatchKey.PythonDispatcher.bit)
_EnablePreDispatch = partial(changed_keys, include=DispatchKey.PreDispatch.bit)


def _get_dispatch_stack_at(index: int) -> TorchDispatchMode:
    return stack_for(DispatchKey.Python).modes[index]


def _get_dispatch_mode(mode_key: ModeKey) -> TorchDispatchMode | None:
    if mode_key is ModeKey.FAKE:
        return state.fake_modes[-1] if state.fake_modes else None
    return stack_for(DispatchKey.Python).find(mode_key)


def _len_torch_function_stack() -> int:
    return len(state.function_modes)


def _is_torch_function_enabled() -> bool:
    return not is_excluded(OVERRIDES)


def _are_functorch_transforms_active() -> bool:
    return bool(state.interpreters)
