"""`Snapshot`: the Python state that a model can reach, to see what a trace changed and undo it."""

from __future__ import annotations

import functools
import operator
import pickle
import random
import re
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from opweave.core import pytree
from opweave.core.dispatch.interpreters import Wrapper
from opweave.core.generator import default_generator
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor
from opweave.fake import is_fake
from opweave.native.fingerprint import names_in
from opweave.nn.modules.module import Module

ABSENT: Any = object()
_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))
_SEQUENCES = (list, deque, set)
_CONTAINERS = frozenset((dict, OrderedDict, list, set))
_TABLES = ("_modules", "_parameters", "_buffers")
_MEMOIZED = type(functools.cache(print))


def is_traced(value: Any) -> bool:
    """Whether a value belongs to a trace, or holds one that does."""
    leaves = pytree.tree_leaves(list(value) if isinstance(value, set) else value)
    return any(isinstance(each, Wrapper | Symbolic) or is_fake(each) for each in leaves)


def is_library(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package in ("opweave", "torch", "numpy")


def _declared_slots(kind: type) -> list[str]:
    members = (pair for each in kind.__mro__[:-1] for pair in vars(each).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]


_slots: Callable[[type], list[str]] = functools.lru_cache(256)(_declared_slots)


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, type):
        return dict(vars(holder))
    names = ["cell_contents"] if type(holder) is CellType else _slots(type(holder))
    found = {}
    for name in names:
        with suppress(AttributeError, ValueError):  # it is empty
            found[name] = object.__getattribute__(holder, name)
    return found


def global_names(code: CodeType) -> set[str]:
    return set(names_in(code))


class Change(NamedTuple):
    """One entry of a container, or attribute of an object. Either value may be `ABSENT`."""

    holder: Any
    key: Any
    old: Any
    new: Any
    path: str

    @property
    def place(self) -> Hashable:
        return id(self.holder), self.key

    @property
    def had_entry(self) -> bool:
        return self.old is not ABSENT

    def undo(self) -> None:
        self.assign(self.old)

    def assign(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if isinstance(holder, dict | list | deque):
            if value is not ABSENT:
                holder[key] = value
            elif isinstance(holder, dict):
                holder.pop(key, None)  # it may have been reached, and so undone, twice
        else:
            kind: Any = type if isinstance(holder, type) else object
            if value is ABSENT:
                kind.__delattr__(holder, key)
            else:
                kind.__setattr__(holder, key, value)


class _Saved(NamedTuple):
    holder: Any
    contents: dict[Any, Any]
    path: str
    is_own: bool


class _Opaque(NamedTuple):
    """An object whose state is no Python container, with a copy of that."""

    path: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    state: Any

    def has_changed(self) -> bool:
        return pickle.dumps(self.read()) != pickle.dumps(self.state)


def _opaque(value: Any, path: str) -> _Opaque | None:
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    if type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        read, write = value.copy, functools.partial(np.copyto, value)
    elif value is random or type(value) is random.Random:
        read, write = value.getstate, value.setstate
    elif value is np.random or isinstance(value, np.random.RandomState):
        read, write = value.get_state, value.set_state
    elif isinstance(value, np.random.Generator):
        read = functools.partial(getattr, value.bit_generator, "state")
        write = functools.partial(setattr, value.bit_generator, "state")
    else:
        return None
    return _Opaque(path, read, write, read())


class Snapshot:
    """What modules hold, at any depth, is the model's own, and all changes to that are undone.

    What its code reaches through closures, globals and classes may be shared with the rest of the
    program. There, only values of the trace are taken out again, and the tensors that it
    `watches` put back.
    """

    def __init__(self, model: Any, inputs: list[Any], watches: Sequence[Tensor] = ()) -> None:
        self._watched = {id(each) for each in watches}
        self._saved: list[_Saved] = []
        # Most containers are modules' empty tables of hooks, which need no copy.
        self._empty: list[tuple[Any, str, Any, bool]] = []
        self._seen: dict[int, Any] = {}
        self._memoized: dict[Any, int] = {}
        # The code that the model can reach, outside libraries.
        self.functions: list[FunctionType] = []
        # By identity: where each tensor is, and in how many places.
        self.paths: dict[int, str] = {}
        self.places = Counter[int]()
        self._opaque = [x for each in (random, np.random) if (x := _opaque(each, each.__name__))]
        # These can be neither read nor put back.
        self._iterators: list[str] = []
        self._own, self._shared = deque([(model, "")]), deque[tuple[Any, str]]()
        self._own += ((each, "input") for each in inputs if not isinstance(each, Tensor))
        while pending := self._own or self._shared:
            value, path = pending.popleft()
            self._visit(value, path, pending is self._own or isinstance(value, Module))
        self._random = default_generator.get_state()

    def _visit(self, value: Any, path: str, is_own: bool) -> None:
        if isinstance(value, Tensor):
            self.paths.setdefault(id(value), path)
            self.places[id(value)] += 1
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        pending, kind = self._own if is_own else self._shared, type(value)
        if isinstance(value, (dict, *_SEQUENCES)):
            self._save(value, path, "_", is_own)
        elif isinstance(value, tuple):
            pending += ((each, f"{path}_{index}") for index, each in enumerate(value))
        elif kind is MethodType:
            pending += ((value.__self__, path), (value.__func__, path))
        elif kind is functools.partial:
            pending += ((each, path) for each in (value.func, value.args, value.keywords))
        elif kind is _MEMOIZED:
            self._memoized[value] = value.cache_info().misses
            self._shared.append((value.__wrapped__, path))
        elif kind in (staticmethod, classmethod, property):
            self._shared.append((value.fget if kind is property else value.__func__, path))
        elif kind is FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            if not is_library(value.__module__):
                self._save(value, value.__name__, "_", False, methods=False)
                self._shared += ((each, "") for each in value.__bases__)
        elif kind is not ModuleType:
            self._visit_object(value, path, is_own)

    def _visit_object(self, value: Any, path: str, is_own: bool) -> None:
        kind = type(value)
        if issubclass(kind, Module):
            for name in _TABLES:
                if table := vars(value)[name]:
                    self._seen[id(table)] = table
                    self._save(table, path, ".", is_own)
        elif is_library(kind.__module__) and kind.__name__ != "SimpleNamespace":
            if is_own and (opaque := _opaque(value, path)):
                self._opaque.append(opaque)
            elif is_own and isinstance(value, Iterator):
                self._iterators.append(path)
            return  # such as a queue or a logger, which other threads may be using
        elif _slots(kind):
            self._save(value, path, "_", is_own)
        if kind.__dictoffset__:
            self._save(vars(value), path, "." if issubclass(kind, Module) else "_", is_own)
        if is_own and id(kind) not in self._seen:
            entries = (getattr(kind, name, None) for name in ("forward", "__call__"))
            self._shared += ((each, "") for each in (kind, *entries))
            # The methods that those call.
            owners = (each for each in kind.__mro__ if each.__module__ == kind.__module__)
            self._shared += ((x, "") for each in owners for x in vars(each).values())

    def _visit_function(self, function: FunctionType) -> None:
        scope, code = function.__globals__, function.__code__
        if is_library(scope.get("__name__")):
            self._shared.append((getattr(function, "__wrapped__", None), ""))
            return
        self.functions.append(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._saved.append(_Saved(cell, contents := _contents(cell), name, False))
                self._shared += ((each, name) for each in contents.values())
        if id(scope) not in self._seen:
            self._seen[id(scope)] = scope
            self._saved.append(_Saved(scope, dict(scope), "", False))
        self._shared += ((scope[name], name) for name in global_names(code) if name in scope)
        self._shared += ((each, function.__name__) for each in function.__defaults__ or ())

    def _save(self, holder: Any, path: str, joint: str, is_own: bool, methods: bool = True) -> None:
        contents, prefix = _contents(holder), path + joint if path else ""
        self._saved.append(_Saved(holder, contents, prefix, is_own))
        pending = self._own if is_own else self._shared
        for key, value in contents.items():
            if (kind := type(value)) in _CONTAINERS and not value:
                self._empty.append((value, prefix, key, is_own))
            elif kind not in _ATOMS and (methods or not hasattr(kind, "__get__")):
                pending.append((value, _joined(prefix, key)))

    def _differences(self, *, everywhere: bool = False) -> Iterator[tuple[_Saved, list[Change]]]:
        filled = [
            _Saved(holder, {}, _joined(prefix, key) + "_", is_own)
            for holder, prefix, key, is_own in self._empty
            if holder and id(holder) not in self._seen
        ]
        for saved in (*self._saved, *filled):
            holder, before, prefix, is_own = saved
            now = holder if type(holder) is dict else _contents(holder)
            if now.keys() == before.keys() and all(
                map(operator.is_, now.values(), before.values())
            ):
                continue
            changes = [
                Change(holder, key, old, new, _joined(prefix, key))
                for key in before | now
                if (old := before.get(key, ABSENT)) is not (new := now.get(key, ABSENT))
                and (is_own or everywhere or is_traced(new) or id(old) in self._watched)
            ]
            if changes:
                yield saved, changes

    def changes(self) -> list[Change]:
        return [each for _, changes in self._differences() for each in changes]

    def other_changes(self) -> list[str]:
        """Where else a call may have left something for the next, beyond `changes`."""
        shared = (
            each.path
            for saved, changes in self._differences(everywhere=True)
            for each in changes
            if not saved.is_own and type(each.new) in (int, float)
        )
        return [*shared, *(x.path for x in self._opaque if x.has_changed()), *self._iterators]

    def references(self, value: Any) -> list[Change]:
        """The model's own entries that hold `value`."""
        return [
            Change(holder, key, each, each, _joined(prefix, key))
            for holder, contents, prefix, is_own in self._saved
            for key, each in contents.items()
            if is_own and each is value
        ]

    def restore(self) -> None:
        for (holder, before, _, is_own), changes in list(self._differences()):
            if isinstance(holder, _SEQUENCES):
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(before.values())
            elif is_own and isinstance(holder, dict):  # whole, to keep its order
                holder.clear()
                for key, value in before.items():
                    holder[key] = value
            else:
                for each in changes:
                    each.undo()
        for function, misses in self._memoized.items():
            if function.cache_info().misses > misses:  # it may hold values of the trace
                function.cache_clear()
                self._memoized[function] = 0
        for opaque in self._opaque:
            if opaque.has_changed():
                opaque.write(opaque.state)
        default_generator.set_state(self._random)


def _joined(prefix: str, key: Any) -> str:
    if type(key) is str and key.isidentifier():
        return prefix if key == "cell_contents" else prefix + key
    return prefix + (re.sub(r"\W", "_", str(key)) if type(key) in _ATOMS else "item")
