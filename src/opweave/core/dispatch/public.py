"""Public functions and `Tensor` methods that stand for built-in operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, TypeVar

from opweave.core.dispatch.binding import Forms, Style
from opweave.core.dispatch.descriptions import DESCRIPTIONS
from opweave.core.dispatch.namespaces import find_packet
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.signatures import LazySignature
from opweave.core.names import current_home
from opweave.core.tensor_methods import TensorMethods

Member = TypeVar("Member", bound=Callable[..., Any])


def _overloads(name: str) -> Iterable[OpOverload]:
    if (packet := find_packet("aten", name)) is None:
        raise NotImplementedError(f"opweave has no operator aten::{name}")
    return packet._overloads.values()


def bind(operator: str, name: str, style: Style) -> Callable[..., Any]:
    """A function called `name` that calls the overloads of `aten::<operator>`."""

    def variadic(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            return forms[len(args), *kwargs](*args, *kwargs.values())
        return forms[len(args)](*args)

    def binary(self: Any, other: Any) -> Any:
        return forms[2](self, other)

    public: Any = binary if style in (Style.SYMBOL, Style.REFLECTED) else variadic
    forms = Forms(public, name, partial(_overloads, operator), style)
    public.__name__ = name
    public.__qualname__ = name if style is Style.FUNCTION else f"Tensor.{name}"
    public.__module__ = current_home("opweave")
    public.__doc__ = DESCRIPTIONS.get(public.__qualname__)
    public._forms = forms
    if style in (Style.FUNCTION, Style.METHOD):
        public.__signature__ = LazySignature.of(forms)
    return public


@cache
def function(operator: str) -> Callable[..., Any]:
    """The one public function of an operator, for whichever module offers it."""
    public = bind(operator, operator, Style.FUNCTION)
    family, _, name = operator.partition("_")
    if family in ("fft", "linalg", "special"):  # Pickles find a function by these two.
        public.__module__, public.__qualname__ = current_home(f"opweave.{family}"), name
    return public


def add_method(name: str, member: Any) -> None:
    setattr(TensorMethods, name, member)


def tensor_method(member: Member) -> Member:
    """Make a hand-written function a method of `Tensor`."""
    member.__qualname__ = f"Tensor.{member.__name__}"
    add_method(member.__name__, member)
    return member


def tensor_property(getter: Member) -> Member:
    """Make a hand-written function a read-only property of `Tensor`."""
    add_method(getter.__name__, property(getter))
    return getter
