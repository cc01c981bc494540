"""The built-in methods of lists, tuples, dicts and sets, which their subclasses inherit."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from types import MappingProxyType
from typing import Any

from opweave.capture.bytecode import primitives
from opweave.capture.bytecode.frames import NULL
from opweave.capture.errors import Break
from opweave.capture.rules.iteration import sort
from opweave.capture.rules.operations import index, is_equal, position
from opweave.capture.tracer import Tracer, method_rule, rule
from opweave.capture.values import ATOMS, SYMBOLIC, is_a
from opweave.core.geometry import Size

_ORDERINGS = ("__lt__", "__le__", "__gt__", "__ge__")
_EQUALITIES = ("__eq__", "__ne__")
_VIEWS = [
    type(getattr(kind(), name)())
    for kind in (dict, OrderedDict)
    for name in ("keys", "values", "items")
]
_KEY_VIEW, _SETS = _VIEWS[0], (set, frozenset, _VIEWS[0])


def _refuse(method: Any) -> Any:
    raise Break(f"{method.__qualname__} is called")


@rule(list)
def _list(tracer: Tracer, iterable: Any = ()) -> list[Any]:
    return list(tracer.iterate(iterable))


@rule(tuple)
def _tuple(tracer: Tracer, iterable: Any = ()) -> tuple[Any, ...]:
    return iterable if type(iterable) is tuple else tuple(tracer.iterate(iterable))


@rule(Size)
def _size(tracer: Tracer, sizes: Any = ()) -> Size:
    return Size([n if type(n) in SYMBOLIC else index(tracer, n) for n in tracer.iterate(sizes)])


@rule(Size.__add__)
def _size_plus(tracer: Tracer, size: Size, other: Any) -> Any:
    return size + _size(tracer, other) if is_a(other, tuple) else NotImplemented


@rule(Size.__radd__)
def _plus_size(tracer: Tracer, size: Size, other: Any) -> Any:
    return _size(tracer, other) + size if is_a(other, tuple) else NotImplemented


def _keys(tracer: Tracer, iterable: Any, of: Any = None) -> tuple[Any, ...]:
    return tuple([tracer.key(each, of) for each in tracer.iterate(iterable)])


@rule(frozenset)
def _frozenset(tracer: Tracer, iterable: Any = ()) -> frozenset[Any]:
    return frozenset([tracer.key(tracer.plain(each)) for each in tracer.iterate(iterable)])


def _items(tracer: Tracer, sequence: Any) -> list[Any]:
    return list((list if is_a(sequence, list) else tuple).__iter__(tracer.contents(sequence)))


def _find(tracer: Tracer, items: list[Any], wanted: Any) -> int | None:
    return next((i for i, each in enumerate(items) if is_equal(tracer, each, wanted)), None)


@method_rule(list, tuple)
def _sequence_method(tracer: Tracer, method: Any, self: Any, /, *args: Any, **options: Any) -> Any:
    name, base = method.__name__, method.__objclass__
    if name == "sort":
        tracer.change(list.__setitem__, self, slice(None), tuple(sort(tracer, self, **options)))
        return None
    if options:
        return _refuse(method)
    if name == "append" and len(args) == 1:
        return tracer.write(method, self, *args)
    if name in ("extend", "__iadd__", "__init__") and len(args) == 1:
        if name == "__init__":
            tracer.change(list.clear, self)
        tracer.write(list.extend, self, _tuple(tracer, *args))
        return self if name == "__iadd__" else None
    if name == "__len__" and base is list:
        return tracer.length(self)
    if name in ("__iter__", "__reversed__", "__len__", "copy"):
        return method(tracer.contents(self), *args)
    if name in ("__getitem__", "__mul__", "__rmul__"):
        return method(tracer.contents(self), *[position(tracer, each) for each in args])
    if name in ("pop", "__delitem__", "__imul__", "clear", "reverse", "__init__"):
        return tracer.change(method, self, *[position(tracer, each) for each in args])
    if name in ("__setitem__", "insert") and len(args) == 2:
        value = _tuple(tracer, args[1]) if type(args[0]) is slice else args[1]
        return tracer.change(method, self, position(tracer, args[0]), value)
    if name == "__repr__":
        return repr(tracer.plain(base(_items(tracer, self))))
    if len(args) != 1:
        return _refuse(method)
    return _with_other(tracer, method, self, *args)


def _with_other(tracer: Tracer, method: Any, self: Any, other: Any) -> Any:
    name, base, items = method.__name__, method.__objclass__, _items(tracer, self)
    if name == "count":
        return sum(is_equal(tracer, each, other) for each in items)
    if name in ("__contains__", "index", "remove"):
        found = _find(tracer, items, other)
        if name == "__contains__":
            return found is not None
        if found is None:
            raise ValueError(f"{base.__name__}.{name}(x): x not in {base.__name__}")
        return found if name == "index" else tracer.change(list.__delitem__, self, found)
    if not is_a(other, base):
        return NotImplemented
    others = _items(tracer, other)
    if name == "__add__":
        return base(items + others)
    if base is list and name in _EQUALITIES and len(items) != len(others):
        return name == "__ne__"
    if name not in _EQUALITIES + _ORDERINGS:
        return _refuse(method)
    compare = getattr(operator, name)
    for left, right in zip(items, others, strict=False):
        if not is_equal(tracer, left, right):
            return name == "__ne__" if name in _EQUALITIES else tracer.do(compare, left, right)
    return compare(len(items), len(others))


def _pairs(tracer: Tracer, source: Any) -> list[Any]:
    """What `dict.update` takes from its argument."""
    kind = tracer.type_of(source)
    if issubclass(kind, dict) and tracer.member(kind, "__iter__") is dict.__iter__:
        return list(dict.items(tracer.contents(source)))
    if not tracer.do(hasattr, source, "keys"):
        return [_tuple(tracer, each) for each in tracer.iterate(source)]
    keys = _list(tracer, tracer.do(tracer.attribute(source, "keys")))
    return [(key, tracer.do(operator.getitem, source, key)) for key in keys]


def _store(tracer: Tracer, base: type, mapping: Any, key: Any, value: Any) -> None:
    if base is OrderedDict:  # Its methods, unlike those of `dict`, honour an override.
        tracer.do(operator.setitem, mapping, key, value)
    else:
        tracer.write(dict.__setitem__, mapping, tracer.key(key, mapping), value)


@rule(primitives.merge_keywords)
def _merge_keywords(tracer: Tracer, keywords: dict[str, Any], more: Any) -> None:
    if type(more) is not dict and not tracer.do(hasattr, more, "keys"):
        raise Break("what follows ** is not a mapping")
    primitives.merge_keywords(keywords, {tracer.key(k): v for k, v in _pairs(tracer, more)})


@rule(vars(dict)["fromkeys"])
def _from_keys(tracer: Tracer, kind: type, keys: Any, value: Any = None) -> Any:
    return dict.fromkeys(_keys(tracer, keys), value) if kind is dict else _refuse(dict.fromkeys)


@method_rule(dict, OrderedDict, MappingProxyType)
def _mapping_method(tracer: Tracer, method: Any, self: Any, /, *args: Any, **named: Any) -> Any:
    name, base = method.__name__, method.__objclass__
    if name in ("update", "__init__", "__ior__") and len(args) <= 1:
        for key, value in (*(_pairs(tracer, *args) if args else ()), *named.items()):
            _store(tracer, base, self, key, value)
        return self if name == "__ior__" else None
    if name in ("move_to_end", "popitem", "clear"):
        keys = [tracer.key(each, self) for each in (*args, *named.values())]
        return tracer.change(method, self, *keys) if set(named) <= {"last"} else _refuse(method)
    if named:
        return _refuse(method)
    if name == "__len__":
        return tracer.length(self)
    if name in ("keys", "values", "items", "__iter__", "__reversed__"):
        contents = tracer.contents(self)
        return method(contents) if is_a(contents, base) else getattr(contents, name)()
    if name == "copy" and (base is dict or type(self) is OrderedDict):
        return base(_pairs(tracer, self))
    if name == "__repr__":
        return repr(tracer.plain(self))
    if name in ("__or__", "__ror__", *_EQUALITIES) and base is dict and len(args) == 1:
        return _with_mapping(tracer, name, self, *args)
    if name in _BY_KEY and len(args) in _BY_KEY[name]:
        return _by_key(tracer, method, self, tracer.key(args[0], self), *args[1:])
    return _refuse(method)


_BY_KEY = {
    **dict.fromkeys(("__getitem__", "__contains__", "__delitem__"), (1,)),
    **dict.fromkeys(("get", "pop", "setdefault"), (1, 2)),
    "__setitem__": (2,),
}


def _by_key(tracer: Tracer, method: Any, self: Any, key: Any, value: Any = NULL) -> Any:
    name = method.__name__
    if name == "__setitem__":
        return tracer.write(method, self, key, value)
    if name == "__contains__":
        return tracer.has(self, key)
    if (found := tracer.item(self, key)) is not NULL:
        return tracer.change(method, self, key) if name in ("pop", "__delitem__") else found
    if name == "__getitem__" and (missing := tracer.special(self, "__missing__")) is not NULL:
        return tracer.do(missing, key)
    if value is NULL and name not in ("get", "setdefault"):
        raise KeyError(key)
    value = None if value is NULL else value
    if name == "setdefault":
        _store(tracer, method.__objclass__, self, key, value)
    return value


def _with_mapping(tracer: Tracer, name: str, self: Any, other: Any) -> Any:
    if not is_a(other, dict):
        return NotImplemented
    left, right = dict(_pairs(tracer, self)), dict(_pairs(tracer, other))
    if name not in _EQUALITIES:
        return left | right if name == "__or__" else right | left
    is_same = left.keys() == right.keys() and all(is_equal(tracer, left[k], right[k]) for k in left)
    return is_same is (name == "__eq__")


@method_rule(defaultdict)
def _defaultdict_method(tracer: Tracer, method: Any, self: Any, /, *args: Any, **named: Any) -> Any:
    if method.__name__ == "__init__" and id(self) not in tracer.handles:
        method(self, *args[:1])
        return _mapping_method(tracer, dict.update, self, *args[1:], **named)
    if method.__name__ != "__missing__":
        return _refuse(method)
    if (factory := tracer.attribute(self, "default_factory")) is None:
        raise KeyError(*args)
    tracer.do(operator.setitem, self, args[0], value := tracer.do(factory))
    return value


@method_rule(set, frozenset, *_VIEWS)
def _set_method(tracer: Tracer, method: Any, self: Any, *args: Any) -> Any:
    name, is_view = method.__name__, method.__objclass__ in _VIEWS
    if is_view and id(self) in tracer.handles:
        raise Break("a view of a dict from outside the graph is used", routine=True)
    if name in ("__iter__", "__reversed__", "__len__", "copy"):
        return method(tracer.contents(self), *args)
    if is_view and not is_a(self, _KEY_VIEW):
        return _refuse(method)
    if name == "__contains__":
        if type(args[0]) not in ATOMS and is_a(args[0], (set, list, dict)):
            return _refuse(method)
        return method(tracer.contents(self), tracer.key(*args))
    if name in ("add", "discard") and len(args) == 1:
        return tracer.write(method, self, tracer.key(args[0], self))
    if name in ("remove", "clear"):
        return tracer.change(method, self, *_keys(tracer, args, self))
    if name in ("pop", "__repr__", "__hash__") or "reduce" in name:
        return _refuse(method)
    is_operator = name.startswith("__") and name != "__init__"
    if is_operator and not all(is_a(each, _SETS if is_view else _SETS[:2]) for each in args):
        return _refuse(method) if is_view else NotImplemented
    # A set stays one, since the order of the result depends on that.
    others = [
        set(tracer.contents(each)) if type(each) in _SETS else _keys(tracer, each, self)
        for each in args
    ]
    if is_operator:
        others = [each if type(each) is set else set(each) for each in others]
    if id(self) in tracer.handles:
        for each in others:
            _keys(tracer, each, self)
    if name.endswith("update") or name.startswith("__i"):
        return tracer.change(method, self, *others)
    return method(tracer.contents(self), *others)
