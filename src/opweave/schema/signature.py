"""The run-time view of a schema, which PyTorch's operators offer as `_schema`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from opweave.schema.arguments import Argument, Return
from opweave.schema.defaults import ENUM_CODES, ESCAPES
from opweave.schema.errors import SchemaError
from opweave.schema.model import FunctionSchema, join_returns
from opweave.schema.types import Annotation, BaseType, ListType, Type, annotated

_ESCAPED = str.maketrans(
    {character: "\\" + letter for letter, character in ESCAPES.items()}
    | {character: "\\" + character for character in "\\'\""}
)


class AliasInfo:
    """The alias sets that a value is in before and after the call."""

    __slots__ = ("is_write", "before_set", "after_set")

    def __init__(self, is_write: bool, before_set: set[str], after_set: set[str]) -> None:
        self.is_write = is_write
        self.before_set = before_set
        self.after_set = after_set


class Parameter:
    """An argument or a return of a `Signature`. `N` is the size of a sized list."""

    def __init__(
        self, declared: Argument | Return, kwarg_only: bool, fresh_aliases: Iterator[str]
    ) -> None:
        self.declared = declared
        self.name = declared.name or ""
        self.type = self.real_type = declared.type
        self.kwarg_only = kwarg_only
        self.is_write = declared.is_write
        self.is_out = kwarg_only and declared.is_write
        self.default_value = declared.default_value if isinstance(declared, Argument) else None
        list_type = declared.type.is_list_like()
        self.N = list_type.size if list_type else None
        self.alias_info: AliasInfo | None = None
        self._mark: str | None = None
        if declared.annotation is not None:
            self._read_annotation(declared.annotation, fresh_aliases)

    def _read_annotation(self, annotation: Annotation, fresh_aliases: Iterator[str]) -> None:
        before = set(annotation.alias_set)
        after = set(annotation.alias_set_after or before)
        if not before:
            alias = next(fresh_aliases)
            before, self._mark = {alias}, f"({alias}! -> )"
        if self.type.is_list_like() and not annotation.on_container:
            # The sets belong to the elements, and this record describes the list.
            before, after = set(), set()
        self.alias_info = AliasInfo(annotation.is_write, before, after)

    def has_default_value(self) -> bool:
        return isinstance(self.declared, Argument) and self.declared.default is not None

    def __str__(self) -> str:
        text = annotated(self.type, self.declared.annotation, self._mark)
        if self.name:
            text += f" {self.name}"
        if self.has_default_value():
            text += f"={_format_value(self.default_value, self.type)}"
        return text

    __repr__ = __str__


class Signature:
    """A schema in its namespace. It prints as PyTorch would; `declared` keeps the original."""

    def __init__(self, namespace: str, schema: FunctionSchema) -> None:
        if schema.namespace not in (None, namespace):
            raise SchemaError(f"expected a schema in the namespace {namespace!r}, found {schema}")
        self.declared = schema
        self.name = f"{namespace}::{schema.name.name}"
        self.overload_name = schema.name.overload_name
        self.is_mutable = schema.is_mutable
        fresh_aliases = map("${}".format, itertools.count())
        positional_count = len(schema.arguments.flat_positional)
        self.arguments = [
            Parameter(argument, index >= positional_count, fresh_aliases)
            for index, argument in enumerate(schema.arguments.flat_all)
        ]
        self.returns = [Parameter(result, False, fresh_aliases) for result in schema.returns]

    def __str__(self) -> str:
        name = f"{self.name}.{self.overload_name}" if self.overload_name else self.name
        arguments = [str(argument) for argument in self.arguments]
        positional_count = len(self.declared.arguments.flat_positional)
        if positional_count < len(arguments):
            arguments.insert(positional_count, "*")
        return f"{name}({', '.join(arguments)}) -> {join_returns([*map(str, self.returns)])}"

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Signature) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.name, self.overload_name))


def _format_value(value: Any, type_: Type) -> str:
    innermost = type_.innermost()
    if isinstance(value, list):
        repeats = len(value) > 1 and len(set(value)) == 1
        if repeats and type_ == ListType(BaseType("int"), len(value)):
            return str(value[0])
        return f"[{', '.join(_format_value(item, innermost) for item in value)}]"
    if isinstance(value, str):
        codes = ENUM_CODES.get(str(innermost))
        return str(codes[value]) if codes else f'"{value.translate(_ESCAPED)}"'
    if isinstance(value, float):
        return f"{value:.0f}." if value.is_integer() and abs(value) < 1e10 else f"{value:.17g}"
    return str(value)
