"""Attributes, classes, instances, errors and imports."""

from __future__ import annotations

import abc
import functools
import importlib.util
import operator
import sys
import threading
from collections import OrderedDict, defaultdict
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace, UnionType
from typing import Any

from opweave.capture import values
from opweave.capture.bytecode import primitives
from opweave.capture.bytecode.frames import NULL
from opweave.capture.errors import Break
from opweave.capture.rules.operations import is_same, truth
from opweave.capture.tracer import Tracer, method_rule, rule
from opweave.capture.values import ATOMS, is_a
from opweave.fake import FakeTensor

# Built-in classes whose instances start empty, so that a trace can make them and hand them on.
BLANK = (object, dict, OrderedDict, defaultdict, list, set, SimpleNamespace)


def _name(name: Any) -> str:
    if type(name) is not str:
        raise Break("an attribute's name is not a plain string")
    return name


@rule(getattr)
def _getattr(tracer: Tracer, owner: Any, name: Any, *default: Any) -> Any:
    try:
        return tracer.attribute(owner, _name(name))
    except AttributeError:
        if not default:
            raise
    return default[0]


@rule(hasattr)
def _hasattr(tracer: Tracer, owner: Any, name: Any) -> bool:
    if type(owner) is FakeTensor and tracer.member(tracer.type_of(owner), name) is not NULL:
        return name != "imag" or owner.is_complex()
    return _getattr(tracer, owner, name, NULL) is not NULL


@rule(setattr)
def _setattr(tracer: Tracer, owner: Any, name: Any, value: Any) -> None:
    tracer.assign(owner, _name(name), value)


@rule(delattr)
def _delattr(tracer: Tracer, owner: Any, name: Any) -> None:
    tracer.assign(owner, _name(name))


@rule(vars)
def _vars(tracer: Tracer, owner: Any) -> Any:
    if (fields := _getattr(tracer, owner, "__dict__", NULL)) is NULL:
        raise TypeError("vars() argument must have __dict__ attribute")
    return fields


rule(primitives.special)(Tracer.special)


@rule(primitives.load_global)
def _load_global(tracer: Tracer, scope: dict[str, Any], name: str) -> Any:
    tracer.names.add(name)
    if (found := tracer.item(tracer.scope(scope), name)) is NULL:
        found = tracer.item(tracer.scope(primitives.builtins_of(scope)), name)
    if found is NULL:
        raise NameError(f"name {name!r} is not defined", name=name)
    return found


@rule(primitives.import_name)
def _import(tracer: Tracer, name: str, scope: dict[str, Any], members: Any, level: int) -> Any:
    whole = importlib.util.resolve_name("." * level + name, scope.get("__package__"))
    if whole not in sys.modules:
        raise Break(f"{whole} is imported for the first time")
    return tracer.item(tracer.scope(sys.modules), whole if members else whole.partition(".")[0])


@rule(primitives.import_from)
def _import_from(tracer: Tracer, module: Any, name: str) -> Any:
    if (found := _getattr(tracer, module, name, NULL)) is NULL:
        raise Break(f"{name} is imported for the first time")
    return found


@rule(primitives.throw)
def _throw(tracer: Tracer, error: Any, cause: Any) -> None:
    error, cause = (tracer.do(each) if is_a(each, type) else each for each in (error, cause))
    if id(error) in tracer.handles or not is_a(error, tracer.catches):
        raise Break(f"{type(error).__name__} is raised")
    primitives.throw(error, cause)


@rule(type)
def _type(tracer: Tracer, value: Any) -> Any:
    return tracer.type_of(value)


@rule(callable)
def _callable(tracer: Tracer, value: Any) -> bool:
    return tracer.member(tracer.type_of(value), "__call__") is not NULL


@rule(super)
def _super(tracer: Tracer, kind: type, instance: Any) -> Any:
    if type(instance) is FakeTensor:
        raise Break("super() is used on a tensor")
    return super(kind, instance)


def _check(name: str, tracer: Tracer, value: Any, kinds: Any) -> bool:
    if type(kinds) is UnionType or type(kinds) is tuple:
        choices: Any = getattr(kinds, "__args__", kinds)
        return any(_check(name, tracer, value, each) for each in choices)
    if name == "__instancecheck__" and tracer.type_of(value) is kinds:
        return True
    if (method := tracer.special(kinds, name)) is NULL:
        raise Break("isinstance or issubclass is given something other than classes")
    return truth(tracer, tracer.do(method, value))


rule(isinstance)(partial(_check, "__instancecheck__"))
rule(issubclass)(partial(_check, "__subclasscheck__"))


def _class_of(tracer: Tracer, value: Any) -> type:
    kind = tracer.type_of(value)
    if tracer.member(kind, "__class__") is not vars(object)["__class__"]:
        raise Break(f"{kind.__name__} overrides __class__")
    return kind


@rule(vars(type)["__instancecheck__"])
def _is_instance(tracer: Tracer, kind: type, value: Any) -> bool:
    return type.__subclasscheck__(kind, _class_of(tracer, value))


@rule(abc.ABCMeta.__instancecheck__)
def _is_abstract_instance(tracer: Tracer, kind: Any, value: Any) -> bool:
    return _is_abstract_subclass(tracer, kind, _class_of(tracer, value))


@rule(abc.ABCMeta.__subclasscheck__)
def _is_abstract_subclass(tracer: Tracer, kind: Any, other: Any) -> bool:
    # A class can be registered later, but never the reverse.
    if issubclass(tracer.plain(other), kind):
        return True
    path = f"issubclass({other.__name__}, {kind.__name__})"
    return tracer.evaluated(issubclass, (other, kind), path)


@rule(vars(type)["__call__"])
def _instantiate(tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tracer.member(kind, "__del__") is not NULL:
        raise Break(f"{kind.__name__} has a finalizer")
    new = tracer.attribute(kind, "__new__")
    if type(new) is FunctionType or type(new) is MethodType:
        made = tracer.call(new, (kind, *args), kwargs)
    elif issubclass(kind, BaseException):
        made = new(kind, *args, **kwargs)
    elif (base := values.builtin_base(kind)) in BLANK:
        made = base.__new__(kind)
    elif base is tuple and not kwargs:
        made = _new_tuple(tracer, kind, *args)
    else:
        raise Break(f"{kind.__name__} is not written in Python")
    if kind in tracer.type_of(made).__mro__:
        if tracer.member(type(made), "__init__") is not object.__init__:
            if tracer.call(tracer.special(made, "__init__"), args, kwargs) is not None:
                raise TypeError("__init__() should return None")
        elif new is object.__new__ and (args or kwargs):
            raise TypeError(f"{kind.__name__}() takes no arguments")
    return made


@rule(tuple.__new__)
def _new_tuple(tracer: Tracer, kind: Any, items: Any = ()) -> Any:
    return tuple.__new__(kind, tracer.iterate(items))


def _new_blank(base: Any, tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kind in ATOMS or tracer.member(kind, "__del__") is not NULL:
        raise Break(f"a {kind.__name__} is made")
    return base.__new__(kind, *args, **kwargs)


for _base in (object, dict, list, set):
    rule(_base.__new__)(partial(_new_blank, _base))


@method_rule(object, SimpleNamespace, ModuleType, threading.local)
def _object_method(tracer: Tracer, method: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, base = method.__name__, method.__objclass__
    if name in ("__setattr__", "__delattr__"):
        return tracer.built_in_assign(self, _name(args[0]), *args[1:])
    if name == "__init__" and not args and (base is SimpleNamespace or not kwargs):
        return tracer.call(dict.update, [tracer.fields(self)], kwargs) if kwargs else None
    if base is object and name == "__eq__":
        return is_same(tracer, self, *args) or NotImplemented
    if base is object and name == "__ne__":
        result = tracer.do(tracer.special(self, "__eq__"), *args)
        return result if result is NotImplemented else not truth(tracer, result)
    if base is object and name in ("__lt__", "__le__", "__gt__", "__ge__"):
        return NotImplemented
    if base is object and (name == "__str__" or (name == "__format__" and args == ("",))):
        return tracer.do(repr if name == "__str__" else str, self)
    raise Break(f"{method.__qualname__} is called")


@method_rule(BaseException)
def _error_method(tracer: Tracer, method: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = method.__name__
    if name in ("__setattr__", "__delattr__"):
        return tracer.built_in_assign(self, _name(args[0]), *args[1:])
    if id(self) in tracer.handles or "reduce" in name:
        raise Break(f"{method.__qualname__} is called")
    if name in ("__str__", "__repr__"):
        tracer.plain(self.args)
    return method(self, *args, **kwargs)


@method_rule(type)
def _type_method(tracer: Tracer, method: Any, self: Any, *args: Any) -> Any:
    if method.__name__ in ("__subclasscheck__", "__or__", "__ror__", "__repr__"):
        return method(self, *[a if type(a) is UnionType else tracer.plain(a) for a in args])
    raise Break(f"{method.__qualname__} is called on {self.__name__}")


@method_rule(UnionType)
def _union_method(tracer: Tracer, method: Any, self: Any, other: Any) -> Any:
    return method(self, other if type(other) is UnionType else tracer.plain(other))


@rule(vars(FunctionType)["__get__"], vars(functools._lru_cache_wrapper)["__get__"])
def _as_method(tracer: Tracer, function: Any, instance: Any, owner: Any = None) -> Any:
    return function if instance is None else MethodType(function, instance)


@rule(MethodType)
def _method(tracer: Tracer, function: Any, instance: Any) -> Any:
    return MethodType(function, instance)


@rule(slice)
def _slice(tracer: Tracer, *parts: Any) -> slice:
    return slice(*parts)


@rule(partial)
def _partial(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(function) is partial:
        inner, first, named = _parts(tracer, function)
        return partial(inner, *first, *args, **named | kwargs)
    return partial(function, *args, **kwargs)


def _parts(tracer: Tracer, bound: Any) -> tuple[Any, Any, Any]:
    function, args, kwargs = (tracer.attribute(bound, n) for n in ("func", "args", "keywords"))
    return function, args, tracer.contents(kwargs)


@rule(vars(partial)["__call__"])
def _call_partial(tracer: Tracer, bound: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, named = _parts(tracer, bound)
    return tracer.enter(function, (*first, *args), named | kwargs)


@method_rule(operator.itemgetter, operator.attrgetter)
def _call_getter(tracer: Tracer, method: Any, getter: Any, owner: Any) -> Any:
    if method.__name__ != "__call__":
        raise Break(f"{method.__qualname__} is called")
    found = [
        tracer.do(operator.getitem, owner, key)
        if type(getter) is operator.itemgetter
        else functools.reduce(tracer.attribute, key.split("."), owner)
        for key in tracer.plain(getter.__reduce__()[1])
    ]
    return found[0] if len(found) == 1 else tuple(found)


@rule(id)
def _id(tracer: Tracer, value: Any) -> int:
    if tracer.handle(value) is None:
        raise Break("id() is used on a value that each call makes anew")
    tracer.pin(value)
    return id(value)
