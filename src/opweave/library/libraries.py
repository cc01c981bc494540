"""`Library`: a set of definitions and kernels that come and go together."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from opweave.core import flags
from opweave.core.dispatch import namespaces
from opweave.core.dispatch.arguments import keys_of
from opweave.core.dispatch.overload import OpOverload, forget_routes
from opweave.core.dispatch.resolution import FALLTHROUGH, Kernel, Layer, fallbacks
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import ALIASES, DispatchKey, DispatchKeySet, Key, bits
from opweave.library.results import checked
from opweave.library.stacking import Entry, is_taken
from opweave.schema import FunctionSchema

Tags = Tag | Sequence[Tag] | None
_RESERVED = ("prim", "higher_order")
_owned_namespaces = {"aten"}
# The keys that a plain call may pass through.
_PLAIN_KEYS = bits(
    Key.CPU, Key.BackendSelect, Key.ADInplaceOrView, Key.AutogradCPU, Key.AutocastCPU
)


def fallthrough_kernel() -> None:
    """Register this as a kernel to have calls skip a dispatch key."""
    raise NotImplementedError("fallthrough_kernel is for registering, not for calling")


def split_name(qualname: str) -> tuple[str, str]:
    if not isinstance(qualname, str) or qualname.count("::") != 1:
        raise ValueError(f"an operator's name has the form 'namespace::name', not {qualname!r}")
    namespace, name = qualname.split("::")
    return namespace, name


def _defined(qualname: str) -> OpOverload | None:
    namespace, rest = split_name(qualname)
    name, _, overload = rest.partition(".")
    packet = namespaces.find_packet(namespace, name)
    return None if packet is None else packet._overloads.get(overload or "default")


def find_overload(qualname: str) -> OpOverload:
    """The operator called `namespace::name` or `namespace::name.overload`."""
    if (op := _defined(qualname)) is None:
        raise RuntimeError(f"the operator {qualname} does not exist: define it first")
    return op


def listed_tags(tags: Tags) -> list[Tag]:
    listed = [tags] if isinstance(tags, Tag) else list(tags or ())
    if not all(isinstance(each, Tag) for each in listed):
        raise TypeError(f"tags must be members of Tag, not {tags!r}")
    return listed


def _undo(steps: list[Callable[[], None]]) -> None:
    while steps:
        steps.pop()()


def _count_replaced(change: int) -> None:
    flags.replaced_kernels.set(flags.replaced_kernels.get() + change)


def _with_keyset(op: OpOverload, key: DispatchKey, function: Kernel, below: int) -> Kernel:
    def kernel(*args: Any) -> Any:
        own = ALIASES[key] & keys_of(args) if key in ALIASES else key.bit
        return op.adapt(partial(function, DispatchKeySet.from_raw_repr(below | own)))(*args)

    return checked(op, kernel)


class Library:
    """Defines operators in the namespace `ns`, and registers kernels for them.

    `kind` is "DEF" for the namespace's one owner, "FRAGMENT" for any other library that defines
    operators in it, and "IMPL" for one that only adds kernels. Everything is undone when the
    library is collected, so keep a reference to it.
    """

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "FRAGMENT", "IMPL"):
            raise ValueError(f"kind is 'DEF', 'FRAGMENT' or 'IMPL', not {kind!r}")
        if not (isinstance(ns, str) and ns.isidentifier()):
            raise ValueError(f"a namespace must be an identifier, not {ns!r}")
        is_member = not isinstance(getattr(namespaces.ops, ns, None), namespaces.OpNamespace)
        if kind != "IMPL" and (ns in _RESERVED or is_member):
            raise ValueError(f"{ns} is a reserved namespace: choose another")
        if dispatch_key:
            Key.parse(dispatch_key)
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key
        self._undo_steps: list[Callable[[], None]] = []
        if kind == "DEF":
            if ns in _owned_namespaces:
                raise RuntimeError(
                    f"the namespace {ns} already has a 'DEF' library: use 'FRAGMENT'"
                )
            _owned_namespaces.add(ns)
            self._undo_steps.append(partial(_owned_namespaces.remove, ns))
        self._finalizer = weakref.finalize(self, _undo, self._undo_steps)
        self._finalizer.atexit = False

    def __repr__(self) -> str:
        return f"Library(kind={self.kind}, ns={self.ns}, dispatch_key={self.dispatch_key})"

    def define(self, schema: str, alias_analysis: str = "", *, tags: Tags = ()) -> str:
        """Define an operator with no kernels yet, and return its name without the overload."""
        if alias_analysis not in ("", "FROM_SCHEMA", "CONSERVATIVE"):
            raise RuntimeError(f"invalid alias_analysis type {alias_analysis!r}")
        parsed = FunctionSchema.parse(schema)
        self._check_may_define(str(parsed.name.name))
        return self._adopt(namespaces.define(self.ns, parsed, listed_tags(tags)))._opname

    def impl(
        self,
        op_name: str | OpOverload,
        fn: Kernel,
        dispatch_key: str | DispatchKey = "",
        *,
        with_keyset: bool = False,
        allow_override: bool = False,
    ) -> None:
        """Register `fn` for a dispatch key: by default the library's, else as a composite.

        With `with_keyset`, `fn` gets the call's remaining keys first, to `redispatch` with.
        The kernel of an operator that is not defined yet waits for the definition.
        """
        if not callable(fn):
            raise TypeError(f"a kernel must be callable, not {type(fn).__name__}")
        key = Key.parse(dispatch_key or self.dispatch_key or Key.CompositeImplicitAutograd)
        if isinstance(op_name, str):
            name = op_name if "::" in op_name else f"{self.ns}::{op_name}"
            if (op := _defined(name)) is None:
                options = {"with_keyset": with_keyset, "allow_override": allow_override}
                self._when_defined(name, fn, key, **options)
                return
        elif isinstance(op_name, OpOverload):
            op = op_name
        else:
            raise RuntimeError(f"expected an operator's name or an OpOverload, not {op_name!r}")
        kernel: Kernel | Layer
        if fn is fallthrough_kernel:
            kernel = FALLTHROUGH
        elif with_keyset:
            kernel = Layer(lambda op, below: _with_keyset(op, key, fn, below))
        else:
            kernel = checked(op, op.adapt(fn))
        self._register(op, key, kernel, allow_override=allow_override)

    def fallback(
        self, fn: Kernel, dispatch_key: str | DispatchKey = "", *, with_keyset: bool = False
    ) -> None:
        """Serve a key with `fn(op, *args)` for every operator that has no kernel for it."""
        if self.ns != "_":
            raise RuntimeError(f"a fallback needs a library of the namespace '_', not {self.ns!r}")
        key = Key.parse(dispatch_key or self.dispatch_key)

        def build(op: OpOverload, below: int) -> Kernel:
            if with_keyset:
                return _with_keyset(op, key, lambda keys, /, *a, **k: fn(keys, op, *a, **k), below)
            return checked(op, op.adapt(partial(fn, op)))

        layer = FALLTHROUGH if fn is fallthrough_kernel else Layer(build)
        for each in DispatchKeySet(key):
            self._enter(fallbacks, each, layer, forget_routes)

    def _destroy(self) -> None:
        """Remove this library's operators and kernels, uncovering those that they replaced."""
        self._finalizer()

    def _check_alive(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError(f"{self} has been destroyed")

    def _check_may_define(self, name: str) -> None:
        self._check_alive()
        if self.kind == "IMPL":
            raise RuntimeError(f"{self} can't define operators: use the kind 'DEF' or 'FRAGMENT'")
        # Built-in overloads of the name come first, so that a clash is this library's error.
        namespaces.find_packet(self.ns, name)

    def _adopt(self, op: OpOverload) -> OpOverload:
        op._defined_in_python = True
        self._undo_steps.append(partial(namespaces.undefine, op))
        return op

    def _when_defined(self, name: str, /, *args: Any, **options: Any) -> None:
        self._check_alive()
        reference = weakref.ref(self)

        def register(op: OpOverload) -> None:
            if (library := reference()) is not None and library._finalizer.alive:
                library.impl(op, *args, **options)

        namespaces.on_definition.setdefault(name.removesuffix(".default"), []).append(register)

    def _enter(
        self, table: dict[Any, Any], key: Any, value: Any, refresh: Callable[[], None]
    ) -> None:
        self._check_alive()
        self._undo_steps.append(Entry(table, key, value, refresh).withdraw)

    def _register(
        self, op: OpOverload, key: DispatchKey, kernel: Kernel | Layer, *, allow_override: bool
    ) -> None:
        if not allow_override and is_taken(op.kernels, key):
            raise RuntimeError(
                f"there is already a kernel registered from Python for {op.name()} and the "
                f"dispatch key {key.name}: pass allow_override=True to replace it"
            )
        self._enter(op.kernels, key, kernel, op.invalidate)
        is_built_in = op.namespace == "aten" and not op._defined_in_python
        if is_built_in and DispatchKeySet(key).bits & _PLAIN_KEYS:
            _count_replaced(1)  # Compiled code would not call the kernel.
            self._undo_steps.append(partial(_count_replaced, -1))


@contextmanager
def _scoped_library(ns: str, kind: str, dispatch_key: str = "") -> Iterator[Library]:
    """A library that is destroyed when the `with` block ends."""
    library = Library(ns, kind, dispatch_key)
    try:
        yield library
    finally:
        library._destroy()
