"""`Module`, and the hooks that apply to every module."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from opweave.core.handles import RemovableHandle
from opweave.nn.base import calling, state
from opweave.nn.base.conversion import Conversion
from opweave.nn.base.members import Hook, registration_hooks

# PyTorch's private names, which libraries read.
_EXTRA_STATE_KEY_SUFFIX = state.EXTRA_STATE_KEY_SUFFIX
_IncompatibleKeys = state._IncompatibleKeys
_WrappedHook = state._WrappedHook
_global_forward_pre_hooks = calling.global_forward_pre_hooks
_global_forward_hooks = calling.global_forward_hooks
_global_backward_pre_hooks = calling.global_backward_pre_hooks
_global_backward_hooks = calling.global_backward_hooks

_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_backward_pre_hooks", "_backward_hooks", "_state_dict_pre_hooks", "_state_dict_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def _fresh_fields() -> dict[str, Any]:
    return {
        "training": True,
        "_parameters": {},
        "_buffers": {},
        "_modules": {},
        "_non_persistent_buffers_set": set(),
        "_is_full_backward_hook": None,
        **{name: OrderedDict() for name in _HOOK_TABLES},
    }


def _addindent(text: str, spaces: int) -> str:
    """Indent every line but the first."""
    return text.replace("\n", "\n" + " " * spaces)


class Module(calling.Calling, state.State, Conversion):
    """The base of layers and models.

    Parameters, buffers and modules that are assigned as attributes become its members, and
    calling it runs `forward`.
    """

    call_super_init: bool = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__dict__.update(_fresh_fields())
        if self.call_super_init:
            super().__init__(*args, **kwargs)
        elif args or kwargs:
            raise TypeError(
                f"{type(self).__name__}.__init__() takes no arguments, but got "
                f"{len(args)} positional and the keywords {list(kwargs)}"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_fresh_fields() | self.__dict__ | state)

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the parentheses."""
        return ""

    def _listed_children(self, texts: dict[str, str]) -> Iterable[tuple[str, str]]:
        return texts.items()

    def __repr__(self) -> str:
        settings = self.extra_repr().splitlines()
        # One frame for each level, so that a model prints as deeply as it can be called.
        texts = {}
        for name, child in self._modules.items():
            texts[name] = child.__repr__()
        children = [f"({name}): {text}" for name, text in self._listed_children(texts)]
        if not children and len(settings) <= 1:
            return f"{self._get_name()}({''.join(settings)})"
        return _addindent("\n".join([f"{self._get_name()}(", *settings, *children]), 2) + "\n)"


def register_module_forward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_forward_pre_hook`, for every module."""
    return RemovableHandle.add(calling.global_forward_pre_hooks, hook)


def register_module_forward_hook(
    hook: Hook, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    """`Module.register_forward_hook`, for every module."""
    return calling.add_hook(
        calling.global_forward_hooks,
        hook,
        False,
        (calling.global_forward_hooks_with_kwargs, with_kwargs),
        (calling.global_forward_hooks_always_called, always_call),
    )


def register_module_full_backward_pre_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_pre_hook`, for every module."""
    return RemovableHandle.add(calling.global_backward_pre_hooks, hook)


def register_module_full_backward_hook(hook: Hook) -> RemovableHandle:
    """`Module.register_full_backward_hook`, for every module."""
    return RemovableHandle.add(calling.global_backward_hooks, hook)


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, parameter)` on each registration; it may return another."""
    return RemovableHandle.add(registration_hooks["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, buffer)` on each registration; it may return another."""
    return RemovableHandle.add(registration_hooks["_buffers"], hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    """Call `hook(module, name, child)` on each registration; it may return another."""
    return RemovableHandle.add(registration_hooks["_modules"], hook)
