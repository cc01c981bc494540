"""Finds the words of memory that an expression of the guards depends on.

While those words stay as they are, so does its value. They are listed parents first, so whoever
checks them in order and stops at a difference reads only objects that are alive. A freed object's
address may be used again, so each object is either kept alive here or described in full.
"""

from __future__ import annotations

import ast
import ctypes
import gc
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Container
from functools import cache
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
)
from typing import Any

from opweave.capture.values import CONTAINERS, NATIVE_METHODS, is_a, is_constant
from opweave.core.tensor import Tensor

# Byte offsets in CPython's objects, which `is_supported` tries out.
_TYPE, _SIZE, _ITEMS, _VERSION, _SPLIT_VALUES = 8, 16, 24, 24, 40
_MEMBER, _MEMBER_OFFSET = 40, 16
_COMPARE: dict[type, Callable[[Any, Any], bool]] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
}
_READERS = ("__contains__", "__len__", "__iter__", "get")


class Unwatchable(Exception):
    """The expression must be evaluated in every call."""


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


@cache
def _dict_address() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
    return prototype(("_PyObject_GetDictPtr", ctypes.pythonapi))


@cache
def is_supported() -> bool:
    """Whether objects are laid out as assumed, and a dict counts the writes to it."""
    if sys.version_info >= (3, 14) or object.__basicsize__ != 16:
        return False
    table = {"a": 0}
    before, table["a"] = _word(id(table) + _VERSION), 1
    return before < _word(id(table) + _VERSION)


class Witness:
    """Evaluates expressions over `names`. `words` gets the addresses and contents that it read."""

    def __init__(self, names: dict[str, Any], restless: Container[int]) -> None:
        self.names, self._restless = names, restless
        self.words: dict[int, int] = {}
        self.kept: dict[int, Any] = {}
        self.made: dict[int, Any] = {}  # by the expressions themselves, so nobody changes them

    def _watch(self, address: int) -> int:
        if address in self._restless:
            raise Unwatchable
        return self.words.setdefault(address, _word(address))

    def _type(self, value: Any) -> type:
        if id(value) + _TYPE not in self.words and id(value) not in self.made:
            self._watch(id(value) + _TYPE)
            self.kept[id(type(value))] = type(value)
        return type(value)

    def _new(self, value: Any) -> Any:
        self.made[id(value)] = value
        return value

    def _contents(self, container: Any, in_order: bool = False) -> None:
        if (start := id(container)) in self._restless:
            raise Unwatchable
        if start in self.made or (start + _VERSION in self.words and not in_order):
            return
        if is_constant(container):
            self.kept[start] = container
        elif type(container) is MappingProxyType:
            self.kept[start] = container
            (inner,) = gc.get_referents(container)
            self._exact_contents(inner, in_order)
        elif issubclass(self._type(container), dict):
            values = _word(start + _SPLIT_VALUES) if sys.version_info >= (3, 13) else 0
            if in_order and (values or is_a(container, OrderedDict)):
                raise Unwatchable
            if values:  # An attribute is stored there without a new version.
                self._watch(start + _SPLIT_VALUES)
                for place in range(1 + (self._watch(values) & 0xFF)):
                    self._watch(values + 8 * place)
            self._watch(start + _VERSION)
        elif is_a(container, (list, tuple)):
            count = self._watch(start + _SIZE)
            first = self._watch(start + _ITEMS) if is_a(container, list) else start + _ITEMS
            for place in range(count):
                self._watch(first + 8 * place)
        else:
            raise Unwatchable

    def _exact_contents(self, container: Any, in_order: bool = False) -> Any:
        """The same, where Python's syntax reads it, which a subclass could give a meaning."""
        if not (
            type(container) in CONTAINERS or type(container) is tuple or is_constant(container)
        ):
            raise Unwatchable
        self._contents(container, in_order)
        return container

    def _field(self, owner: Any, descriptor: Any) -> Any:
        kind, start = self._type(owner), id(owner)
        if type(descriptor) not in (MemberDescriptorType, GetSetDescriptorType):
            raise Unwatchable
        value = descriptor.__get__(owner)
        if is_a(owner, type) and descriptor is vars(type)["__dict__"]:
            self.kept[start] = owner  # each reading gives a new view of the same dict
            return value
        stored = (id(value), 0) if value is None else (id(value),)
        if type(descriptor) is MemberDescriptorType:
            places = [start + _word(_word(id(descriptor) + _MEMBER) + _MEMBER_OFFSET)]
        elif descriptor.__name__ == "__dict__" and type(value) is dict:
            places = list(filter(None, [_dict_address()(ctypes.py_object(owner))]))
        elif kind in (FunctionType, CellType, MethodType):
            places = list(range(start + 16, start + kind.__basicsize__, 8))
        elif is_a(owner, type) and owner.__flags__ & 1 << 9:  # made at run time, so of full size
            places = list(range(start + 16, start + type.__basicsize__, 8))
        else:
            raise Unwatchable
        places = [each for each in places if _word(each) in stored]
        if not places or any(self._watch(each) not in stored for each in places):
            raise Unwatchable
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        """Other guards make sure that the class has the same descriptor, and consults it."""
        found = (vars(base)[name] for base in type(owner).__mro__ if name in vars(base))
        return self._field(owner, next(found, None))

    def _truth(self, value: Any) -> bool:
        return bool(value if type(value) is bool else self._exact_contents(value))

    def _method(self, node: ast.Attribute, args: list[Any]) -> Any:
        if node.attr == "isdisjoint" and type(keys := node.value) is ast.Call:
            assert isinstance(keys.func, ast.Attribute)
            return self._exact_contents(self.value(keys.func.value)).keys().isdisjoint(*args)
        owner = self.value(node.value)
        if node.attr == "__get__" and len(args) == 1:
            return self._field(args[0], owner)
        if node.attr == "is_contiguous" and is_a(owner, Tensor):
            for name in ("_shape", "_strides"):
                self._exact_contents(self._attribute(owner, name))
            return Tensor.is_contiguous(owner)
        raise Unwatchable

    def _call(self, node: ast.Call) -> Any:
        if node.keywords:
            raise Unwatchable
        args = list(map(self.value, node.args))
        if isinstance(node.func, ast.Attribute):
            return self._method(node.func, args)
        name = getattr(node.func, "id", None)
        if name == "type":
            return self._type(*args)
        if name == "len":
            return len(self._exact_contents(*args))
        if name == "repr" and is_constant(*args):
            return repr(self._exact_contents(*args))
        method = self.value(node.func)
        if type(method) not in NATIVE_METHODS or method.__name__ not in _READERS:
            raise Unwatchable
        if method.__objclass__ not in CONTAINERS or not all(map(is_constant, args[1:2])):
            raise Unwatchable
        self._contents(args[0], method.__name__ == "__iter__")
        return method(*args)

    def _compare(self, node: ast.Compare) -> bool:
        kind, left, right = (
            type(node.ops[0]),
            self.value(node.left),
            self.value(node.comparators[0]),
        )
        if len(node.ops) > 1 or not (kind in _COMPARE or kind is ast.In):
            raise Unwatchable
        if kind is ast.In:
            return left in self._exact_contents(right)
        if kind is ast.Eq:
            for each in (left, right):
                if not is_constant(tuple(each) if type(each) is list else each):
                    raise Unwatchable
                self._contents(each)
        return _COMPARE[kind](left, right)

    def value(self, node: Any) -> Any:
        kind = type(node)
        if kind is ast.Name:
            if node.id not in self.names:
                raise Unwatchable
            return self.names[node.id]
        if kind is ast.Constant:
            return node.value
        if kind is ast.Subscript:
            return self._exact_contents(self.value(node.value))[self.value(node.slice)]
        if kind is ast.Compare:
            return self._compare(node)
        if kind is ast.UnaryOp and type(node.op) is ast.Not:
            return not self._truth(self.value(node.operand))
        if kind is ast.UnaryOp and type(node.op) is ast.USub and type(node.operand) is ast.Constant:
            return ast.literal_eval(node)
        if kind is ast.Call:
            return self._call(node)
        if kind is ast.Attribute:
            return self._attribute(self.value(node.value), node.attr)
        if kind is ast.BoolOp:
            truths = (self._truth(self.value(each)) for each in node.values)
            return all(truths) if type(node.op) is ast.And else any(truths)
        if kind is ast.Tuple:
            return self._new(tuple(map(self.value, node.elts)))
        if kind is ast.List and [type(each) for each in node.elts] == [ast.Starred]:
            return self._new(list(self.value(node.elts[0].value)))
        raise Unwatchable
