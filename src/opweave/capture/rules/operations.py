"""Python's operators, by way of the special methods that they stand for."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from opweave.capture import values
from opweave.capture.bytecode.frames import NULL
from opweave.capture.bytecode.instructions import ARITHMETIC, COMPARISONS, IN_PLACE
from opweave.capture.errors import Break
from opweave.capture.tracer import Tracer, rule
from opweave.capture.values import ATOMS, NUMBERS, SYMBOLIC
from opweave.core.geometry import Size
from opweave.core.tensor import Tensor
from opweave.fake import FakeTensor

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_NOT_IN_PLACE = {function: ARITHMETIC[sign[:-1]] for sign, function in IN_PLACE.items()}


def _attempt(tracer: Tracer, name: str, value: Any, *args: Any) -> Any:
    method = tracer.special(value, name)
    return NotImplemented if method is NULL else tracer.do(method, *args)


def _required(tracer: Tracer, value: Any, name: str, complaint: str) -> Any:
    if (method := tracer.special(value, name)) is NULL or method is None:
        raise TypeError(f"{tracer.type_of(value).__name__!r} object {complaint}")
    return method


def _methods(function: Any) -> tuple[str, str]:
    """The names of the methods that an operator tries: the left operand's, and the right's."""
    name = function.__name__.rstrip("_")
    return f"__{name}__", f"__{_MIRRORED.get(name, 'r' + name)}__"


def _has_patch(function: Any, tracer: Tracer, left: Any, right: Any) -> bool:
    own, reflected = _methods(function)
    if type(left) is not FakeTensor:
        return tracer.is_patched(right, reflected)
    if function is operator.imatmul:  # Tensors have none.
        return tracer.is_patched(left, own, "__matmul__")
    is_subclass = type(right) is FakeTensor and tracer.type_of(right) is not Tensor
    return tracer.is_patched(left, own) or (is_subclass and tracer.is_patched(right, reflected))


def _binary(function: Any, tracer: Tracer, left: Any, right: Any) -> Any:
    first, second = type(left), type(right)
    if first in ATOMS and second in ATOMS:
        return function(left, right)
    if first is FakeTensor or (second is FakeTensor and first in NUMBERS):
        if first is not FakeTensor:
            function = _NOT_IN_PLACE.get(function, function)
        if not _has_patch(function, tracer, left, right):
            return tracer.record(function, (left, right), {})
    elif first in NUMBERS and second in NUMBERS:
        return tracer.recorder.run(function, (left, right), {})
    elif first in SYMBOLIC or second in SYMBOLIC:
        if function in (operator.eq, operator.ne) and {first, second} & {type(None), str}:
            return function is operator.ne
        return _binary(function, tracer, tracer.fixed(left), tracer.fixed(right))
    if function in _NOT_IN_PLACE:
        result = _attempt(tracer, f"__{function.__name__}__", left, right)
        if result is not NotImplemented:
            return result
        function = _NOT_IN_PLACE[function]
    return _by_methods(function, tracer, left, right)


def _by_methods(function: Any, tracer: Tracer, left: Any, right: Any) -> Any:
    name = function.__name__.rstrip("_")
    first, second = tracer.type_of(left), tracer.type_of(right)
    own, reflected = _methods(function)
    attempts = [(own, left, right), (reflected, right, left)]
    if first is second:
        attempts = attempts if name in _MIRRORED else attempts[:1]
    elif first in second.__mro__ and (
        name in _MIRRORED or tracer.member(second, reflected) is not tracer.member(first, reflected)
    ):
        attempts.reverse()
    for attempt in attempts:
        if (result := _attempt(tracer, *attempt)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return is_same(tracer, left, right) is (name == "eq")
    raise Break(f"{name} is not defined for {first.__name__} and {second.__name__}")


for _function in (*ARITHMETIC.values(), *IN_PLACE.values(), *COMPARISONS.values()):
    rule(_function)(partial(_binary, _function))


def _unary(function: Any, tracer: Tracer, value: Any) -> Any:
    if type(value) is FakeTensor and not tracer.is_patched(value, f"__{function.__name__}__"):
        return tracer.record(function, (value,), {})
    if type(value) in SYMBOLIC:
        return tracer.recorder.run(function, (value,), {})
    return tracer.do(_required(tracer, value, f"__{function.__name__}__", "is a bad operand"))


for _function in (operator.neg, operator.pos, operator.invert, operator.abs):
    rule(_function)(partial(_unary, _function))
rule(abs)(partial(_unary, operator.abs))


@rule(operator.is_)
def is_same(tracer: Tracer, left: Any, right: Any) -> bool:
    if left is right:
        return True
    if tracer.type_of(left) is not tracer.type_of(right):
        return False
    if type(left) in SYMBOLIC or type(right) in SYMBOLIC:
        return tracer.fixed(left) is tracer.fixed(right)
    first, second = (tracer.handles.get(id(v)) or tracer.original(v) for v in (left, right))
    if first is None or second is None:
        return False
    found = first.value is second.value
    sign = "is" if found else "is not"
    tracer.guards.require(
        f"{first.source.name} {sign} {second.source.name}",
        f"{first.source.path} {sign} {second.source.path}",
    )
    return found


@rule(operator.is_not)
def _is_not(tracer: Tracer, left: Any, right: Any) -> bool:
    return not is_same(tracer, left, right)


def is_equal(tracer: Tracer, left: Any, right: Any) -> bool:
    """Equality as containers see it, for which an object equals itself."""
    is_number = type(left) in NUMBERS
    return (left is right if is_number else is_same(tracer, left, right)) or truth(
        tracer, _binary(operator.eq, tracer, left, right)
    )


@rule(operator.truth, bool)
def truth(tracer: Tracer, value: Any = False) -> bool:
    kind = type(value)
    if kind in ATOMS or kind is tuple:
        return bool(value)
    if kind in SYMBOLIC:
        tracer.env.location = tracer.location()[:2]
        return bool(value)
    if (method := tracer.special(value, "__bool__")) is not NULL:
        if tracer.type_of(result := tracer.do(method)) is not bool:
            raise TypeError("__bool__ should return bool")
        return bool(result)
    if (method := tracer.member(kind, "__len__")) is NULL:
        return True
    if type(method) in values.NATIVE_METHODS and method.__objclass__ in values.CONTAINERS:
        return not tracer.is_empty(value)
    return bool(_length(tracer, value))


@rule(operator.not_)
def _not(tracer: Tracer, value: Any) -> bool:
    return not truth(tracer, value)


@rule(len)
def _length(tracer: Tracer, value: Any) -> Any:
    return tracer.do(_required(tracer, value, "__len__", "has no len()"))


@rule(operator.index)
def index(tracer: Tracer, value: Any) -> int:
    if type(value) in ATOMS or type(value) in SYMBOLIC:
        return operator.index(tracer.fixed(value))
    method = _required(tracer, value, "__index__", "cannot be interpreted as an integer")
    return operator.index(tracer.fixed(tracer.do(method)))


def position(tracer: Tracer, key: Any) -> Any:
    """An index or slice of a built-in sequence."""
    if type(key) is not slice:
        return index(tracer, key)
    parts = key.start, key.stop, key.step
    return slice(*[None if each is None else index(tracer, each) for each in parts])


@rule(operator.getitem)
def _get_item(tracer: Tracer, container: Any, key: Any) -> Any:
    kind = type(container)
    if kind is FakeTensor and not tracer.is_patched(container, "__getitem__"):
        return tracer.record(operator.getitem, (container, key), {})
    if kind is tuple or kind is Size:
        return container[position(tracer, key)]
    if values.is_a(container, type) and tracer.member(kind, "__getitem__") is NULL:
        raise Break(f"the class {container.__name__} is subscripted")
    return tracer.do(_required(tracer, container, "__getitem__", "is not subscriptable"), key)


@rule(operator.setitem)
def _set_item(tracer: Tracer, container: Any, key: Any, value: Any) -> None:
    if type(container) is FakeTensor and not tracer.is_patched(container, "__setitem__"):
        tracer.record(operator.setitem, (container, key, value), {})
    else:
        method = _required(tracer, container, "__setitem__", "does not support item assignment")
        tracer.do(method, key, value)


@rule(operator.delitem)
def _delete_item(tracer: Tracer, container: Any, key: Any) -> None:
    tracer.do(_required(tracer, container, "__delitem__", "does not support item deletion"), key)


@rule(operator.contains)
def _contains(tracer: Tracer, container: Any, item: Any) -> bool:
    if (method := tracer.special(container, "__contains__")) is not NULL:
        return truth(tracer, tracer.do(method, item))
    return any(is_equal(tracer, each, item) for each in tracer.iterate(container))
