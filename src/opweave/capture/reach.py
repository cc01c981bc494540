"""`Reach`: the Python state that a function can get at without being given it."""

from __future__ import annotations

import dis
import gc
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from functools import partial
from operator import is_
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from opweave.capture.bytecode.frames import NULL, is_library
from opweave.capture.values import ATOMS, is_a
from opweave.core.dispatch.namespaces import OpOverloadPacket
from opweave.core.dispatch.overload import OpOverload
from opweave.core.generator import Generator
from opweave.core.tensor import Tensor
from opweave.library.custom import CustomOpDef
from opweave.nn.modules.module import Module

_CONTAINERS = (dict, list, set, deque)
_STREAMS = (Iterator, random.Random, Generator)  # To read one is to change it.
_OUTSIDE_WORLD = frozenset({"print", "open", "random", "time"})  # names that lead to it
_WRAPPERS = (tuple, frozenset, partial, MethodType, staticmethod, classmethod, property)
_CHANGING_METHODS = {
    *(name for kind in (OrderedDict, list, set, deque) for name in dir(kind)),
    *("setattr", "delattr", "setitem", "delitem", "set"),
} - {name for kind in (tuple, frozenset, MappingProxyType) for name in dir(kind)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for each in dis.get_instructions(code):
        yield from _instructions(each.argval) if type(each.argval) is CodeType else (each,)


def _changes_an_object(instruction: dis.Instruction) -> bool:
    name, argument = instruction.opname, instruction.argval
    if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
        return argument in _CHANGING_METHODS or (argument[-1] == "_" and argument[0] != "_")
    is_in_place = name == "BINARY_OP" and instruction.argrepr.endswith("=")
    return is_in_place or name in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


def _contents(value: Any) -> Collection[Any]:
    if is_a(value, (dict, type)):
        table = vars(value) if is_a(value, type) else dict(dict.items(value))
        return (*table, *table.values())
    return gc.get_referents(value)


def overloads(operator: Any) -> list[OpOverload]:
    """Those of an operator that are not built in. None for any other callable."""
    if is_a(operator, OpOverloadPacket):
        found = [getattr(operator, name) for name in operator.overloads()]
    else:
        found = [operator._opoverload if is_a(operator, CustomOpDef) else operator]
    return [each for each in found if is_a(each, OpOverload) and each.declaration is None]


class Reach:
    """Follows closures, defaults, the globals that code names, and all that those hold.

    It stops at the modules and classes of opweave, NumPy and the standard library.
    """

    def __init__(self, function: Any) -> None:
        self.objects: dict[int, Any] = {}  # those that can change
        self.tensors: list[Tensor] = []
        self.variables: dict[tuple[int, str], dict[str, Any]] = {}  # globals, and their scopes
        # What its code does: to any container or tensor, and to attributes or globals by name.
        self.changes_objects = False
        self._uses_world = False
        self._assigned: set[str] = set()
        self._assigned_cells: set[int] = set()
        self._tables: set[int] = set()  # the `__dict__`s among the objects
        self._seen: dict[int, Any] = {}
        waiting = [(function, False)]
        while waiting:
            value, is_state = waiting.pop()
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._parts(value, is_state)

    def _parts(self, value: Any, is_state: bool) -> list[tuple[Any, bool]]:
        """What a value leads to. A library's wrapper of the user's function is not state."""
        kind = type(value)
        if kind is FunctionType:
            parts = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
            if is_library(value.__globals__.get("__name__")):
                return [(each, False) for each in parts]
            return [(each, True) for each in (*parts, *self._named_by(value))]
        if is_a(value, (OpOverload, OpOverloadPacket, CustomOpDef)):
            tables = [each.kernels for each in overloads(value)]
            tables += [value._kernels] if is_a(value, CustomOpDef) else []
            return [(kernel, False) for table in tables for kernel in table.values()]
        if is_a(value, Tensor):
            self.tensors.append(value)
            return []
        if is_a(value, type) and not is_library(value.__module__):
            self.objects[id(value)] = value
            return [(each, True) for each in (*vars(value).values(), *value.__bases__)]
        if is_a(value, (type, ModuleType, np.ndarray)):
            return []
        if is_a(value, _WRAPPERS):
            is_state |= kind is partial and not is_library(getattr(value.func, "__module__", None))
            return [(each, is_state) for each in gc.get_referents(value)]
        is_users = is_a(value, Module) or not is_library(kind.__module__)
        is_state |= is_users
        if is_state:
            self.objects[id(value)] = value
        is_plain = is_a(value, (*_CONTAINERS, CellType))
        parts = [*_contents(value)] if is_plain or is_users else []
        has_table = is_a(value, threading.local) or kind.__dictoffset__
        if has_table and type(table := getattr(value, "__dict__", None)) is dict:
            self._tables.add(id(table))
            if is_users or kind.__module__ in ("types", "argparse", "_thread", "functools"):
                parts.append(table)
            elif is_state:  # such as a logger, which leads to all others
                self.objects[id(table)] = table
        return [(each, is_state) for each in (*parts, kind)]

    def _named_by(self, function: FunctionType) -> list[Any]:
        """The globals that a function names, and those of the user's modules among them."""
        code, names, found = function.__code__, set[str](), list[Any]()
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for each in _instructions(code):
            self.changes_objects |= _changes_an_object(each)
            action, _, place = each.opname.partition("_")
            if place in ("GLOBAL", "ATTR", "METHOD", "FROM"):
                names.add(each.argval)
                self._uses_world |= each.argval in _OUTSIDE_WORLD
            elif each.opname == "IMPORT_NAME":
                found += [sys.modules.get(x) for x in (each.argval, each.argval.partition(".")[0])]
            elif each.opname == "LOAD_CONST" and type(each.argval) is str:
                names.add(each.argval)  # for `getattr` and `globals()`
            if action in ("STORE", "DELETE") and place in ("GLOBAL", "ATTR"):
                self._assigned.add(each.argval)
            elif action in ("STORE", "DELETE") and place == "DEREF" and each.argval in cells:
                self._assigned_cells.add(id(cells[each.argval]))
        found += gc.get_referents(*cells.values())
        scopes = [function.__globals__]
        for scope in scopes:
            self.variables.update(dict.fromkeys(((id(scope), name) for name in names), scope))
            found += [scope[name] for name in names if name in scope]
            for each in found:
                is_users = is_a(each, ModuleType) and not is_library(each.__name__)
                if is_users and all(vars(each) is not known for known in scopes):
                    scopes.append(vars(each))
        return found

    def sees(self, target: Any, key: Any = None) -> bool:
        """Whether it could notice a write to an object, or to one key of it."""
        is_variable = type(key) is str and (id(target), key) in self.variables
        return is_variable or id(target) in self.objects

    def may_change(self, objects: Collection[int], names: Collection[str]) -> bool:
        """Whether it could change what is read from some objects, by these names or as items."""
        assigned = self._assigned.intersection(names)
        if any(scope in objects and name in assigned for scope, name in self.variables):
            return True
        for key in self.objects.keys() & objects:
            if type(value := self.objects[key]) is CellType:
                is_changed = key in self._assigned_cells
            elif is_a(value, _CONTAINERS) and key not in self._tables:
                is_changed = self.changes_objects
            else:
                is_changed = bool(assigned) or is_a(value, _STREAMS)
            if is_changed:
                return True
        return False

    @property
    def has_effects(self) -> bool:
        """Whether it could change anything that it reaches, or a file or a stream."""
        scopes = {scope for (scope, name), table in self.variables.items() if name in table}
        return self._uses_world or self.may_change({*self.objects, *scopes}, self._assigned)


class Snapshot:
    """Calling it tells whether all that a function reaches is as it was."""

    def __init__(self, reach: Reach) -> None:
        self._objects = list(reach.objects.values())
        self._variables = [(scope, name) for (_, name), scope in reach.variables.items()]
        self._state = self._read()

    def _read(self) -> list[Any]:
        state = [scope.get(name, NULL) for scope, name in self._variables]
        for each in self._objects:
            state += (*_contents(each), NULL)
        return state

    def __call__(self) -> bool:
        state = self._read()
        return len(state) == len(self._state) and all(map(is_, state, self._state))
