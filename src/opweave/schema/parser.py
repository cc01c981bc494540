"""Reads the text of a schema.

    schema     = [name "::"] name ["." name] "(" [argument {"," argument}] ")" "->" returns
    argument   = "*" | type name ["=" default]
    returns    = return | "(" [return {"," return}] ")"
    return     = type [name]
    type       = atom [annotation] {"?" | "[" [size] "]" [annotation]}
    atom       = name {"." name} | [name] "(" [type {"," type}] ")"
    annotation = "!" | "(" aliases ["!"] ["->" aliases] ")"

A schema may hold `MAX_LENGTH` characters, and its types may nest `MAX_NESTING` deep.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TypeVar

from opweave.schema.arguments import Argument, Arguments, Return
from opweave.schema.defaults import STRING_PATTERN
from opweave.schema.errors import SchemaError
from opweave.schema.names import BaseOperatorName, OperatorName
from opweave.schema.types import (
    CLASS_PREFIX,
    Annotation,
    BaseType,
    ClassType,
    GenericType,
    ListType,
    OptionalType,
    Type,
)

MAX_LENGTH = 65536
MAX_NESTING = 16

_END = ""
_EXCERPT_RADIUS = 100
_Item = TypeVar("_Item")
_base_type = functools.cache(BaseType)


@functools.cache
def _token_pattern() -> re.Pattern[str]:
    # A default is one token, "=" included: its text is kept, and `defaults` gives it a meaning.
    default = rf"""=\s*+(?:{STRING_PATTERN}|\[(?:{STRING_PATTERN}|[^]["'])*+\]|[^\s,()]*+)"""
    return re.compile(rf"\w+|->|::|{default}|\S", re.ASCII | re.DOTALL)


def parse_parts(text: str) -> tuple[OperatorName, Arguments, tuple[Return, ...], str | None]:
    """The name, arguments, returns and namespace of the schema `text`."""
    if not isinstance(text, str):
        raise TypeError(f"a schema must be a str, not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise SchemaError(f"a schema may hold {MAX_LENGTH} characters, but this has {len(text)}")
    parser = _Parser(text)
    try:
        return parser.schema()
    except SchemaError as error:
        raise SchemaError(_locate(str(error), text, parser.index)) from None


def _locate(problem: str, text: str, token_index: int) -> str:
    starts = [match.start() for match in _token_pattern().finditer(text)]
    position = [*starts, len(text)][token_index]
    first = max(position - _EXCERPT_RADIUS, 0)
    excerpt = text[first : position + _EXCERPT_RADIUS]
    shown = "".join(character if character.isprintable() else " " for character in excerpt)
    caret = " " * (position - first) + "^"
    return f"invalid schema at position {position}: {problem}\n  {shown}\n  {caret}"


class _Parser:
    """Recursive descent over tokens. After an error, `index` is the token to blame."""

    def __init__(self, text: str) -> None:
        self.tokens: list[str] = [*_token_pattern().findall(text), _END]
        self.index = 0

    def unexpected(self, expected: str) -> SchemaError:
        token = self.tokens[self.index]
        return SchemaError(f"expected {expected}, found {repr(token) if token else 'the end'}")

    def accept(self, token: str) -> bool:
        if self.tokens[self.index] != token:
            return False
        self.index += 1
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    def identifier(self, role: str) -> str:
        token = self.tokens[self.index]
        if not (token.isidentifier() and token.isascii()):
            raise self.unexpected(role)
        self.index += 1
        return token

    def build(self, start: int, make: Callable[..., _Item], *fields: object) -> _Item:
        """Call `make`, blaming the token at `start` if the fields break an invariant."""
        try:
            return make(*fields)
        except SchemaError:
            self.index = start
            raise

    def parenthesized(self, item: Callable[[], _Item]) -> list[_Item]:
        self.expect("(")
        if self.accept(")"):
            return []
        items = [item()]
        while self.accept(","):
            items.append(item())
        if not self.accept(")"):
            raise self.unexpected("',' or ')'")
        return items

    def schema(self) -> tuple[OperatorName, Arguments, tuple[Return, ...], str | None]:
        namespace, name = None, self.identifier("the operator's name")
        if self.accept("::"):
            namespace, name = name, self.identifier("the operator's name")
        overload = self.identifier("the overload's name") if self.accept(".") else ""
        operator = self.build(self.index - 1, OperatorName, BaseOperatorName.parse(name), overload)
        arguments = self.arguments()
        self.expect("->")
        several = self.tokens[self.index] == "("
        returns = self.parenthesized(self.result) if several else [self.result()]
        if self.tokens[self.index] != _END:
            raise self.unexpected("the end of the schema")
        return operator, arguments, tuple(returns), namespace

    def arguments(self) -> Arguments:
        start = self.index
        runs: list[list[Argument]] = [[]]

        def item() -> None:
            if len(runs) == 1 and self.accept("*"):
                runs.append([])
            else:
                runs[-1].append(self.argument())

        self.parenthesized(item)
        return self.build(start, Arguments.of, runs[0], runs[1] if len(runs) > 1 else ())

    def argument(self) -> Argument:
        type_, annotation = self.annotated_type()
        name = self.identifier("an argument's name")
        token = self.tokens[self.index]
        if not token.startswith("="):
            return Argument(name, type_, None, annotation)
        argument = Argument(name, type_, token[1:].strip(), annotation)
        self.index += 1
        return argument

    def result(self) -> Return:
        type_, annotation = self.annotated_type()
        named = self.tokens[self.index].isidentifier()
        return Return(self.identifier("a return's name") if named else None, type_, annotation)

    def annotated_type(self, depth: int = 0) -> tuple[Type, Annotation | None]:
        self.check_nesting(depth)
        type_ = self.atom(depth)
        annotation = None
        while (token := self.tokens[self.index]) in ("?", "[", "(", "!"):
            if token in "(!":
                if annotation is not None:
                    raise self.unexpected("one annotation at most")
                annotation = self.annotation(on_container=type_.is_list_like() is not None)
                continue
            depth += 1
            self.check_nesting(depth)
            self.index += 1
            type_ = OptionalType(type_) if token == "?" else self.list_of(type_)
            if token == "[" and annotation is not None and annotation.on_container:
                raise SchemaError("expected the annotation on the elements or the outermost list")
        return type_, annotation

    def check_nesting(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise SchemaError(f"expected a type nested at most {MAX_NESTING} deep")

    def list_of(self, element: Type) -> ListType:
        start, size = self.index, None
        token = self.tokens[start]
        if token.isascii() and token.isdigit() and len(token) < 10:
            size = int(token)
            self.index += 1
        self.expect("]")
        return self.build(start, ListType, element, size)

    def atom(self, depth: int) -> Type:
        start = self.index
        name = "" if self.tokens[start] == "(" else self.identifier("a type")
        if not name or GenericType.is_known(name):
            parameters = self.parenthesized(lambda: self.parameter(depth + 1))
            return self.build(start, GenericType, name, tuple(parameters))
        while self.accept("."):
            name += "." + self.identifier("a class name")
        if name.startswith(CLASS_PREFIX):
            return ClassType(name.removeprefix(CLASS_PREFIX))
        return self.build(start, _base_type, "NoneType" if name == "None" else name)

    def parameter(self, depth: int) -> Type:
        type_, annotation = self.annotated_type(depth)
        if annotation is not None:
            raise SchemaError("expected no annotation inside a tuple or a generic type")
        return type_

    def annotation(self, on_container: bool) -> Annotation:
        if self.accept("!"):
            return Annotation((), True, (), on_container)
        self.expect("(")
        before = self.aliases()
        is_write = self.accept("!")
        after = self.aliases() if self.accept("->") else ()
        self.expect(")")
        return Annotation(before, is_write, after, on_container)

    def aliases(self) -> tuple[str, ...]:
        aliases: list[str] = []
        while not aliases or self.accept("|"):
            aliases.append("*" if self.accept("*") else self.identifier("an alias set"))
        return tuple(aliases)
