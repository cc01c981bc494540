"""The named tuples that functions with several named results return."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar

from opweave.core import pytree
from opweave.core.geometry import Size

pytree.register_pytree_node(Size, lambda size: (list(size), None), lambda sizes, _: Size(sizes))


class NamedResults(tuple[Any, ...]):
    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]] = ()

    def __repr__(self) -> str:
        fields = zip(self.__match_args__, self, strict=True)
        listed = ",\n".join(f"{name}={value!r}" for name, value in fields)
        return f"torch.return_types.{type(self).__name__}(\n{listed})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self).__name__, self.__match_args__, tuple(self))


@cache
def return_type(name: str, fields: tuple[str, ...]) -> type[NamedResults]:
    members = {field: property(itemgetter(index)) for index, field in enumerate(fields)}
    kind = type(name, (NamedResults,), {"__slots__": (), "__match_args__": fields, **members})
    pytree.register_pytree_node(kind, lambda value: (list(value), None), lambda xs, _: kind(xs))
    return kind


def _restore(name: str, fields: tuple[str, ...], values: Iterable[Any]) -> NamedResults:
    return return_type(name, fields)(values)
