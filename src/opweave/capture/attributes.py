"""Python's rules for finding, setting and deleting attributes."""

from __future__ import annotations

import keyword
import threading
from collections import namedtuple
from operator import attrgetter
from types import (
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

from opweave.capture import modes, values
from opweave.capture.bytecode.frames import NULL
from opweave.capture.errors import Break, is_interrupt
from opweave.capture.guards import Source
from opweave.capture.outside import Handle, Outside
from opweave.capture.values import ATOMS, NATIVE_FIELDS, NATIVE_METHODS, SYMBOLIC, is_a
from opweave.core.dispatch.namespaces import OpOverloadPacket
from opweave.core.state import state
from opweave.core.tensor import Tensor
from opweave.core.tensor_methods import TensorMethods
from opweave.fake import FakeTensor
from opweave.nn.base.members import Shortcut

_TUPLE_FIELD = type(vars(namedtuple("Pair", "first"))["first"])
_CLASS_FIELD = vars(object)["__class__"]
# Built-in classes of these modules find attributes as `object` does.
_ORDINARY_MODULES = frozenset(
    {"builtins", "collections", "functools", "types", "re", "_thread", "_contextvars", "numpy"}
    | {"itertools", "operator"}
)
_DESCRIPTIVE = frozenset(
    {"dtype", "shape", "ndim", "device", "requires_grad", "itemsize", "nbytes"}
    | {"is_meta", "is_cpu", "is_quantized"}
)
_VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_ABSENT = AttributeError, ValueError


def lacks(descriptor: Any, owner: Any) -> bool:
    try:
        descriptor.__get__(owner)
    except _ABSENT:
        return True
    return False


class Attributes(Outside):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._members: dict[tuple[Any, ...], Any] = {}
        self._tables: dict[type, Source] = {}

    def record(self, function: Any, args: Any, kwargs: Any, method: str | None = None) -> Any:
        raise NotImplementedError

    def member(self, kind: type, name: str, after: type | None = None) -> Any:
        """What a class or its bases define under a name, or NULL. `after` skips as `super` does."""
        if (found := self._members.get((kind, name, after), self)) is self:
            found = self._members[kind, name, after] = self._find_member(kind, name, after)
        return found

    def _find_member(self, kind: type, name: str, after: type | None) -> Any:
        bases = kind.__mro__
        if not values.is_builtin(kind):
            condition = f"{self.guards.constant(kind)}.__mro__ is {self.guards.constant(bases)}"
            self.guards.require(condition, f"{kind.__name__} has the same bases")
        for base in bases[bases.index(after) + 1 :] if after else bases:
            found = vars(base).get(name, NULL)
            if values.is_builtin(base):
                if found is not NULL:
                    return found
                continue
            if base not in self._tables:
                self._tables[base] = self.guards.fixed(vars(base), base.__name__)
            table = self._tables[base]
            if found is NULL:
                self.guards.absent(table, name)
                continue
            code = f"{table.name}[{self.guards.literal(name)}]"
            source = self.guards.read(code, f"{table.path}.{name}", True)
            is_fixed = type(found) in (FunctionType, Shortcut, _TUPLE_FIELD)
            return (self.admit_pinned if is_fixed else self.admit)(found, source)
        return NULL

    def special(self, value: Any, name: str) -> Any:
        """A method that is looked up on the type alone, or NULL."""
        kind = self.type_of(value)
        found = self.member(kind, name)
        return found if found is NULL else self.bound(found, value, kind)

    def field(self, descriptor: Any, owner: Any) -> Any:
        """What a built-in descriptor reads."""
        if descriptor is _CLASS_FIELD:
            return self.type_of(owner)
        name = descriptor.__name__
        if (handle := self.handle(owner)) is None:
            found = descriptor.__get__(owner)
            if type(owner) is FunctionType and name in ("__globals__", "__builtins__"):
                return self.scope(found)
            return found
        if descriptor in handle.written:
            return handle.written[descriptor]
        variable, path, is_state = handle.source
        getter = self.guards.constant(descriptor)
        if lacks(descriptor, owner):
            test = f"{self.guards.constant(lacks)}({getter}, {variable})"
            self.guards.require(test, f"{path} lacks {name}")
        code = f"{getter}.__get__({variable})"
        if self._is_direct(owner, name, descriptor):
            code = f"{variable}.{name}"
        value = descriptor.__get__(owner)
        path = path if name == "cell_contents" else f"{path}.{name}"
        source = self.guards.read(code, path, is_state)
        if name == "__dict__" and type(value) is dict and id(value) not in self._by_original:
            self.handles[id(value)] = Handle(value, source)
            self._by_original[id(value)] = self._admitted[source.name], _ = value, source
        return self.admit(value, source)

    def _is_direct(self, owner: Any, name: str, descriptor: Any) -> bool:
        """Whether `owner.name` reads a descriptor with none of the user's code in between."""
        return (
            name.isascii()
            and name.isidentifier()
            and not keyword.iskeyword(name)
            and type(self.member(type(owner), "__getattribute__")) in NATIVE_METHODS
            and self.member(type(owner), name) is descriptor
        )

    def fields(self, owner: Any) -> Any:
        """An object's `__dict__`, or None."""
        if is_a(owner, ModuleType):
            return self.scope(vars(ModuleType)["__dict__"].__get__(owner))
        if is_a(owner, threading.local):
            name, path, is_state = self.handles[id(owner)].source
            read = threading.local.__getattribute__
            code = f"{self.guards.constant(read)}({name}, '__dict__')"
            source = self.guards.read(code, f"{path}.__dict__", is_state)
            return self.admit(read(owner, "__dict__"), source)
        if not type(owner).__dictoffset__:
            return None
        descriptor = self.member(type(owner), "__dict__")
        if type(descriptor) not in NATIVE_FIELDS:
            raise Break(f"{type(owner).__name__} keeps its attributes in a way of its own")
        return self.field(descriptor, owner)

    def bound(self, member: Any, instance: Any, owner: type) -> Any:
        """A class's member as an instance gives it, or with NULL, as the class does."""
        kind = type(member)
        if kind is FunctionType or kind in NATIVE_METHODS:
            return member if instance is NULL else MethodType(member, instance)
        if kind is Shortcut:
            return self._through_shortcut(member, instance, owner)
        if kind is staticmethod:
            return self._function_of(member, "__func__")
        if kind is classmethod or kind is ClassMethodDescriptorType:
            function = self._function_of(member, "__func__") if kind is classmethod else member
            return MethodType(function, owner)
        if kind is property or kind is _TUPLE_FIELD or kind in NATIVE_FIELDS:
            if instance is NULL:
                return member
            if kind is property:
                return self.do(self._function_of(member, "fget"), instance)
            return (
                member.__get__(instance) if kind is _TUPLE_FIELD else self.field(member, instance)
            )
        if kind in ATOMS or (getter := self.member(self.type_of(member), "__get__")) is NULL:
            return member
        return self.do(getter, member, None if instance is NULL else instance, owner)

    def _function_of(self, wrapper: Any, name: str) -> Any:
        function = getattr(wrapper, name)
        if function is None:
            raise AttributeError(f"the property has no {name[1:]}ter")
        return self.fix(function, name) if id(wrapper) in self.handles else function

    def _through_shortcut(self, shortcut: Shortcut, module: Any, owner: type) -> Any:
        if owner is shortcut.owner and module is not NULL:
            table = self.item(self.fields(module), shortcut.table)
            if is_a(table, dict) and (found := self.item(table, shortcut.name)) is not NULL:
                return found
        if (inherited := self.member(owner, shortcut.name, shortcut.owner)) is NULL:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {shortcut.name!r}")
        return self.bound(inherited, module, owner)

    def _is_data(self, member: Any) -> bool:
        if member is NULL or type(member) in (FunctionType, Shortcut) or type(member) in ATOMS:
            return False
        kind = self.type_of(member)
        return any(self.member(kind, name) is not NULL for name in ("__set__", "__delete__"))

    def guard_patches(self) -> None:
        """Rely on which operators of `Tensor` are patched, since functions that are nodes use them.

        The built-in ones are inherited, so a patch is an entry of the class's own table.
        """
        table = self.guards.constant(vars(Tensor))
        self.guards.require(f"len({table}) == {len(vars(Tensor))}", "Tensor has the same patches")
        for name in sorted(vars(Tensor).keys() & vars(TensorMethods).keys()):
            if type(vars(Tensor)[name]) is FunctionType:
                self.member(Tensor, name)

    def is_patched(self, tensor: Any, *names: str) -> bool:
        """Whether a program has put code of its own in place of one of a tensor's members."""
        kind = self.type_of(tensor)
        for name in names:
            getattr(Tensor, name, None)  # Members load on first use, so guards come afterwards.
            member = self.member(kind, name)
            function = member.fget if type(member) is property else member
            is_ours = type(function) is FunctionType and (
                str(function.__globals__.get("__name__")).startswith("opweave.")
            )
            if not (is_ours or member is NULL or type(function) is attrgetter):
                return True
        return False

    def attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        self.names.add(name)
        if kind is FakeTensor:
            return self._tensor_attribute(owner, name)
        if kind in SYMBOLIC:
            if name == "__class__" or not hasattr(SYMBOLIC[kind], name):
                return SYMBOLIC[kind] if name == "__class__" else getattr(SYMBOLIC[kind](), name)
            return self.attribute(self.fixed(owner), name)
        if kind is super:
            return self._super_attribute(owner, name)
        if kind is MethodType and not hasattr(MethodType, name):
            return self.attribute(owner.__func__, name)
        if id(owner) in modes.FIELDS:
            return getattr(owner, self._mode_field(owner, name))
        if issubclass(kind, (ModuleType, OpOverloadPacket)):
            try:  # They keep what they load, so guards come afterwards.
                getattr(owner, name)
            except Exception as error:  # The lookup below meets it again.
                if is_interrupt(error):
                    raise
        finder = self.member(kind, "__getattribute__")
        try:
            if type(finder) in NATIVE_METHODS:
                return self.built_in_attribute(finder, owner, name)
            return self.do(self.bound(finder, owner, kind), name)
        except AttributeError:
            if (fallback := self.special(owner, "__getattr__")) is NULL:
                raise
        return self._module_attribute(owner, name, fallback)

    def _module_attribute(self, owner: Any, name: str, fallback: Any) -> Any:
        """The answer of a `__getattr__`. Modules have one to import lazily, which is done now."""
        if not is_a(owner, ModuleType):
            return self.do(fallback, name)
        found = self.evaluated(getattr, (owner, name, NULL), f"{owner.__name__}.{name}")
        if found is NULL:
            raise AttributeError(f"module {owner.__name__!r} has no attribute {name!r}")
        return found

    def evaluated(self, function: Any, args: Any, path: str, kwargs: Any = None) -> Any:
        """The result of a call with fixed arguments, which the guards make again."""
        parts = [
            *map(self.guards.literal, args),
            *[f"**{self.guards.constant(kwargs)}"] * bool(kwargs),
        ]
        try:
            value = function(*args, **(kwargs or {}))
        except Exception as error:
            if is_interrupt(error):
                raise
            raise Break(f"{path} raised {type(error).__name__}: {error}") from error
        code = f"{self.guards.constant(function)}({', '.join(parts)})"
        return self.admit(value, self.guards.read(code, path, True))

    def built_in_attribute(self, finder: Any, owner: Any, name: str) -> Any:
        """What a `__getattribute__` that is written in C does."""
        kind, base = type(owner), finder.__objclass__
        if base.__module__ not in _ORDINARY_MODULES or base.__name__ == "GenericAlias":
            raise Break(f"an attribute of a {kind.__name__} is read")
        if base is threading.local and name == "__dict__":
            return self.fields(owner)
        member = self.member(kind, name)
        if self._is_data(member):
            return self.bound(member, owner, kind)
        if base is type:
            if (own := self.member(owner, name)) is not NULL:
                return self.bound(own, NULL, owner)
        elif (fields := self.fields(owner)) is not None:
            if (own := self.item(fields, name)) is not NULL:
                return own
            if base is ModuleType and member is NULL and self.has(fields, "__getattr__"):
                return self._module_attribute(owner, name, NULL)
        if member is NULL:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}", name=name)
        return self.bound(member, owner, kind)

    def _super_attribute(self, proxy: Any, name: str) -> Any:
        instance, owner = proxy.__self__, proxy.__self_class__
        if (member := self.member(owner, name, proxy.__thisclass__)) is NULL:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        return self.bound(member, NULL if instance is owner else instance, owner)

    def _mode_field(self, owner: Any, name: str) -> str:
        if name not in modes.FIELDS[id(owner)]:
            raise Break(f"the thread's {name} are used")
        return name

    def _tensor_attribute(self, fake: FakeTensor, name: str) -> Any:
        if name in _DESCRIPTIVE or name in _VIEWS:
            if self.is_patched(fake, name):
                raise Break(f"Tensor.{name} is patched")
            return self.record(getattr, (fake, name), {}) if name in _VIEWS else getattr(fake, name)
        kind, handle = self.type_of(fake), self.original(fake)
        if name == "grad" and handle is not None:
            return self.part(handle.source, ".grad", handle.value.grad)
        if name == "__class__":
            return kind
        member = self.member(kind, name)
        if name != "__dict__" and type(member) in (property, *NATIVE_FIELDS):
            if type(member) is not property or hasattr(Tensor, name):
                raise Break(f"Tensor.{name} is read")
            return self.bound(member, fake, kind)
        fields: Any = MappingProxyType({})
        if handle is not None:
            fields = self.part(handle.source, ".__dict__", vars(handle.value))
        if (own := fields if name == "__dict__" else self.item(fields, name)) is not NULL:
            return own
        if member is NULL:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}", name=name)
        return self.bound(member, fake, kind)

    def assign(self, owner: Any, name: str, value: Any = NULL) -> None:
        """Set an attribute, or with NULL, delete it."""
        if id(owner) in modes.FIELDS:
            is_foreign = name == "keys" and (value ^ state.keys) & ~modes.SWITCHED_KEYS
            if is_foreign or name == "default_device" or self.recorder.is_nested:
                raise Break("the thread's modes are changed")
            setattr(owner, self._mode_field(owner, name), self.plain(value))
        elif value is NULL:
            self.do(self.special(owner, "__delattr__"), name)
        else:
            self.do(self.special(owner, "__setattr__"), name, value)

    def built_in_assign(self, owner: Any, name: str, value: Any = NULL) -> None:
        """What `object.__setattr__` and `object.__delattr__` do."""
        kind = self.type_of(owner)
        if kind in ATOMS or issubclass(kind, (Tensor, type, tuple, MethodType)):
            raise Break(f"an attribute of a {'class' if kind is type else kind.__name__} is set")
        member = self.member(kind, name)
        if type(member) in NATIVE_FIELDS:
            self._assign_field(member, owner, value)
        elif self._is_data(member):
            args = (owner,) if value is NULL else (owner, value)
            if type(member) is property:
                self.do(self._function_of(member, "fdel" if value is NULL else "fset"), *args)
            else:
                self.do(self.special(member, "__delete__" if value is NULL else "__set__"), *args)
        elif (fields := self.fields(owner)) is None:
            raise Break(f"an attribute of a {kind.__name__} is set")
        else:
            self.changing(owner)
            if value is not NULL:
                self.write(dict.__setitem__, fields, name, value)
            elif self.has(fields, name):
                self.change(dict.__delitem__, fields, name)
            else:
                raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")

    def _assign_field(self, descriptor: Any, owner: Any, value: Any) -> None:
        is_slot = descriptor.__name__ == "cell_contents" or not (
            type(descriptor) is GetSetDescriptorType or values.is_builtin(descriptor.__objclass__)
        )
        if (handle := self.changing(owner)) is not None:
            if value is NULL or not is_slot:
                raise Break(f"{type(owner).__name__}.{descriptor.__name__} is changed")
            handle.written[descriptor] = value
            self.effects.append((descriptor.__set__, owner, value))
        elif value is NULL:
            descriptor.__delete__(owner)
        else:
            descriptor.__set__(owner, value)
