"""`OptimizedModule`: what `compile` makes of a module."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Self

from opweave.nn.modules.module import Module

_OWN = ("_orig_mod", "_compile", "forward")


def _unwrap_keys(entries: dict[str, Any], prefix: str) -> None:
    """Give their plain names to the entries that PyTorch saved from a compiled module."""
    wrapped = f"{prefix}_orig_mod."
    for key in [each for each in entries if f"{each}.".startswith(wrapped)]:
        plain = (prefix + key[len(wrapped) :]).removesuffix(".")
        if key == wrapped[:-1] or plain not in entries:  # The first is the module's own metadata.
            entries[plain] = entries.pop(key)


class OptimizedModule(Module):
    """Calls `_orig_mod` through compiled code, and is that module in every other way.

    The two share their parameters, buffers and children, so `state_dict` has the same keys.
    """

    _orig_mod: Module
    _has_shortcuts = False

    def __init__(self, module: Module, compile: Callable[[Any], Callable[..., Any]]) -> None:
        super().__init__()
        # Calls run the hooks of both modules. Everything else exists once, in the original.
        own = ("_forward_", "_backward_", "_is_full_backward_hook")
        shared = {name: vars(module)[name] for name in vars(self) if not name.startswith(own)}
        del shared["training"], vars(self)["training"]
        vars(self).update(shared, _orig_mod=module, _compile=compile, forward=compile(module))

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._orig_mod)})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._orig_mod, self._compile)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._orig_mod!r})"

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    # A module's class may override these, also where a parent calls them on its children.
    def train(self, mode: bool = True) -> Self:
        self._orig_mod.train(mode)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._orig_mod._apply(*args, **kwargs)
        return self

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        self._orig_mod.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, Mapping):
            metadata = dict(getattr(state_dict, "_metadata", None) or {})
            entries: Any = OrderedDict(state_dict)
            _unwrap_keys(entries, "")
            _unwrap_keys(metadata, "")
            state_dict, entries._metadata = entries, metadata
        return self._orig_mod.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        _unwrap_keys(state_dict, prefix)
        self._orig_mod._load_from_state_dict(state_dict, prefix, *args, **kwargs)
