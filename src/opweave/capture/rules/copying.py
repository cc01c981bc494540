"""`copy` and `deepcopy` of containers and of objects that do not say how to copy them."""

from __future__ import annotations

import copy
import copyreg
from types import FunctionType, MemberDescriptorType
from typing import Any

from opweave.capture import values
from opweave.capture.bytecode.frames import NULL
from opweave.capture.errors import Break
from opweave.capture.tracer import Tracer, rule
from opweave.capture.values import ATOMS, SYMBOLIC, is_a

_PROTOCOL = (
    *("__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__", "__new__", "__del__"),
)


def _blank(tracer: Tracer, value: Any) -> Any:
    """An empty object of the same class, if its `__dict__` is all there is to copy."""
    kind = tracer.type_of(value)
    members = (each for base in kind.__mro__ for each in vars(base).values())
    if (
        values.builtin_base(kind) is not object
        or not kind.__dictoffset__
        or kind in copyreg.dispatch_table
        or any(type(each) is MemberDescriptorType for each in members)
        or any(tracer.member(kind, name) is not vars(object).get(name, NULL) for name in _PROTOCOL)
        or tracer.do(hasattr, value, "__deepcopy__")
    ):
        raise Break(f"a {kind.__name__} is copied")
    return object.__new__(kind)


def _is_immutable(value: Any) -> bool:
    kind = type(value)
    return kind in ATOMS or kind in SYMBOLIC or kind is FunctionType or values.is_constant(value)


@rule(copy.copy)
def _copy(tracer: Tracer, x: Any) -> Any:
    if _is_immutable(x) or type(x) is tuple:
        return x
    if type(x) in (list, dict, set):
        return tracer.contents(x).copy()
    vars(made := _blank(tracer, x)).update(tracer.contents(tracer.fields(x)))
    return made


@rule(copy.deepcopy)
def _deepcopy(tracer: Tracer, x: Any) -> Any:
    memo: dict[int, Any] = {}

    def twin(value: Any) -> Any:
        if _is_immutable(value):
            return value
        if type(value) is tuple:
            return tuple(map(twin, value))
        if id(value) in memo:
            return memo[id(value)]
        tracer.tell_apart(value)
        if type(value) is list:
            made: Any = memo.setdefault(id(value), [])
            made += map(twin, tracer.contents(value))
        elif type(value) is dict:
            made = memo.setdefault(id(value), {})
            made.update((tracer.plain(k), twin(v)) for k, v in tracer.contents(value).items())
        elif is_a(value, set):
            made = memo[id(value)] = set(list(tracer.plain(value)))  # noqa: C414  (for its order)
        else:
            made = memo[id(value)] = _blank(tracer, value)
            vars(made).update(twin(tracer.fields(value)))
        return made

    return twin(x)
