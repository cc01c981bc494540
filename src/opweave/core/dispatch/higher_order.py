"""`HigherOrderOperator`: an operator without a schema, whose arguments may be functions."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from opweave.core import keys as keysets
from opweave.core import pytree
from opweave.core.dispatch import modes, overrides
from opweave.core.dispatch.arguments import tensors_in_tree
from opweave.core.dispatch.base import OperatorBase, Rule
from opweave.core.dispatch.interpreters import surviving
from opweave.core.dispatch.namespaces import ops
from opweave.core.dispatch.resolution import resolve_key
from opweave.core.keys import DispatchKey, DispatchKeySet, Key
from opweave.core.state import changed_keys, is_grad_enabled, state
from opweave.core.tensor import Tensor

_SKIPPED = keysets.AUTOCAST | keysets.bits(
    Key.PythonDispatcher, Key.PythonTLSSnapshot, Key.ADInplaceOrView, Key.BackendSelect
)


class _Namespace(types.ModuleType):
    def __iter__(self) -> Iterator[str]:
        return (name for name, value in vars(self).items() if isinstance(value, OperatorBase))


_published = ops.higher_order = _Namespace("torch.ops.higher_order")  # type: ignore[attr-defined]

registered: dict[str, HigherOrderOperator] = {}


class HigherOrderOperator(OperatorBase):
    """An operator such as `cond`. All its kernels are rules registered with `py_impl`."""

    namespace = _ns = "higher_order"

    def __init__(
        self, name: str, *, cacheable: bool = False, supports_training_input_mutation: bool = False
    ) -> None:
        super().__init__()
        self._name = self.__name__ = name
        self.__module__ = "torch.ops.higher_order"
        self._cacheable = cacheable
        # For backends to read. Tracers here follow an operator's own rules, whatever it writes.
        self._supports_training_input_mutation = supports_training_input_mutation
        self._skipped = _SKIPPED
        registered[name] = self
        setattr(_published, name, self)

    def name(self) -> str:
        return self._name

    __str__ = name

    def __deepcopy__(self, memo: object = None) -> HigherOrderOperator:
        return self

    def cacheable(self) -> bool:
        return self._cacheable

    @property
    def non_fallthrough_keys(self) -> DispatchKeySet:
        return DispatchKeySet.from_raw_repr(keysets.RUNTIME & ~self._skipped)

    def fallthrough(self, dispatch_key: DispatchKey) -> None:
        """Skip a key, until a rule is registered for it."""
        self._skipped |= DispatchKeySet(dispatch_key).bits

    def py_impl(self, k: Any) -> Any:
        if isinstance(k, DispatchKey) and k not in keysets.ALIASES:
            self._skipped &= ~k.bit
        return super().py_impl(k)

    def py_autograd_impl(self, rule: Rule) -> Rule:
        """Register a rule for the calls that need gradients. The others go on below autograd."""

        def where_needed(*args: Any, **kwargs: Any) -> Any:
            if is_grad_enabled() and any(x.requires_grad for x in tensors_in_tree((args, kwargs))):
                return rule(*args, **kwargs)
            with changed_keys(exclude=keysets.ALIASES[Key.Autograd]):
                return self(*args, **kwargs)

        self.py_impl(Key.Autograd)(where_needed)
        return rule

    def gen_schema(self, /, *args: Any, **kwargs: Any) -> Any:
        """The schema of one call. A subclass that writes to its arguments may define this."""
        raise NotImplementedError(f"{self} does not implement gen_schema")

    def python_rule(self, kind: type) -> Any:
        return self.python_key_table.get(kind)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        if overrides.has_torch_function(leaves):
            return overrides.handle_torch_function(self, leaves, *args, **kwargs)
        if any(isinstance(each, Tensor) and surviving(each) is not each for each in leaves):
            args, kwargs = pytree.tree_map_only(Tensor, surviving, (args, kwargs))
        return self.dispatch(self._highest(args, kwargs), *args, **kwargs)

    def _highest(self, args: Any, kwargs: Any, spent: int = 0) -> DispatchKey:
        keys = state.keys
        for tensor in tensors_in_tree((args, kwargs)):
            keys |= tensor._keys
        return keysets.highest(keysets.effective(keys) & ~self._skipped & ~spent)

    def dispatch(self, /, dispatch_key: DispatchKey, *args: Any, **kwargs: Any) -> Any:
        """Run the rule that serves `dispatch_key`."""
        if callable(cached := self._dispatch_cache.get(dispatch_key)):
            return cached(*args, **kwargs)
        if dispatch_key is Key.FuncTorchDynamicLayerFrontMode:
            return self._transform(args, kwargs)
        if dispatch_key is Key.Python:
            with modes.below_python():
                return self._intercept(dispatch_key, args, kwargs)
        if dispatch_key is Key.PreDispatch:
            if modes.modes_are_on(dispatch_key):
                return self._intercept(dispatch_key, args, kwargs)
            if dispatch_key not in self.py_kernels:
                return self.dispatch(self._highest(args, kwargs, dispatch_key.bit), *args, **kwargs)
        if dispatch_key is Key.Fake and dispatch_key not in self.py_kernels:
            return self._fake(args, kwargs)
        if (rule := self.py_kernels.get(resolve_key(self, dispatch_key))) is None:
            raise NotImplementedError(f"{self} has no rule for {dispatch_key.name}")
        if dispatch_key is not Key.PreDispatch:
            self._dispatch_cache[dispatch_key] = rule
        return rule(*args, **kwargs)

    def _transform(self, args: Any, kwargs: Any) -> Any:
        if not state.interpreters:
            raise RuntimeError(f"{self} got a tensor from a transform that is not running here")
        interpreter = state.interpreters[-1]
        if (rule := self.functorch_table.get(interpreter.key())) is None:
            return interpreter.process_higher_order(self, args, kwargs)
        return rule(interpreter, *args, **kwargs)

    def _fake(self, args: Any, kwargs: Any) -> Any:
        """The rule for the fake mode's class, or else the backend's rule, run on the fakes."""
        owners = [getattr(each, "fake_mode", None) for each in tensors_in_tree((args, kwargs))]
        mode: Any = next(filter(None, (*owners, *reversed(state.fake_modes))))
        with mode:
            if rule := self.python_rule(type(mode)):
                return rule(mode, *args, **kwargs)
            below = self._highest(args, kwargs, keysets.at_or_above(Key.Fake))
            return self.dispatch(below, *args, **kwargs)

    def _intercept(self, key: DispatchKey, args: Any, kwargs: Any) -> Any:
        def default(handler: Any, types: tuple[type, ...]) -> Any:
            if not getattr(handler, "supports_higher_order_operators", False):
                raise NotImplementedError(f"{self} has no rule for {type(handler).__name__}")
            return handler.__torch_dispatch__(self, types, args, kwargs)

        return modes.intercept(self, key, tensors_in_tree((args, kwargs)), args, kwargs, default)
