"""`OpOverload`: one schema, its kernels, and the route that each key set takes through them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from opweave.core import keys as keysets
from opweave.core.dispatch.arguments import keys_of, object_keys, split_arguments
from opweave.core.dispatch.base import OperatorBase
from opweave.core.dispatch.binding import Forms, Style
from opweave.core.dispatch.resolution import (
    FALLTHROUGH,
    Kernel,
    Layer,
    fallbacks,
    resolve_among,
    resolve_key,
)
from opweave.core.dispatch.script_objects import EffectType
from opweave.core.dispatch.tags import Tag, conventional_tags
from opweave.core.dispatch.timing import timed
from opweave.core.keys import DispatchKey, DispatchKeySet, Key
from opweave.core.state import state
from opweave.native import timeline
from opweave.schema import Signature

_cached_ops: set[OpOverload] = set()
routed_ops: set[OpOverload] = set()


def add_cached_op(op: OpOverload) -> None:
    _cached_ops.add(op)


def get_cached_ops() -> set[OpOverload]:
    """The operators that have entered a key in their `_dispatch_cache` since the last reset."""
    return _cached_ops


def reset_cached_ops() -> None:
    _cached_ops.clear()


def forget_routes() -> None:
    """Have every operator resolve its kernels again."""
    while routed_ops:
        routed_ops.pop().invalidate()


def register_fallback(keys: int, kernel: Layer) -> None:
    """Serve each of `keys` with `kernel`, for the operators that have none of their own."""
    fallbacks.update(dict.fromkeys(DispatchKeySet.from_raw_repr(keys), kernel))
    forget_routes()


class Routes(dict[int, Kernel]):
    """An operator's kernel for each key set, with the keys that have nothing to do skipped."""

    __slots__ = ("op",)

    def __init__(self, op: OpOverload) -> None:
        self.op = op

    def __missing__(self, keys: int) -> Kernel:
        remaining, kernel = keysets.effective(keys), None
        while kernel is None:
            key = keysets.highest(remaining & ~Key.PythonDispatcher.bit)
            if key is not Key.Undefined:
                remaining &= ~keysets.at_or_above(key)
            kernel = self.op._kernel_at(key, remaining)
            if kernel is None and key is Key.Undefined:
                raise NotImplementedError(f"every key of this call to {self.op} falls through")
        # The profiler's own operators mark a range, and are no part of it.
        if timeline.current is not None and self.op.namespace != "profiler":
            kernel = timed(self.op, keysets.effective(keys), kernel)
        self[keys] = kernel
        routed_ops.add(self.op)
        return kernel


class OpOverload(OperatorBase):
    """One schema of an operator, such as `ops.aten.add.Tensor`.

    Kernels get every argument by position, in the schema's order, with defaults filled in.
    """

    def __init__(self, packet: Any, schema: Signature, tags: Iterable[Tag] = ()) -> None:
        super().__init__()
        self.overloadpacket = self._overloadpacket = packet
        self._schema = schema
        self.namespace, _, self._opname = schema.name.partition("::")
        self._namespace = self.namespace
        self._overloadname = schema.overload_name or "default"
        self.__name__ = f"{self._opname}.{self._overloadname}"
        self.__qualname__ = self._name = self.name()
        self.tags = list(tags)
        if self.namespace == "aten":
            self.tags += conventional_tags(self._name.removeprefix("aten::"))
        self.__module__ = packet.__module__
        self._defined_in_python = False
        aliased = [each for each in schema.arguments if each.alias_info is not None]
        self.is_view = bool(aliased) and not schema.is_mutable
        self.written = tuple(i for i, each in enumerate(schema.arguments) if each.is_write)
        self.kernels: dict[DispatchKey, Kernel | Layer] = {}
        self.routes = Routes(self)
        # A built-in operator's rules, which the layers above read.
        self.declaration: Any = None
        # The sibling that writes nothing, for an operator that writes to its arguments.
        self.functional: OpOverload | None = None
        # The tensor arguments that may also be given as Python numbers.
        self.number_arguments: frozenset[str] = frozenset()
        self.effect: EffectType | None = None
        # Rules for modes and tensor classes from `library`. Unlike `py_impl`'s, they always act.
        self.library_rules: dict[type, Kernel] = {}
        self._forms = Forms(self, str(self), lambda: [self], Style.OPERATOR)

    @property
    def op(self) -> OpOverload:
        return self

    _op = op

    @property
    def _tags(self) -> list[Tag]:
        return self.tags

    @property
    def _nondeterministic_seeded(self) -> bool:
        return Tag.nondeterministic_seeded in self.tags

    def name(self) -> str:
        overload = self._schema.overload_name
        return f"{self._schema.name}.{overload}" if overload else self._schema.name

    def __str__(self) -> str:
        return f"{self.namespace}.{self.__name__}"

    def __repr__(self) -> str:
        return f"<OpOverload(op='{self.overloadpacket}', overload='{self._overloadname}')>"

    def __deepcopy__(self, memo: object = None) -> OpOverload:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.overloadpacket, self._overloadname)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return self._forms[len(args), *kwargs](*args, *kwargs.values())
        return self._forms[len(args)](*args)

    def call(self, args: Sequence[Any]) -> Any:
        """Dispatch arguments that are already as kernels get them."""
        return self.routes[keys_of(args) | state.keys](*args)

    def redispatch(self, /, keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        """Call with the given keys in place of those of the arguments and the thread."""
        bound = self._forms.bind(args, kwargs)
        return self.routes[self.with_facts(keyset, bound)](*bound)

    def with_facts(self, keyset: DispatchKeySet, args: Sequence[Any]) -> int:
        """The given keys, and what else routes need to know of the arguments and the thread."""
        return keyset.bits | keysets.effective(keys_of(args) | state.keys) & ~keysets.RUNTIME

    def decompose(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the implicit composite kernel, or return `NotImplemented` if there is none."""
        if rule := self.py_kernels.get(Key.CompositeImplicitAutograd):
            return rule(*args, **kwargs)
        kernel = self.kernels.get(Key.CompositeImplicitAutograd)
        return kernel(*self._forms.bind(args, kwargs)) if callable(kernel) else NotImplemented

    def _can_decompose(self) -> bool:
        return self.has_kernel_for_dispatch_key(Key.CompositeImplicitAutograd)

    def has_kernel_for_dispatch_key(self, k: DispatchKey) -> bool:
        return k in self.kernels or k in self.py_kernels

    def python_rule(self, kind: type) -> Kernel | None:
        """The rule that takes the place of the `__torch_dispatch__` of a mode or tensor class."""
        if state.keys & Key.PythonDispatcher.bit and kind in self.python_key_table:
            return self.python_key_table[kind]
        return self.library_rules.get(kind)

    def register(self, key: DispatchKey, kernel: Kernel | Layer) -> None:
        self.kernels[key] = kernel
        self.invalidate()

    def adapt(self, function: Kernel) -> Kernel:
        """A kernel that calls a function which is written as users call the operator."""
        if not any(
            each.kwarg_only or each.has_default_value() or each.type.is_list_like()
            for each in self._schema.arguments
        ):
            return function

        def kernel(*args: Any) -> Any:
            positional, keywords = split_arguments(self._schema, args)
            return function(*positional, **keywords)

        return kernel

    def invalidate(self) -> None:
        super().invalidate()
        self.routes.clear()

    def _uncache_dispatch(self, key: DispatchKey) -> None:
        self._dispatch_cache.pop(key, None)
        self.routes.clear()

    def _get_dispatch(self, key: DispatchKey) -> Kernel | DispatchKey:
        """The Python rule that serves `key`, or else the key of the registered kernel."""
        if (found := self._dispatch_cache.get(key)) is None:
            resolved = resolve_key(self, key)
            found = self.py_kernels.get(resolved, resolved)
            if key is not Key.PreDispatch:
                self._dispatch_cache[key] = found
                add_cached_op(self)
        return found

    def _kernel_at(self, key: DispatchKey, below: int) -> Kernel | None:
        if below & Key.PythonDispatcher.bit:
            found = self._get_dispatch(key)
            if not isinstance(found, DispatchKey):
                return self.adapt(found)
        else:
            found = resolve_among(self.kernels, key, self.name())
        kernel = self.kernels.get(found) or fallbacks[found]
        return kernel.build(self, below) if isinstance(kernel, Layer) else kernel


class TorchBindOpOverload(OpOverload):
    """An overload that takes a script object. The object has state, so calls keep their order."""

    def __init__(self, packet: Any, schema: Signature, tags: Iterable[Tag] = ()) -> None:
        super().__init__(packet, schema, tags)
        self.effect = EffectType.ORDERED

    def call(self, args: Sequence[Any]) -> Any:
        return self.routes[keys_of(args) | object_keys(args) | state.keys](*args)

    def _kernel_at(self, key: DispatchKey, below: int) -> Kernel | None:
        if below & keysets.FAKE_OBJECT:
            found = self._get_dispatch(key)
            if (
                isinstance(found, DispatchKey)
                and self.kernels.get(found, FALLTHROUGH) is not FALLTHROUGH
            ):
                raise RuntimeError(
                    f"{self} got a fake script object, which its {found.name} kernel can't take: "
                    "register a rule with py_impl"
                )
        return super()._kernel_at(key, below)
