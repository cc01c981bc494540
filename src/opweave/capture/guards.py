"""Guards: one function that reads again what a trace read, and checks what it relied on."""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from opweave.capture.errors import is_interrupt
from opweave.capture.script import Script, listed
from opweave.core.symbolic import OPERATIONS, Expr, ShapeEnv, Symbol, Term, fold
from opweave.core.symbolic.expr import COMPARISONS
from opweave.nn.modules.module import Module

_CALLEE = ("fn", "self")
_SIGNS = {"add": "+", "mul": "*", "sub": "-", "floordiv": "//", "mod": "%"} | COMPARISONS


class Source(NamedTuple):
    """Where a value came from: its variable in the guards, and its path for people."""

    name: str
    path: str
    # Reached through a module or a global, and so unlikely to differ between calls.
    is_state: bool = False


# A variable of the guards, and what says how its value differs when one of them fails.
Details = tuple[Source, Callable[[Any], str]]


def brief(value: Any) -> str:
    """A description that runs none of the user's code."""
    if isinstance(value, type) or type(value).__name__ in (
        "function",
        "builtin_function_or_method",
    ):
        return value.__qualname__
    if type(value).__module__.startswith(("builtins", "torch", "opweave.core")):
        return reprlib.repr(value) if not isinstance(value, dict | list | set) else "the same"
    return f"the same {type(value).__name__}"


def _present(keys: Iterable[Any], mapping: Any) -> str:
    return "it has " + ", ".join(sorted(brief(key) for key in keys if key in mapping))


def on_error(script: Script, result: str) -> list[str]:
    """The end of a `try` around guards. One that can't be evaluated does not hold."""
    check = f"if {script.constant(is_interrupt)}(error): raise"
    return ["except Exception as error:", f"    {check}", f"    return {result}"]


class Check(NamedTuple):
    """`run(values)` gives a tuple of what was asked for, or the number of the line that failed.

    `run(values, True)` gives all variables in place of that tuple.
    """

    run: Any
    descriptions: dict[int, str]
    details: dict[int, Details]
    conditions: list[str]
    # For a `Memo`: the text, the variables that are likely to be the same objects in every call,
    # and by line, those that must be different objects.
    lines: list[str]
    lasting: set[str]
    groups: dict[int, list[str]]
    written: list[str]  # what the traced code itself changes

    def failure(self, values: Sequence[Any]) -> str:
        if type(line := self.run(values)) is tuple:
            return "another thread has changed something"
        text = self.descriptions.get(line, "a value that was read has gone")
        if line not in self.details:
            return text
        source, explain = self.details[line]
        reader = Script(self.run.__globals__)
        reader.lines = [*self.lines[:line], f"return {source.name},"]
        found = reader.function("reader", "values")(values)
        return f"{text}: {explain(*found)}" if type(found) is tuple else text


class Guards(Script):
    """Lines come in the order of the trace, so each may rely on those before it."""

    def __init__(self, aliases: dict[str, str]) -> None:
        super().__init__()
        self._aliases = aliases
        self._reads: dict[str, Source] = {}
        self._conditions: dict[str, str] = {}
        self._descriptions: dict[int, str] = {}
        self._details: dict[int, Details] = {}
        # For each mapping: the line that checks for absent keys, and those keys.
        self._absent: dict[str, tuple[int, Source, set[Any]]] = {}
        self._symbols: dict[Expr, Any] = {}
        self._groups: dict[int, list[str]] = {}

    def fixed(self, value: Any, path: str) -> Source:
        return Source(self.constant(value), path, True)

    def read(self, expression: str, path: str, is_state: bool = False) -> Source:
        if expression not in self._reads:
            path = self._aliases.get(path, path)
            self._descriptions[len(self.lines)] = f"{path} exists"
            self._reads[expression] = Source(self.assign(expression), path, is_state)
        return self._reads[expression]

    def require(self, condition: str, description: str, details: Details | None = None) -> None:
        if condition not in self._conditions:
            if details is not None:
                self._details[len(self.lines)] = details
            self._conditions[condition] = self._descriptions[len(self.lines)] = description
            self.lines.append(f"if not ({condition}): return {len(self.lines)}")

    def same(self, source: Source, value: Any) -> None:
        if not self.is_constant(source.name, value):
            # A module's graphs are kept for as long as it lives, so they must not keep it alive.
            is_module = issubclass(type(value), Module)
            name = f"{self.constant(weakref.ref(value))}()" if is_module else self.constant(value)
            self.require(f"{source.name} is {name}", f"{source.path} is {brief(value)}")

    def of_type(self, source: Source, kind: type) -> None:
        condition = f"type({source.name}) is {self.constant(kind)}"
        self.require(condition, f"type({source.path}) is {kind.__qualname__}")

    def equal(self, source: Source, value: Any) -> None:
        name, kind = source.name, type(value)
        if kind in (int, str) or (kind is float and value == value != 0):
            test = f"{name} == {self.literal(value)}"
        elif isinstance(value, frozenset | bytes):
            test = f"{name} == {self.constant(value)}"
        else:  # The text tells -0.0 from 0.0, and takes NaN for NaN.
            test = f"{name} is {self.constant(value)} or repr({name}) == {repr(value)!r}"
        condition = f"type({name}) is {self.constant(kind)} and ({test})"
        self.require(condition, f"{source.path} == {reprlib.repr(value)}")

    def absent(self, mapping: Source, key: Any) -> None:
        """`key` is not in a built-in mapping. One line checks all such keys of it."""
        if mapping.name not in self._absent:
            self._absent[mapping.name] = len(self.lines), mapping, set()
            self.lines.append("")
        self._absent[mapping.name][2].add(key)

    def distinct(self, sources: Iterable[Source], description: str) -> None:
        if len(names := [each.name for each in sources]) > 1:
            line = len(self.lines)
            self.require(f"len(set(map(id, {listed(names)}))) == {len(names)}", description)
            if len(self.lines) > line:
                self._groups[line] = names

    def match(self, expression: str, term: Term, description: str) -> None:
        """A number is `term`. The first sight of a symbol defines it."""
        if isinstance(term, Symbol) and term not in self._symbols:
            self._symbols[term] = self.read(expression, description).name
        else:
            self.require(f"{expression} == {self.formula(term)}", f"{description} == {term}")

    def formula(self, term: Term) -> str:
        """An expression for the value of a term whose symbols are all defined."""

        def spell(node: Expr, operands: list[Any]) -> str:
            parts = [each if isinstance(each, str) else self.literal(each) for each in operands]
            if node.op in _SIGNS:
                return self.assign(f" {_SIGNS[node.op]} ".join(parts))
            return self.assign(f"{self.constant(OPERATIONS[node.op])}({', '.join(parts)})")

        found = fold(term, self._symbols.__getitem__, spell, self._symbols)
        return found if isinstance(found, str) else self.literal(found)

    def assumptions(self, env: ShapeEnv) -> None:
        """What the trace assumed about its symbols."""
        paths = {each.name: each.path for each in self._reads.values()}

        def explained(condition: Any, symbols: Iterable[Symbol]) -> str:
            names = sorted(f"{each} is {paths[self._symbols[each]]}" for each in symbols)
            return f"{condition}, where {', '.join(names)}"

        for symbol, (low, high) in env.declared_ranges.items():
            if symbol in self._symbols and (low > 0 or high != float("inf")):
                condition = f"{self.literal(low)} <= {self.formula(symbol)} <= {self.literal(high)}"
                self.require(condition, explained(f"{low} <= {symbol} <= {high}", [symbol]))
        for guard in env.guards:
            self.require(self.formula(guard.expr), explained(guard.expr, guard.expr.free_symbols))

    def finish(self, wanted: Iterable[str], written: Iterable[str] = ()) -> Check:
        for line, mapping, keys in self._absent.values():
            if len(keys) <= 3:
                test = " or ".join(f"{self.literal(key)} in {mapping.name}" for key in keys)
            else:
                test = f"not {mapping.name}.keys().isdisjoint({self.constant(tuple(keys))})"
            self.lines[line] = f"if {test}: return {line}"
            if len(keys) > 1:
                self._details[line] = mapping, partial(_present, keys)
            names = ", ".join(sorted(map(brief, keys)))
            self._conditions[test] = self._descriptions[line] = f"{mapping.path} lacks {names}"
        lines = [*self.lines, f"return {listed(wanted)}"]
        body = [f"    {line}" for line in (*self.lines, "if shows: return locals()", lines[-1])]
        # The first guard is on line 3.
        self.lines = ["try:", *body, *on_error(self, "error.__traceback__.tb_lineno - 3")]
        conditions = list(self._conditions.values())
        lasting = {
            each.name for each in self._reads.values() if each.is_state or each.path in _CALLEE
        }
        run = self.function("guards", "values, shows=False")
        described = self._descriptions, self._details, conditions
        return Check(run, *described, lines, lasting, self._groups, [*written])
