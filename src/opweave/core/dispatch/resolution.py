"""Which of an operator's kernels serves a dispatch key."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Protocol

from opweave.core.keys import ALIASES, BACKENDS, BACKENDS_UNDER, DispatchKey, Key

Kernel = Callable[..., Any]


class Layer:
    """A kernel that is built for each operator and key set, when their route is first needed.

    `build(op, keys)` gets the keys that remain below the layer's own. It returns the kernel, which
    can hold on to `op.routes[keys]` as its next step, or `None` to stay out of the route.
    """

    def __init__(self, build: Callable[[Any, int], Kernel | None]) -> None:
        self.build = build


FALLTHROUGH = Layer(lambda op, keys: None)

# What serves a key for the operators that have no kernel of their own. Backends have nothing.
fallbacks: dict[DispatchKey, Kernel | Layer] = {
    key: FALLTHROUGH for key in Key if key not in ALIASES and key.bit > BACKENDS
}


class HasKernels(Protocol):
    def name(self) -> str: ...
    def has_kernel_for_dispatch_key(self, k: DispatchKey) -> bool: ...


def resolve_key(op: HasKernels, k: DispatchKey) -> DispatchKey:
    """The key whose kernel `op` runs for `k`: `k` itself, or an alias that covers it."""
    return resolve_among([key for key in Key if op.has_kernel_for_dispatch_key(key)], k, op.name())


def resolve_among(registered: Collection[DispatchKey], key: DispatchKey, name: str) -> DispatchKey:
    def serves(alias: DispatchKey, undefined_too: bool = False) -> bool:
        covered = ALIASES[alias] & key.bit or (undefined_too and key is Key.Undefined)
        return bool(covered) and alias in registered

    if key in registered:
        return key
    for explicit in (Key.CompositeExplicitAutogradNonFunctional, Key.CompositeExplicitAutograd):
        if serves(explicit, undefined_too=True):
            return explicit
    # An implicit composite would bypass a backend's own kernel, so it yields to one.
    has_backend = any(each.bit & BACKENDS_UNDER.get(key, 0) for each in registered)
    hidden = has_backend or Key.CompositeExplicitAutograd in registered
    if serves(Key.CompositeImplicitAutogradNestedTensor) and not hidden:
        return Key.CompositeImplicitAutogradNestedTensor
    if serves(Key.CompositeImplicitAutograd, undefined_too=True):
        if key is Key.AutogradOther and has_backend:
            raise RuntimeError(
                f"{name} has both a CompositeImplicitAutograd kernel and one for a backend under "
                "AutogradOther, which is ambiguous: register an AutogradOther kernel"
            )
        if not hidden:
            return Key.CompositeImplicitAutograd
    for alias in (Key.Autograd, Key.FuncTorchBatchedDecomposition):
        if serves(alias):
            return alias
    if key in fallbacks:
        return key
    available = ", ".join(each.name for each in registered) or "no key"
    raise NotImplementedError(
        f"{name} has no kernel for {key.name}; it has kernels for {available}"
    )
