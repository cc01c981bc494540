"""`state_dict` and `load_state_dict`."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opweave.autograd import no_grad
from opweave.core.handles import RemovableHandle
from opweave.core.tensor import Tensor
from opweave.nn.base.members import Hook, HookTable, Members
from opweave.nn.parameter import Parameter, UninitializedTensorMixin, is_lazy

EXTRA_STATE_KEY_SUFFIX = "_extra_state"


class _IncompatibleKeys(NamedTuple):
    """What `load_state_dict` did not find, and what it had no place for."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class _WrappedHook:
    """A hook that runs before loading, and the module, if that is its first argument."""

    def __init__(self, hook: Hook, module: "State | None" = None) -> None:
        self.__setstate__({"hook": hook, "with_module": module is not None, "module": module})

    def __getstate__(self) -> dict[str, Any]:
        state = {"hook": self.hook, "with_module": self.with_module}
        return state if self.module is None else state | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.hook, self.with_module = state["hook"], state["with_module"]
        self.module = None if state.get("module") is None else weakref.ref(state["module"])


# As the files of opweave 0.1 name them.
IncompatibleKeys, _LoadHook = _IncompatibleKeys, _WrappedHook


class State(Members):
    """Saving and restoring a module's tensors by their dotted names."""

    _version: int = 1
    _state_dict_hooks: HookTable
    _state_dict_pre_hooks: HookTable
    _load_state_dict_pre_hooks: HookTable
    _load_state_dict_post_hooks: HookTable

    def get_extra_state(self) -> Any:
        """Override this, with `set_extra_state`, to keep any object in the state dict."""
        raise RuntimeError(f"{type(self).__name__} does not define get_extra_state()")

    def set_extra_state(self, state: Any) -> None:
        """Override this to restore what `get_extra_state` returned."""
        raise RuntimeError(f"{type(self).__name__} does not define set_extra_state()")

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before saving."""
        return RemovableHandle.add(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` after saving."""
        return RemovableHandle.add(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def _register_load_state_dict_pre_hook(
        self, hook: Hook, with_module: bool = False
    ) -> RemovableHandle:
        wrapped = _WrappedHook(hook, self if with_module else None)
        return RemovableHandle.add(self._load_state_dict_pre_hooks, wrapped)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook` with the module and the arguments of `_load_from_state_dict`."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading; it may edit the two lists."""
        return RemovableHandle.add(self._load_state_dict_post_hooks, hook)

    def _persistent_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if tensor is not None and name not in self._non_persistent_buffers_set:
                yield name, tensor

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._persistent_tensors():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if type(self).get_extra_state is not State.get_extra_state:
            destination[prefix + EXTRA_STATE_KEY_SUFFIX] = self.get_extra_state()

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """The parameters and persistent buffers by name. They share the module's memory."""
        if destination is None:
            destination = OrderedDict()
            destination._metadata = OrderedDict()
        metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = metadata
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                path = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=path, keep_vars=keep_vars)
        for hook in self._state_dict_hooks.values():
            if (replacement := hook(self, destination, prefix, metadata)) is not None:
                destination = replacement
        return destination

    def _materialize_like(self, state_dict: dict[str, Any], prefix: str) -> None:
        for name, own in self._persistent_tensors():
            saved = state_dict.get(prefix + name, own)
            if isinstance(own, UninitializedTensorMixin) and not is_lazy(saved):
                own.materialize(saved.shape)

    def _load_tensor(self, name: str, own: Tensor, saved: Any, assign: bool) -> None:
        if not isinstance(saved, Tensor):
            raise TypeError(f"expected a Tensor, but the checkpoint has {type(saved).__name__}")
        if own.ndim == 0 and saved.shape == (1,):
            saved = saved[0]
        if not assign:
            own.copy_(saved)
        elif not isinstance(own, Parameter):
            setattr(self, name, saved)
        elif isinstance(saved, Parameter):
            setattr(self, name, saved.requires_grad_(own.requires_grad))
        else:
            setattr(self, name, Parameter(saved, own.requires_grad))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own tensors, and note in the three lists what goes wrong."""
        for entry in self._load_state_dict_pre_hooks.values():
            # Older pickles hold the hook itself.
            module = (self,) if getattr(entry, "with_module", False) else ()
            hook = entry.hook if isinstance(entry, _WrappedHook) else entry
            reports = (missing_keys, unexpected_keys, error_msgs)
            hook(*module, state_dict, prefix, local_metadata, strict, *reports)
        self._materialize_like(state_dict, prefix)
        assign = local_metadata.get("assign_to_params_buffers", False)
        tensors = dict(self._persistent_tensors())
        for name, own in tensors.items():
            if (key := prefix + name) not in state_dict:
                continue
            if is_lazy(own):
                continue
            shape = getattr(state_dict[key], "shape", own.shape)
            if shape != own.shape and (own.shape, shape) != ((), (1,)):
                error_msgs.append(
                    f"size mismatch for {key}: copying a param with shape {shape} from "
                    f"checkpoint, the shape in current model is {own.shape}."
                )
                continue
            try:
                with no_grad():
                    self._load_tensor(name, own, state_dict[key], assign)
            except (RuntimeError, TypeError) as error:
                error_msgs.append(f'While copying the parameter named "{key}": {error}')
        expected = [prefix + name for name in tensors]
        if type(self).set_extra_state is not State.set_extra_state:
            expected.append(prefix + EXTRA_STATE_KEY_SUFFIX)
            if expected[-1] in state_dict:
                self.set_extra_state(state_dict[expected[-1]])
        if strict:
            missing_keys.extend(key for key in expected if key not in state_dict)
            for key in state_dict:
                if key.startswith(prefix) and key not in expected:
                    child, dot, _ = key[len(prefix) :].partition(".")
                    if not dot or self._modules.get(child) is None:
                        unexpected_keys.append(key)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copy saved tensors into the module's own or, with `assign`, put them in their place."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"Expected state_dict to be dict-like, got {type(state_dict)}.")
        metadata = getattr(state_dict, "_metadata", None) or {}
        keys = _IncompatibleKeys([], [])
        errors: list[str] = []

        def load(module: State, entries: dict[str, Any], prefix: str) -> None:
            local = dict(metadata.get(prefix[:-1], {}))
            if assign:
                local["assign_to_params_buffers"] = True
            module._load_from_state_dict(entries, prefix, local, True, *keys, errors)
            by_child: dict[str, list[str]] = {}
            for key in entries if module._modules else ():
                by_child.setdefault(key[len(prefix) :].partition(".")[0], []).append(key)
            for name, child in module._modules.items():
                if child is not None:
                    path, near = f"{prefix}{name}.", by_child.get(name.partition(".")[0], ())
                    load(child, {k: entries[k] for k in near if k.startswith(path)}, path)
            for hook in module._load_state_dict_post_hooks.values():
                hook(module, keys)

        load(self, OrderedDict(state_dict), "")
        for kind, names in (("Unexpected", keys.unexpected_keys), ("Missing", keys.missing_keys)):
            if strict and names:
                listed = ", ".join(f'"{name}"' for name in names)
                errors.insert(0, f"{kind} key(s) in state_dict: {listed}. ")
        if errors:
            heading = f"Error(s) in loading state_dict for {type(self).__name__}:"
            raise RuntimeError("\n\t".join([heading, *errors]))
        return keys
