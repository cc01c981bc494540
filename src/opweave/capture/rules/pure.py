"""Functions of constants, which run while tracing, and conversions to numbers and text."""

from __future__ import annotations

import enum
import functools
import inspect
import itertools
import math
import operator
import os
import re
import typing
from contextvars import ContextVar
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from opweave.capture import values
from opweave.capture.bytecode.frames import NULL
from opweave.capture.errors import Break
from opweave.capture.tracer import Tracer, method_rule, rule
from opweave.capture.values import ATOMS, NUMBERS, SYMBOLIC, is_a, name_of
from opweave.core import devices, dtypes, symbolic
from opweave.core.type_info import finfo, iinfo
from opweave.fake import FakeTensor


def pure(function: Any, tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*tracer.plain(args), **tracer.plain(kwargs))
    if is_a(result, np.ndarray):
        raise Break(f"{name_of(function)} gives an array")
    return tracer.constant(result, result.name) if is_a(result, enum.Enum) else result


_MATH = (each for each in vars(math).values() if callable(each) and each is not math.prod)
for _function in (
    *(*_MATH, range, complex, bytes, chr, ord, bin, hex, oct, ascii, itertools.count),
    *(re.compile, re.match, re.search, re.fullmatch, re.sub, re.split, re.findall, re.escape),
    *(np.prod, np.sum, np.float32, np.float64, np.int64, devices.device, finfo, iinfo),
    *(operator.itemgetter, operator.attrgetter),
    *(dtypes.get_default_dtype, devices.get_default_device, enum.EnumType.__call__),
):
    rule(_function)(partial(pure, _function))


@method_rule(np.ufunc)
def _ufunc(tracer: Tracer, method: Any, ufunc: Any, /, *args: Any) -> Any:
    return pure(partial(method, ufunc), tracer, *args)


@method_rule(*filter(values.is_builtin, ATOMS), np.generic, slice, re.Match)
def _constant_method(tracer: Tracer, method: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = method.__name__
    if name == "join":
        args = tuple([tuple(tracer.iterate(each)) for each in args])
    elif name.startswith("__") and not (type(self) is str and name == "__mod__"):
        # An operator of a constant declines what it does not know, without a look inside it.
        is_foreign = any(not (values.is_constant(a) or type(a) in (slice, *SYMBOLIC)) for a in args)
        if is_foreign and name not in ("__contains__", "__getitem__", "__setattr__"):
            if any(is_a(each, (int, float, str, bytes, complex)) for each in args):
                raise Break(f"{method.__qualname__} is given a subclass")
            return NotImplemented
    if type(self) is re.Match and id(self) not in tracer.handles:
        return pure(partial(method, self), tracer, *args, **kwargs)
    return pure(method, tracer, self, *args, **kwargs)


def _stays_in_graph(tracer: Tracer, value: Any, method: str) -> bool:
    """Whether a tensor's conversion to a number can be that of its `item()`."""
    if type(value) is not FakeTensor or not tracer.recorder.keeps_numbers:
        return False
    is_number = value.numel() == 1 and value._dtype.kind in "iuf"
    return is_number and not tracer.is_patched(value, method)


def _numeric(plain: Any, traced: Any, method: str | None, tracer: Tracer, /, *args: Any) -> Any:
    """A function that has a symbolic form, and that a class may define for itself."""
    if all(type(each) in NUMBERS for each in args) and any(type(a) in SYMBOLIC for a in args):
        return tracer.recorder.run(traced, args, {})
    if plain in (int, float) and len(args) == 1 and _stays_in_graph(tracer, args[0], str(method)):
        return _numeric(plain, traced, method, tracer, tracer.do(tracer.attribute(args[0], "item")))
    if method and args and type(args[0]) not in ATOMS:
        found = tracer.special(args[0], method)
        if found is not NULL:
            return tracer.do(found, *args[1:])
    return pure(plain, tracer, *args)


for _plain, _traced, _method in (
    (int, symbolic.sym_int, "__int__"),
    (float, symbolic.sym_float, "__float__"),
    (round, round, "__round__"),
    (divmod, divmod, None),
    (pow, pow, "__pow__"),
    (math.floor, math.floor, None),
    (math.ceil, math.ceil, None),
    (math.trunc, math.trunc, None),
    (math.sqrt, symbolic.sym_sqrt, None),
    *((each, each, None) for each in (symbolic.sym_int, symbolic.sym_float, symbolic.sym_not)),
    *((each, each, None) for each in (symbolic.sym_max, symbolic.sym_min, symbolic.sym_ite)),
    *((each, each, None) for each in (symbolic.statically_known_true, symbolic.guard_or_false)),
):
    rule(_plain)(partial(_numeric, _plain, _traced, _method))


def _text(function: Any, method: str, tracer: Tracer, value: Any = "", *args: Any) -> Any:
    if type(value) in SYMBOLIC and not tracer.fullgraph:
        raise Break("a number that changes between calls is turned into text")
    if type(value) in ATOMS or type(value) in SYMBOLIC or is_a(value, enum.Enum):
        return pure(function, tracer, value, *args)
    return tracer.do(tracer.special(value, method), *(args or [""] * (function is format)))


for _function in (str, repr, format):
    rule(_function)(partial(_text, _function, f"__{_function.__name__}__"))


@rule(typing.cast)
def _cast(tracer: Tracer, kind: Any, value: Any) -> Any:
    return value


@rule(vars(functools._lru_cache_wrapper)["__call__"])
def _cached(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The real cache answers, now and in the guards, so what it holds is shared with Python."""
    if id(function) not in tracer.handles:
        raise Break("a cache is made inside the graph")
    tracer.pin(function)
    given = [tracer.key(each, function) for each in args]
    named = {name: tracer.key(each, function) for name, each in kwargs.items()}
    if any(id(each) in tracer.changed for each in (*given, *named.values())):
        raise Break("a cached function may read what the graph has changed")
    return tracer.evaluated(function, given, f"{function.__name__}(...)", named)


@rule(os.getenv, os.environ.get.__func__)  # type: ignore[attr-defined]
def _environment(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is not str:  # Every `Mapping` shares this `get`.
        if args[0] is not os.environ:
            return tracer.do(_mapping_get, *args, *kwargs.values())
        tracer.pin(os.environ)
        args = args[1:]
    return tracer.evaluated(os.getenv, tracer.plain(args), "os.getenv(...)", tracer.plain(kwargs))


def _mapping_get(mapping: Any, key: Any, default: Any = None) -> Any:
    try:
        return mapping[key]
    except KeyError:
        return default


class _Token:
    """A trace follows a context variable that is set and then reset, without touching it."""

    def __init__(self, var: Any, value: Any) -> None:
        self.var, self._value = var, value


@rule(vars(ContextVar)["set"])
def _set_context(tracer: Tracer, variable: Any, value: Any) -> _Token:
    tracer.pin(variable)
    tracer.tokens.append(_Token(variable, value))
    return tracer.tokens[-1]


@rule(vars(ContextVar)["reset"])
def _reset_context(tracer: Tracer, variable: Any, token: Any) -> None:
    if not (tracer.tokens and tracer.tokens[-1] is token and token.var is variable):
        raise Break("a context variable is reset", routine=True)
    tracer.tokens.pop()


@rule(vars(ContextVar)["get"])
def _context_value(tracer: Tracer, variable: Any, *default: Any) -> Any:
    tracer.pin(variable)
    for token in reversed(tracer.tokens):
        if token.var is variable:
            return token._value
    return tracer.evaluated(ContextVar.get, (variable, *tracer.plain(default)), variable.name)


@rule(inspect.signature)
def _signature(tracer: Tracer, function: Any) -> Any:
    inner = function.__func__ if type(function) is MethodType else function
    if type(inner) is not FunctionType or id(inner) not in tracer.handles:
        raise Break("inspect.signature is called")
    tracer.pin(inner)
    return tracer.constant(inspect.signature(function), f"signature({inner.__name__})")
