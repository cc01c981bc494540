"""The arguments and returns of a schema."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from opweave.schema.defaults import evaluate_default
from opweave.schema.errors import SchemaError, check_identifier
from opweave.schema.types import Annotation, Type, annotated

_TENSOR_OPTIONS = [
    ("dtype", "ScalarType?"),
    ("layout", "Layout?"),
    ("device", "Device?"),
    ("pin_memory", "bool?"),
]


@dataclass(frozen=True)
class Argument:
    """One argument. `default` is the text after `=`, or None if the argument is required."""

    name: str
    type: Type
    default: str | None = None
    annotation: Annotation | None = None

    def __post_init__(self) -> None:
        check_identifier(self.name, "an argument's name")
        if self.default is not None:
            evaluate_default(self.default, self.type)

    @property
    def is_write(self) -> bool:
        return self.annotation is not None and self.annotation.is_write

    @property
    def default_value(self) -> Any:
        """The default as a Python value. Enum words such as `strided` stay strings."""
        value = None if self.default is None else evaluate_default(self.default, self.type)
        return list(value) if isinstance(value, tuple) else value

    def __str__(self) -> str:
        text = f"{annotated(self.type, self.annotation)} {self.name}"
        return text if self.default is None else f"{text}={self.default}"


@dataclass(frozen=True)
class Return:
    """One result, whose name is optional."""

    name: str | None
    type: Type
    annotation: Annotation | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_identifier(self.name, "a return's name")

    @property
    def is_write(self) -> bool:
        return self.annotation is not None and self.annotation.is_write

    def __str__(self) -> str:
        text = annotated(self.type, self.annotation)
        return text if self.name is None else f"{text} {self.name}"


@dataclass(frozen=True)
class Arguments:
    """All arguments, in three runs. `out` is the written tensors that end the keywords.

    As in torchgen, `flat_kwarg_only` leaves out the `out` arguments, though they are keywords too.
    """

    flat_positional: tuple[Argument, ...] = ()
    flat_kwarg_only: tuple[Argument, ...] = ()
    out: tuple[Argument, ...] = ()

    def __post_init__(self) -> None:
        names = set()
        for argument in self.flat_all:
            if argument.name in names:
                raise SchemaError(f"expected unique argument names, found {argument.name!r} twice")
            names.add(argument.name)
        after_default = False
        for argument in self.flat_positional:
            if after_default and argument.default is None:
                raise SchemaError(f"expected a default for {argument.name!r}, as it follows one")
            after_default = argument.default is not None
        if not all(map(_can_be_out, self.out)):
            raise SchemaError(f"expected every out argument to be a written tensor in ({self})")

    @staticmethod
    def of(positional: Iterable[Argument], keywords: Iterable[Argument]) -> Arguments:
        """Build from the arguments before and after the `*`."""
        keywords = tuple(keywords)
        split = len(keywords)
        while split and _can_be_out(keywords[split - 1]):
            split -= 1
        return Arguments(tuple(positional), keywords[:split], keywords[split:])

    @property
    def flat_non_out(self) -> tuple[Argument, ...]:
        return self.flat_positional + self.flat_kwarg_only

    @property
    def flat_all(self) -> tuple[Argument, ...]:
        return self.flat_positional + self.flat_kwarg_only + self.out

    @property
    def tensor_options(self) -> tuple[Argument, ...]:
        """A factory's dtype, layout, device and pin_memory keywords; empty unless all are there."""
        for start, argument in enumerate(self.flat_kwarg_only):
            if argument.name == "dtype":
                group = self.flat_kwarg_only[start : start + len(_TENSOR_OPTIONS)]
                if [(member.name, str(member.type)) for member in group] == _TENSOR_OPTIONS:
                    return group
        return ()

    def without_tensor_options(self) -> Arguments:
        options = self.tensor_options
        keywords = tuple(argument for argument in self.flat_kwarg_only if argument not in options)
        return Arguments(self.flat_positional, keywords, self.out)

    def functional(self) -> Arguments:
        """These arguments with no annotations and no outs."""

        def plain(arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
            return tuple(Argument(each.name, each.type, each.default) for each in arguments)

        return Arguments(plain(self.flat_positional), plain(self.flat_kwarg_only))

    def __str__(self) -> str:
        keywords = self.flat_kwarg_only + self.out
        return ", ".join(
            map(str, (*self.flat_positional, *(("*",) if keywords else ()), *keywords))
        )


def _can_be_out(argument: Argument) -> bool:
    return argument.is_write and argument.type.is_tensor_like()
