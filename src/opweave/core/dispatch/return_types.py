"""The named tuples that functions with several named results return."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar, Self

from opweave.core import pytree
from opweave.core.geometry import Size
from opweave.core.names import current_home

pytree.register_pytree_node(Size, lambda size: (list(size), None), lambda sizes, _: Size(sizes))


class NamedResults(tuple[Any, ...]):
    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, sequence: Iterable[Any], hidden_fields: object = None, /) -> Self:
        """A pickle gives the second argument, which is empty."""
        return tuple.__new__(cls, sequence)

    def __repr__(self) -> str:
        fields = zip(self.__match_args__, self, strict=True)
        listed = ",\n".join(f"{name}={value!r}" for name, value in fields)
        return f"torch.return_types.{type(self).__name__}(\n{listed})"

    def __reduce__(self) -> tuple[Any, ...]:
        kind = type(self)
        if getattr(sys.modules["opweave"].return_types, kind.__name__, None) is kind:
            return kind, (tuple(self), {})
        return _restore, (kind.__name__, self.__match_args__, tuple(self))


@cache
def return_type(name: str, fields: tuple[str, ...]) -> type[NamedResults]:
    members = {field: property(itemgetter(index)) for index, field in enumerate(fields)}
    kind = type(name, (NamedResults,), {"__slots__": (), "__match_args__": fields, **members})
    kind.__module__ = current_home("opweave.return_types")
    pytree.register_pytree_node(kind, lambda value: (list(value), None), lambda xs, _: kind(xs))
    return kind


def _restore(name: str, fields: tuple[str, ...], values: Iterable[Any]) -> NamedResults:
    """For the results of custom operators, which `return_types` does not offer."""
    return return_type(name, fields)(values)
