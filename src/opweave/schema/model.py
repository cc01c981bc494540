"""An operator's schema: its name, arguments and returns, and what it writes to."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from opweave.schema.arguments import Argument, Arguments, Return
from opweave.schema.errors import check_identifier
from opweave.schema.names import BaseOperatorName, OperatorName
from opweave.schema.parser import parse_parts


class SchemaKind(enum.Enum):
    """What an operator writes to: nothing, its first argument, its outs or other arguments."""

    functional = enum.auto()
    inplace = enum.auto()
    out = enum.auto()
    mutable = enum.auto()


@dataclass(frozen=True)
class FunctionSchema:
    """One overload of an operator. `namespace` is the `ns::` prefix, if its text had one."""

    name: OperatorName
    arguments: Arguments
    returns: tuple[Return, ...]
    namespace: str | None = None

    def __post_init__(self) -> None:
        if self.namespace is not None:
            check_identifier(self.namespace, "the namespace")

    @staticmethod
    def parse(text: str) -> FunctionSchema:
        """Read a schema, or raise `SchemaError` with the position of its first fault."""
        return FunctionSchema(*parse_parts(text))

    def kind(self) -> SchemaKind:
        if self.arguments.out:
            return SchemaKind.out
        positional = self.arguments.flat_positional
        if self.name.name.inplace and positional and positional[0].is_write:
            return SchemaKind.inplace
        return SchemaKind.mutable if self.is_mutable else SchemaKind.functional

    @property
    def is_mutable(self) -> bool:
        return any(argument.is_write for argument in self.arguments.flat_all)

    @property
    def is_view(self) -> bool:
        """Whether a result shares memory with an argument, other than by being written."""
        return any(result.annotation and not result.is_write for result in self.returns)

    def is_out_fn(self) -> bool:
        return bool(self.arguments.out)

    def has_symint(self) -> bool:
        return any(argument.type.is_symint_like() for argument in self.arguments.flat_all)

    def aliased_return_names(self) -> list[str | None]:
        """For each return, the name of the argument whose alias set it shares, or None."""
        owners = {
            argument.annotation.alias_set: argument.name
            for argument in reversed(self.arguments.flat_all)
            if argument.annotation and argument.annotation.alias_set
        }
        return [
            owners.get(result.annotation.alias_set) if result.annotation else None
            for result in self.returns
        ]

    def unreturned_writes(self) -> tuple[Argument, ...]:
        """The written arguments that no return stands for, outs first."""
        returned = self.aliased_return_names()
        candidates = self.arguments.out + self.arguments.flat_non_out
        return tuple(each for each in candidates if each.is_write and each.name not in returned)

    def signature(self) -> FunctionSchema:
        """The schema that the functional, in-place, out and mutable variants have in common."""
        types = [result.type for result in self.returns]
        types += [argument.type for argument in self.unreturned_writes()]
        # An out variant does not record where its other results stood among the tensors.
        types.sort(key=lambda type_: not type_.is_tensor_like())
        name, arguments = self.name.name, self.arguments.functional().without_tensor_options()
        if name.base == "bernoulli":  # whose `p` has a default only in the variants that write
            plain = [
                replace(x, default=None) if x.name == "p" else x for x in arguments.flat_positional
            ]
            arguments = replace(arguments, flat_positional=tuple(plain))
        return FunctionSchema(
            OperatorName(BaseOperatorName(name.base, dunder_method=name.dunder_method)),
            arguments,
            tuple(Return(None, type_) for type_ in types),
            self.namespace,
        )

    def __str__(self) -> str:
        prefix = f"{self.namespace}::" if self.namespace else ""
        return f"{prefix}{self.name}({self.arguments}) -> {join_returns([*map(str, self.returns)])}"


def join_returns(texts: list[str]) -> str:
    """A lone return needs no parentheses, unless it would be read as several."""
    if len(texts) == 1 and not texts[0].startswith("("):
        return texts[0]
    return f"({', '.join(texts)})"
