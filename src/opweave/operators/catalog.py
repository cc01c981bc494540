"""Loads the module of an operator or a `Tensor` member on first use, which keeps start-up short."""

from __future__ import annotations

from typing import Any

from opweave._interrupts import imported
from opweave.core.dispatch import namespaces
from opweave.core.tensor_methods import TensorMethods
from opweave.operators import index


def _load(modules: str) -> None:
    for module in modules.split():
        imported(f"{__package__}.{module}")


def load_all() -> None:
    """Declare everything, for code that lists operators or reads `Tensor`'s members statically."""
    for modules in dict.fromkeys([*index.OPERATORS.values(), *index.MEMBERS.values()]):
        _load(modules)


class _PendingMember:
    """Holds the place of a member until its module, once loaded, replaces it."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def _loaded(self) -> Any:
        _load(index.MEMBERS[self.name])
        if (member := vars(TensorMethods)[self.name]) is self:
            raise AttributeError(f"Tensor.{self.name} is used while its module is being imported")
        return member

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        member = self._loaded()
        return member.__get__(instance, owner) if hasattr(member, "__get__") else member

    def __set__(self, instance: Any, value: Any) -> None:
        self._loaded()
        setattr(instance, self.name, value)


def _load_operator(namespace: str, name: str) -> None:
    _load(index.OPERATORS.get(f"{namespace}::{name.removesuffix('_')}", ""))


def install() -> None:
    namespaces.loaders.append(_load_operator)
    for name in index.MEMBERS.keys() - vars(TensorMethods).keys():
        setattr(TensorMethods, name, _PendingMember(name))
