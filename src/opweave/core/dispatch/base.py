"""What overloads and higher-order operators share: rules registered from Python."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from opweave.core.dispatch.functional_mode import FunctionalTensorMode, NothingWrapped
from opweave.core.dispatch.resolution import Kernel
from opweave.core.keys import ALIASES, DispatchKey, DispatchKeySet, Key
from opweave.core.tensor import Tensor

Rule = TypeVar("Rule", bound=Kernel)


class TransformType(enum.Enum):
    Torch = enum.auto()
    Grad = enum.auto()
    Jvp = enum.auto()
    Functionalize = enum.auto()
    Vmap = enum.auto()


class OperatorBase:
    """An operator with tables of Python rules: by key, by mode or tensor class, by transform."""

    def __init__(self) -> None:
        self.py_kernels: dict[DispatchKey, Kernel] = {}
        self.python_key_table: dict[type, Kernel] = {}
        self.functorch_table: dict[Any, Kernel] = {}
        self._dispatch_cache: dict[DispatchKey, Kernel | DispatchKey] = {}

    def name(self) -> str:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def has_kernel_for_dispatch_key(self, k: DispatchKey) -> bool:
        return k in self.py_kernels

    def has_kernel_for_any_dispatch_key(self, ks: DispatchKeySet) -> bool:
        return any(key not in ALIASES and self.has_kernel_for_dispatch_key(key) for key in ks)

    def py_impl(self, k: Any) -> Callable[[Rule], Rule]:
        """Register a rule for a dispatch key, a mode class, a tensor subclass or a transform."""

        def register(rule: Rule) -> Rule:
            if k is Key.Python:
                raise AssertionError("register a rule for a mode class, not for DispatchKey.Python")
            table: dict[Any, Kernel]
            if isinstance(k, DispatchKey):
                table = self.py_kernels
            elif isinstance(k, TransformType):
                table = self.functorch_table
            elif isinstance(k, type) and (issubclass(k, Tensor) or hasattr(k, "_mode_key")):
                table = self.python_key_table
            else:
                raise AssertionError(
                    f"a rule is for a DispatchKey, a TransformType, or a class of modes or "
                    f"tensors, not for {k!r}"
                )
            if k in table:
                error = RuntimeError if table is self.py_kernels else AssertionError
                raise error(f"{self.name()} already has a rule for {k}")
            table[k] = rule
            self.invalidate()
            return rule

        return register

    def py_functionalize_impl(self, rule: Rule) -> Rule:
        """Register `rule(ctx, *args)` for functionalization, however it was asked for.

        `ctx` has `unwrap_tensors`, `wrap_tensors`, `functionalize` and `redispatch_to_next`. To
        write to an argument, call its `replace`, `commit_update` and `sync` in turn.
        """

        def for_mode(mode: FunctionalTensorMode, /, *args: Any, **kwargs: Any) -> Any:
            # Inside `with`, the mode's transform has had the call first, and has run the rule.
            return (
                self(*args, **kwargs) if mode._levels else rule(NothingWrapped(), *args, **kwargs)
            )

        self.py_impl(Key.Functionalize)(partial(rule, NothingWrapped()))
        self.py_impl(FunctionalTensorMode)(for_mode)
        self.py_impl(TransformType.Functionalize)(rule)
        return rule

    def invalidate(self) -> None:
        """Forget what was resolved from the kernels that are registered."""
        self._dispatch_cache.clear()
