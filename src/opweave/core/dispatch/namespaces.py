"""`ops.<namespace>.<name>`: where operators are defined and found."""

from __future__ import annotations

import importlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opweave._interrupts import uninterrupted
from opweave.core.dispatch.binding import Forms, Style
from opweave.core.dispatch.overload import OpOverload, TorchBindOpOverload
from opweave.core.dispatch.tags import Tag
from opweave.native.locks import awaited_lock
from opweave.schema import ClassType, FunctionSchema, Signature

_packets: dict[tuple[str, str], OpOverloadPacket] = {}
_pending: dict[tuple[str, str], Callable[[], None]] = {}
# Called with a namespace and a name before each search, to import what declares that operator.
loaders: list[Callable[[str, str], None]] = []
# What waits for an overload that is not defined yet, by its full name.
on_definition: dict[str, list[Callable[[OpOverload], None]]] = {}
# A child must not start with a family of operators half defined.
_lock = awaited_lock()


class OpOverloadPacket:
    """All the overloads of a name, such as `ops.aten.add`. A call picks the one that fits."""

    __file__ = "torch.ops"

    def __init__(self, namespace: str, name: str) -> None:
        self.__name__ = name
        self.__module__ = f"torch._ops.{namespace}"
        self._qualified_op_name = self.__qualname__ = f"{namespace}::{name}"
        self._overloads: dict[str, OpOverload] = {}
        self._dir: list[str] = []
        self._forms = Forms(self, str(self), self._overloads.values, Style.OPERATOR)

    @property
    def op(self) -> OpOverloadPacket:
        return self

    _op = op

    @property
    def _schemas(self) -> dict[str, Signature]:
        return {op._schema.overload_name: op._schema for op in self._overloads.values()}

    def overloads(self) -> list[str]:
        return list(self._overloads)

    def op_overloads(self) -> list[OpOverload]:
        return list(self._overloads.values())

    @property
    def _overload_names(self) -> list[str]:
        return list(self._schemas)

    @property
    def _has_torchbind_op_overload(self) -> bool:
        return any(isinstance(op, TorchBindOpOverload) for op in self._overloads.values())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return self._forms[len(args), *kwargs](*args, *kwargs.values())
        return self._forms[len(args)](*args)

    def __getattr__(self, name: str) -> OpOverload:
        if name.startswith("__") or name not in self._overloads:
            raise AttributeError(f"the operator '{self}' has no overload named {name!r}")
        return _bind(self, name, self._overloads[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._dir)

    def __str__(self) -> str:
        return self._qualified_op_name.replace("::", ".")

    def __repr__(self) -> str:
        return f"<OpOverloadPacket(op='{self}')>"

    def __deepcopy__(self, memo: object = None) -> OpOverloadPacket:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return find_packet, tuple(self._qualified_op_name.split("::"))


def define_later(namespace: str, name: str, define_all: Callable[[], None]) -> None:
    """Have `define_all` run when the name is first looked up, so importing parses nothing."""
    _pending[namespace, name] = define_all


def cancel_pending(namespace: str, name: str) -> None:
    _pending.pop((namespace, name), None)


def find_packet(namespace: str, name: str) -> OpOverloadPacket | None:
    for load in loaders:
        load(namespace, name)
    with _lock:
        if (namespace, name) in _pending:
            with uninterrupted():
                _pending.pop((namespace, name))()
        return _packets.get((namespace, name))


def define(namespace: str, schema: FunctionSchema, tags: Iterable[Tag] = ()) -> OpOverload:
    """Add an overload, with no kernels yet."""
    name, overload = str(schema.name.name), schema.name.overload_name or "default"
    with _lock:
        packet = _packets.setdefault((namespace, name), OpOverloadPacket(namespace, name))
        if overload in packet._overloads:
            raise RuntimeError(f"{packet._overloads[overload]._schema} is already defined")
        signature = Signature(namespace, schema)
        takes_object = any(
            isinstance(each.type.innermost(), ClassType) for each in signature.arguments
        )
        op = (TorchBindOpOverload if takes_object else OpOverload)(packet, signature, tags)
        packet._overloads[overload] = op
        packet._forms.clear()
        for hook in on_definition.pop(op.name(), ()):
            hook(op)
    return op


def undefine(op: OpOverload) -> None:
    """Remove an overload, and its name if no other overload has it."""
    packet = op.overloadpacket
    with _lock:
        del packet._overloads[op._overloadname]
        packet._forms.clear()
        _unbind(packet, op._overloadname)
        if not packet._overloads:
            del _packets[op.namespace, op._opname]
            _unbind(getattr(ops, op.namespace), op._opname)


def _bind(owner: OpOverloadPacket | OpNamespace | Namespaces, name: str, value: Any) -> Any:
    """Make `value` an attribute, unless another thread has just bound the name."""
    with _lock:
        if name not in vars(owner):
            owner._dir.append(name)
        return vars(owner).setdefault(name, value)


def _unbind(owner: OpOverloadPacket | OpNamespace, name: str) -> None:
    if name in owner._dir:
        owner._dir.remove(name)
        delattr(owner, name)


class OpNamespace(types.ModuleType):
    """The operators of one library, such as `ops.aten`."""

    __file__ = "torch.ops"

    def __init__(self, name: str) -> None:
        super().__init__(f"torch.ops.{name}")
        self.name = name
        self._dir: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if (packet := find_packet(self.name, name)) is None:
            raise AttributeError(f"the namespace {self.name!r} has no operator {name!r}")
        return _bind(self, name, packet)

    def __iter__(self) -> Iterator[str]:
        return iter(self._dir)


class Namespaces(types.ModuleType):
    """`ops`. Any attribute is a namespace, since a library may define its operators later."""

    __file__ = "_ops.py"
    # It is `library.load_library`, which lies above this package: `opweave` puts it here.
    load_library: Callable[[str | os.PathLike[str]], None]

    def __init__(self) -> None:
        super().__init__("torch.ops")
        self.loaded_libraries: set[str] = set()
        self._dir: list[str] = []

    def __getattr__(self, name: str) -> OpNamespace:
        if name.startswith("__"):
            raise AttributeError(f"{name!r} can't name a namespace of operators")
        return _bind(self, name, OpNamespace(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._dir)

    def import_module(self, module: str) -> None:
        """Import a module for the operators that it registers."""
        importlib.import_module(module)


@contextmanager
def dl_open_guard() -> Iterator[None]:
    """Inside, the extension modules that Python imports share their symbols with later ones."""
    before = sys.getdlopenflags()
    sys.setdlopenflags(before | os.RTLD_GLOBAL)
    try:
        yield
    finally:
        sys.setdlopenflags(before)


ops = Namespaces()
aten = ops.aten
