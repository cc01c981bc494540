"""Values from outside a trace: letting them in, reading them, and putting off writes to them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from opweave.capture import values
from opweave.capture.bytecode.frames import NULL, Frame
from opweave.capture.bytecode.machine import Machine
from opweave.capture.dynamism import History
from opweave.capture.errors import Break
from opweave.capture.guards import Guards, Source, brief
from opweave.capture.recording import Recorder
from opweave.capture.script import listed
from opweave.capture.values import ATOMS, SINGLETONS, SYMBOLIC, is_a
from opweave.core.geometry import Size
from opweave.core.keys import MAY_REQUIRE_GRAD
from opweave.core.state import CPU_KEYS
from opweave.core.symbolic import SymFloat
from opweave.core.symbolic.values import term_of
from opweave.core.tensor import Tensor
from opweave.fake import FakeTensor
from opweave.nn.base.members import TABLES
from opweave.nn.modules.module import Module
from opweave.nn.parameter import Buffer, Parameter

_GLOBALS = "globals()"
_ORDINARY_TENSORS = (Tensor, Parameter, Buffer)
# A write waits until the graph has run. That is too late for the seed or the default dtype, so
# only these parts of opweave may make one.
_KEEP_NO_SETTINGS = (
    *("opweave.nn.", "opweave.optim.", "opweave.distributions.", "opweave.capture."),
    *("opweave.autograd.grad_mode", "opweave.amp.", "opweave.compiler.modules"),
)
_TABLE_NAMES = ("__dict__", *TABLES)


class Handle:
    """An object from outside, and what the trace has seen of it and done to it."""

    __slots__ = ("value", "source", "written", "pending", "copy")

    def __init__(self, value: Any, source: Source) -> None:
        self.value, self.source = value, source
        # By key or by field.
        self.written: dict[Any, Any] = {}
        # A container's contents once all were read, and until then the writes that they lack.
        self.copy: Any = None
        self.pending: list[tuple[Any, ...]] = []


class Outside(Machine):
    catches = Exception, GeneratorExit

    def __init__(
        self, frames: list[Frame], guards: Guards, history: History, fullgraph: bool
    ) -> None:
        super().__init__(frames)
        self.guards, self.history, self.fullgraph = guards, history, fullgraph
        self.recorder = Recorder(fullgraph)
        self.env = self.recorder.env
        self.handles: dict[int, Handle] = {}
        # For what stands in for an outside value, such as a fake: the stand-in and the original.
        self.stand_ins: dict[int, tuple[Any, Handle]] = {}
        self.effects: list[tuple[Any, ...]] = []
        self.changed: dict[int, Handle] = {}
        self.changes = 0
        self.names: set[str] = set()  # of the attributes and globals that were read
        self.compares_tensors = False
        # Inside a control-flow operator's function: the trace's objects that it may not change.
        self.frozen: set[int] | None = None
        self._told_apart: dict[type, None] = {}
        self._admitted: dict[str, Any] = {}
        self._by_original: dict[int, tuple[Any, Source]] = {}

    def admit(self, value: Any, source: Source) -> Any:
        """What the trace holds for a value that it read, now guarded."""
        if (found := self._admitted.get(source.name, self)) is self:
            found = self._admitted[source.name] = self._admit(value, source)
        return found

    def _admit(self, value: Any, source: Source) -> Any:
        kind, guards = type(value), self.guards
        if kind in SINGLETONS:
            guards.same(source, value)
        elif kind is int or kind is float:
            return self._number(value, source)
        elif kind in ATOMS or (kind is frozenset and values.is_constant(value)):
            guards.equal(source, value)
        elif issubclass(kind, values.PINNED) or _is_fixed_function(value):
            self.admit_pinned(value, source)
        elif (seen := self._by_original.get(id(value))) is not None:
            guards.require(f"{source.name} is {seen[1].name}", f"{source.path} is {seen[1].path}")
            return seen[0]
        else:
            guards.of_type(source, kind)
            if issubclass(kind, Module):
                source = source._replace(is_state=True)
            handle = Handle(value, source)
            if (stand_in := self._stand_in(value, source)) is value and kind is not tuple:
                self.handles.setdefault(id(value), handle)
            elif stand_in is not value:
                self.stand_ins[id(stand_in)] = stand_in, handle
            if not issubclass(kind, (tuple, slice, MethodType, *values.BOUND_NATIVELY)):
                self._by_original[id(value)] = stand_in, source
            return stand_in
        return value

    def admit_pinned(self, value: Any, source: Source) -> Any:
        self.guards.same(source, value)
        return self.fix(value, source.path)

    def fix(self, value: Any, path: str) -> Any:
        """Take in an object that is the same in every call."""
        if id(value) not in self._by_original:
            source = self.guards.fixed(value, path)
            self.handles[id(value)] = Handle(value, source)
            self._by_original[id(value)] = value, source
        else:
            self.pin(value)
        return value

    def pin(self, value: Any) -> None:
        """Rely on an object's identity."""
        if (handle := self.handles.get(id(value))) is not None:
            self.guards.same(handle.source, value)

    def handle(self, value: Any) -> Handle | None:
        if id(value) not in self.handles and is_a(value, (type, ModuleType)):
            self.fix(value, value.__name__)
        return self.handles.get(id(value))

    def scope(self, scope: dict[str, Any]) -> dict[str, Any]:
        return self.fix(scope, _GLOBALS)

    def _number(self, value: Any, source: Source) -> Any:
        number = self.history.number(value, source, self.env)
        if number is value:
            self.guards.equal(source, value)
            return value
        self.guards.of_type(source, type(value))
        if type(value) is float:  # Symbols don't follow the rules of infinities and NaN.
            self.guards.require(f"{source.name} - {source.name} == 0", f"{source.path} is finite")
        self.guards.match(source.name, term_of(number), source.path)
        self.recorder.add_input(number, source, value)
        return number

    def part(self, source: Source, code: str, value: Any, label: str | None = None) -> Any:
        """Admit what the text `code` reads from a source, such as an attribute."""
        path = source.path + (code if label is None else label)
        return self.admit(value, self.guards.read(source.name + code, path, source.is_state))

    def _stand_in(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if kind in _ORDINARY_TENSORS and not value._keys & ~(CPU_KEYS | MAY_REQUIRE_GRAD):
            return self._tensor(value, source)
        if issubclass(kind, tuple):
            return self._tuple(value, source)
        if kind is slice:
            names = ("start", "stop", "step")
            return slice(*[self.part(source, f".{n}", getattr(value, n)) for n in names])
        if kind is MethodType:
            function = self.part(source, ".__func__", value.__func__)
            return MethodType(function, self.part(source, ".__self__", value.__self__, ""))
        if kind in values.BOUND_NATIVELY:
            return self._native_method(value, source)
        return value

    def _tuple(self, value: Any, source: Source) -> Any:
        kind, items = type(value), tuple(tuple.__iter__(value))
        if values.builtin_base(kind) is not tuple and values.is_constant(items):
            self.guards.same(source, value)  # such as `sys.version_info`
            return value
        if values.builtin_base(kind) is not tuple or (kind.__dictoffset__ and vars(value)):
            raise Break(f"a {kind.__name__} has more than its items")
        if kind.__dictoffset__:
            self.guards.require(f"not vars({source.name})", f"{source.path} has no attributes")
        if kind is not tuple:
            source = self.guards.read(f"(*tuple.__iter__({source.name}),)", *source[1:])
        return tuple.__new__(kind, self._sequence(items, source))

    def _sequence(self, items: Sequence[Any], source: Source) -> list[Any]:
        count = len(items)
        self.guards.require(f"len({source.name}) == {count}", f"len({source.path}) == {count}")
        return [self.part(source, f"[{index}]", each) for index, each in enumerate(items)]

    def _native_method(self, value: Any, source: Source) -> Any:
        owner = value.__self__
        for base in type(owner).__mro__:
            method: Any = vars(base).get(value.__name__)
            if type(method) in values.NATIVE_METHODS and method.__get__(owner) == value:
                bound = f"{self.guards.constant(method)}.__get__({source.name}.__self__)"
                self.guards.require(
                    f"{source.name} == {bound}", f"{source.path} is the same method"
                )
                return MethodType(method, self.part(source, ".__self__", owner))
        condition = f"{source.name} == {self.guards.constant(value)}"
        self.guards.require(condition, f"{source.path} is {value.__name__}")
        return value

    def _tensor(self, tensor: Tensor, source: Source) -> FakeTensor:
        guards, (name, path, _) = self.guards, source
        sizes = self.history.sizes(tensor, source, self.env)
        is_static = all(type(size) is int for size in sizes)
        fake = self.recorder.fake_mode.from_tensor(tensor, sizes=None if is_static else sizes)
        tests = [f"{name}._dtype is {guards.constant(tensor._dtype)}"]
        tests.append(f"{name}._keys == {tensor._keys}")
        if tensor._keys & MAY_REQUIRE_GRAD and type(tensor) is not Parameter:
            tests.append(f"{name}.requires_grad is {tensor.requires_grad}")
        if is_static:
            tests.append(f"{name}._shape == {listed(map(str, sizes))}")
        else:
            tests.append(f"len({name}._shape) == {len(sizes)}")
        if fake._strides is None:
            tests.append(f"({name}._strides is None or {name}.is_contiguous())")
        elif is_static:
            tests.append(f"{name}._strides == {listed(map(str, fake._strides))}")
        layout = "contiguous" if fake._strides is None else f"strides {list(fake._strides)}"
        facts = [f"{tensor._dtype.name}{sizes}", layout, *["requires grad"] * tensor.requires_grad]
        guards.require(" and ".join(tests), f"{path} is {', '.join(facts)}")
        if not is_static:
            for dim, size in enumerate(sizes):
                guards.match(f"{name}._shape[{dim}]", term_of(size), f"{path}.size({dim})")
            for dim, step in enumerate(fake._strides or ()):
                guards.match(f"{name}.stride({dim})", term_of(step), f"{path}.stride({dim})")
        self.recorder.add_input(fake, source, tensor)
        return fake

    def original(self, stand_in: Any) -> Handle | None:
        found = self.stand_ins.get(id(stand_in))
        return found and found[1]

    def type_of(self, value: Any) -> Any:
        """The class that the program would see."""
        if (kind := type(value)) is FakeTensor:
            return type(handle.value) if (handle := self.original(value)) else Tensor
        return SYMBOLIC.get(kind, kind)

    def fixed(self, value: Any) -> Any:
        """A symbolic number as the plain one that it is in this call."""
        if type(value) not in SYMBOLIC:
            return value
        if type(value) is SymFloat and not self.fullgraph:
            raise Break("Python needs the value of a float that changes between calls")
        return value.node.specialize()

    def plain(self, value: Any) -> Any:
        """A value that Python may compare, hash and print with no guard left out."""
        kind = type(value)
        if kind in ATOMS or (kind is not tuple and values.is_constant(value)):
            return value
        if kind in SYMBOLIC:
            return self.fixed(value)
        if kind is slice:
            return slice(*map(self.plain, (value.start, value.stop, value.step)))
        if kind in (tuple, list, set) or kind is Size:
            return kind([self.plain(each) for each in self.contents(value)])
        if kind is dict:
            return {self.plain(k): self.plain(v) for k, v in self.contents(value).items()}
        raise Break(f"Python needs the contents of a {self.type_of(value).__name__}")

    def key(self, value: Any, of: Any = None) -> Any:
        """A value that may be hashed, to look it up in the container `of`."""
        kind = type(value)
        if kind in ATOMS or values.is_constant(value):
            return value
        if kind in SYMBOLIC:
            return self.fixed(value)
        if is_a(value, tuple) and kind.__hash__ is tuple.__hash__:
            return tuple.__new__(kind, [self.key(each, of) for each in tuple.__iter__(value)])
        is_known = id(value) in self.handles or id(of) not in self.handles
        if kind is FakeTensor and is_known:
            self.compares_tensors = True
        elif not (is_known and kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__):
            raise Break(f"a {self.type_of(value).__name__} is used as a key")
        self.pin(value)
        return value

    def _native(self, handle: Handle, name: str, *operands: str) -> str:
        """The text that calls a container's built-in method, and not one that overrides it."""
        base = values.container_base(handle.value)
        arguments = ", ".join((handle.source.name, *operands))
        return f"{self.guards.constant(getattr(base, name))}({arguments})"

    def has(self, mapping: Any, key: Any) -> bool:
        """Whether a dict has a key, which has been through `key`."""
        base = MappingProxyType if type(mapping) is MappingProxyType else dict
        if (handle := self.handles.get(id(mapping))) is None:
            return base.__contains__(mapping, key)
        if handle.copy is not None:
            return key in handle.copy
        if key in handle.written:
            return True
        source, found = handle.source, base.__contains__(mapping, key)
        if not found and type(mapping) in values.CONTAINERS:
            self.guards.absent(source, key)
        else:
            test = self._native(handle, "__contains__", self.guards.literal(key))
            verb = "has" if found else "lacks"
            self.guards.require(f"{test} is {found}", f"{source.path} {verb} {brief(key)}")
        return found

    def item(self, mapping: Any, key: Any) -> Any:
        """What a dict has for a key, or NULL."""
        base = MappingProxyType if type(mapping) is MappingProxyType else dict
        if (handle := self.handles.get(id(mapping))) is None:
            return base.get(mapping, key, NULL)
        if handle.copy is not None:
            return handle.copy.get(key, NULL)
        if key in handle.written:
            return handle.written[key]
        if (value := base.get(mapping, key, NULL)) is NULL:
            self.has(mapping, key)
            return NULL
        return self._admit_item(handle, key, value)

    def _admit_item(self, handle: Handle, key: Any, value: Any) -> Any:
        name, path, is_state = handle.source
        literal = self.guards.literal(key)
        if type(handle.value) in values.CONTAINERS:
            code = f"{name}[{literal}]"
        else:  # `get` never asks `__missing__`.
            code = self._native(handle, "get", literal, self.guards.constant(NULL))
        owner, _, table = path.rpartition(".")
        if type(key) is str and (path == _GLOBALS or table in _TABLE_NAMES):
            path = key if path == _GLOBALS else f"{owner}.{key}"
        else:
            path = f"{path}[{brief(key)}]"
        return self.admit(value, self.guards.read(code, path, is_state))

    def is_empty(self, container: Any) -> bool:
        handle = self.handles.get(id(container))
        if handle is None or handle.copy is not None or handle.pending:
            return not self.length(container)
        name, path, _ = handle.source
        is_exact = type(container) in values.CONTAINERS
        test = name if is_exact else self._native(handle, "__len__")
        is_empty = not values.container_base(container).__len__(container)
        negation = "not " * is_empty
        self.guards.require(negation + test, f"{path} is {'' if is_empty else 'not '}empty")
        return is_empty

    def length(self, container: Any) -> Any:
        base, handle = values.container_base(container), self.handles.get(id(container))
        if handle is None or handle.copy is not None or handle.pending:
            return base.__len__(container) if handle is None else len(self.contents(container))
        path = f"len({handle.source.path})"
        source = self.guards.read(self._native(handle, "__len__"), path, True)
        return self.admit(base.__len__(container), source)

    def contents(self, container: Any) -> Any:
        """The container to give to built-in methods: for one from outside, the trace's copy."""
        if (handle := self.handles.get(id(container))) is None or is_a(container, tuple):
            return container
        if handle.copy is None:
            handle.copy = self._copy(handle)
            for method, *args in handle.pending:
                method(handle.copy, *args)
        return handle.copy

    def _copy(self, handle: Handle) -> Any:
        value, source, guards = handle.value, handle.source, self.guards
        if (base := values.container_base(value)) is None:
            raise Break(f"Python needs the contents of a {type(value).__name__}")
        items, code = list(base.__iter__(value)), f"[*{self._native(handle, '__iter__')}]"
        if base is list:
            return self._sequence(items, guards.read(code, *source[1:]))
        if all(type(each) is str for each in items):
            keys = guards.constant(items)
            details = source, partial(_changed_keys, items)
            guards.require(f"{code} == {keys}", f"{source.path} has the same keys", details)
        else:
            admitted = self._sequence(items, guards.read(code, f"list({source.path})", True))
            for each in admitted:
                self.key(each, value)
        if base is set:
            if list(copy := set(items)) != items:
                raise Break("a set has an order that its copy lacks")
            return copy
        pairs = [(key, self._admit_item(handle, key, base.get(value, key))) for key in items]
        return OrderedDict(pairs) if base is OrderedDict else dict(pairs)

    def changing(self, value: Any) -> Handle | None:
        """Call this before any change to an object."""
        self.changes += 1
        handle = self.handles.get(id(value))
        if self.frozen is not None and (handle or id(value) in self.frozen):
            raise Break("a function given to a control-flow operator has a side effect")
        if handle is not None:
            module = self.frames[-1].module if self.frames else ""
            if module.startswith("opweave.") and not module.startswith(_KEEP_NO_SETTINGS):
                raise Break("a setting that operators may read is changed")
            self.changed[id(value)] = handle
            self.tell_apart(value)
        return handle

    def write(self, method: Any, container: Any, *args: Any) -> None:
        """A change that can't fail, and so needs no look at the contents."""
        if (handle := self.changing(container)) is None:
            method(container, *args)
            return
        self.effects.append((method, container, *args))
        if handle.copy is not None:
            method(handle.copy, *args)
            return
        handle.pending.append((method, *args))
        if method.__name__ == "__setitem__":
            handle.written[args[0]] = args[1]

    def change(self, method: Any, container: Any, *args: Any) -> Any:
        """Any other call of a container's method that changes it."""
        handle, contents = self.changing(container), self.contents(container)
        result = method(contents, *args)
        if handle is not None:
            self.effects.append((method, container, *args))
        return container if result is contents else result

    def tell_apart(self, value: Any) -> None:
        """Rely on an object's not being any of the others that the trace read."""
        if id(value) in self.handles:
            self._told_apart[values.container_base(value) or type(value)] = None

    def guard_aliasing(self) -> None:
        """What was written through one name must not be reachable through another."""
        for group in self._told_apart:
            alike = (each for each in self.handles.values() if is_a(each.value, group))
            self.guards.distinct(
                (each.source for each in alike), f"the {group.__name__}s are different objects"
            )
        if self.compares_tensors or self.recorder.written_inputs():
            fakes = (pair for pair in self.stand_ins.values() if type(pair[0]) is FakeTensor)
            self.guards.distinct((h.source for _, h in fakes), "the tensors are different objects")


def _changed_keys(expected: list[str], container: Any) -> str:
    keys = list(values.container_base(container).__iter__(container))
    new = [
        f"{brief(each)} is new" for each in keys if type(each) is not str or each not in expected
    ]
    gone = [f"{each!r} is missing" for each in expected if each not in keys]
    return ", ".join(new + gone) or "their order differs"


def _is_fixed_function(value: Any) -> bool:
    if type(value) is FunctionType:
        is_ours = str(value.__globals__.get("__name__")).startswith("opweave.operators")
        return is_ours or "<" not in value.__code__.co_qualname
    return values.is_builtin_function(value) and not is_a(value.__self__, type)
