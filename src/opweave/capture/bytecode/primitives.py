"""Steps of instructions that Python has no function for. A tracer has its own rule for each."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from itertools import islice
from typing import Any

from opweave.capture.bytecode.frames import NULL


def load_global(scope: dict[str, Any], name: str) -> Any:
    for table in (scope, builtins_of(scope)):
        if name in table:
            return table[name]
    raise NameError(f"name {name!r} is not defined", name=name)


def builtins_of(scope: dict[str, Any]) -> dict[str, Any]:
    found = scope.get("__builtins__", builtins)
    return found if isinstance(found, dict) else vars(found)


def special(value: Any, name: str) -> Any:
    """A method that is looked up on the type alone, or NULL."""
    for base in type(value).__mro__:
        if name in vars(base):
            bind = getattr(type(member := vars(base)[name]), "__get__", None)
            return member if bind is None else bind(member, value, type(value))
    return NULL


def take(iterator: Iterator[Any], count: int | None) -> list[Any]:
    """The next items: `count` of them at most, or all."""
    return list(islice(iterator, count))


def send(receiver: Any, value: Any) -> Any:
    return next(receiver) if value is None else receiver.send(value)


def throw(error: Any, cause: Any) -> Any:
    if cause is NULL:
        raise error
    raise error from cause


def import_name(name: str, scope: dict[str, Any], members: Any, level: int) -> Any:
    return __import__(name, scope, None, members, level)


def import_from(module: Any, name: str) -> Any:
    if (found := getattr(module, name, NULL)) is NULL:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}")
    return found


def merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    if not hasattr(more, "keys"):
        raise TypeError(f"argument after ** must be a mapping, not {type(more).__name__}")
    for name, value in dict(more).items():
        if name in keywords:
            raise TypeError(f"got multiple values for keyword argument {name!r}")
        keywords[name] = value
