"""The symbols of one trace, and the assumptions made about them."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Mapping
from math import inf
from types import FrameType
from typing import Any

from opweave.core.symbolic.algebra import apply
from opweave.core.symbolic.expr import Expr, Number, Symbol, Term, evaluate, free_symbols
from opweave.core.symbolic.facts import Facts, Interval
from opweave.core.symbolic.values import SymFloat, SymInt, SymNode, term_of, wrap


class GuardOnDataDependentSymNode(RuntimeError):
    """A decision needs a value that is only known when the program runs."""


class Guard:
    """A condition that a trace relies on, and the line of the user's code that asked."""

    __slots__ = ("expr", "filename", "lineno")

    def __init__(self, expr: Expr, filename: str, lineno: int) -> None:
        self.expr = expr
        self.filename = filename
        self.lineno = lineno

    def __repr__(self) -> str:
        return f"{self.expr} ({self.filename}:{self.lineno})"


def user_location() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] != "opweave":
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "<unknown>", 0


class ShapeEnv:
    """Creates symbolic numbers and records what a trace assumes about them.

    A backed symbol has a hint, its value in the example being traced. A question that the known
    bounds leave open is answered by the hints, and the answer joins `guards`. Conditions assumed
    about unbacked symbols join `runtime_asserts`. Each entry may rely on those before it.
    """

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.hints: dict[Symbol, Number] = {}
        self.declared_ranges: dict[Symbol, Interval] = {}
        self.guards: list[Guard] = []
        self.runtime_asserts: list[Guard] = []
        # An interpreter of the user's bytecode sets this, since the user has no frame then.
        self.location: tuple[str, int] | None = None
        # Whether a result must be a view exactly when it would be one in an eager call. That
        # costs guards, such as on a size being 1.
        self.exact_layouts = False
        # Whether `cond` takes just one branch where the hints decide its predicate.
        self.decides_branches = False
        # The results of operations on integers, until more becomes known.
        self.computed: dict[tuple[str, Term, Term], Any] = {}
        self._facts = Facts()
        self._counters = {prefix: itertools.count() for prefix in "suf"}

    def __deepcopy__(self, memo: dict[int, Any]) -> ShapeEnv:
        return self  # A copied tensor's sizes still belong to this trace.

    def create_size(
        self, hint: int, name: str | None = None, min: int | None = 0, max: int | None = None
    ) -> SymInt:
        """A new integer that is `hint` in the example. Hints of 0 and 1 stay symbolic too."""
        return self._create_integer(operator.index(hint), name, min, max)

    def create_unbacked_size(
        self, name: str | None = None, min: int | None = 0, max: int | None = None
    ) -> SymInt:
        """A new integer that depends on a tensor's data, such as the length of `nonzero`."""
        return self._create_integer(None, name, min, max)

    def create_float(self, hint: float | None = None, name: str | None = None) -> SymFloat:
        """A new float; unbacked if there is no hint."""
        symbol = self._declare(name, "f", float, None if hint is None else float(hint))
        return SymFloat(SymNode(symbol, self))

    def _create_integer(
        self, hint: int | None, name: str | None, least: int | None, most: int | None
    ) -> SymInt:
        low = -inf if least is None else operator.index(least)
        high = inf if most is None else operator.index(most)
        if low > high:
            raise ValueError(f"the range [{low}, {high}] is empty")
        if hint is not None and not low <= hint <= high:
            raise ValueError(f"the example size {hint} is outside the range [{low}, {high}]")
        symbol = self._declare(name, "u" if hint is None else "s", int, hint)
        self.declared_ranges[symbol] = low, high
        self._facts.restrict(symbol, low, high)
        return SymInt(SymNode(symbol, self))

    def _declare(self, name: str | None, prefix: str, kind: type, hint: Number | None) -> Symbol:
        if name is None:
            names = (f"{prefix}{index}" for index in self._counters[prefix])
            name = next(name for name in names if name not in self.symbols)
        elif name in self.symbols:
            raise ValueError(f"there is already a symbol named {name!r}")
        symbol = self.symbols[name] = Symbol(name, kind)
        if hint is not None:
            self.hints[symbol] = hint
        return symbol

    @property
    def replacements(self) -> Mapping[Symbol, Term]:
        """The symbols that equalities have eliminated, with their values."""
        return self._facts.replacements

    def simplify(self, term: Term) -> Term:
        return self._facts.simplify(term)

    def wrap(self, term: Term) -> Any:
        """A term as a `SymInt`, `SymFloat` or `SymBool`, or as a plain number if it is fixed."""
        return wrap(term, self)

    def bounds(self, value: Any) -> Interval:
        """The least and greatest possible value of an integer; either may be infinite."""
        return self._facts.bounds(self.simplify(term_of(value)))

    def hint(self, term: Term) -> Any:
        """The value in the example, or None if it depends on an unbacked symbol."""
        return evaluate(term, self.hints) if self._is_backed(term) else None

    def _is_backed(self, term: Term) -> bool:
        return all(symbol in self.hints for symbol in free_symbols(term))

    def evaluate(self, expr: Any, bindings: Mapping[Any, Number]) -> Any:
        """The value of a term or symbolic number, given its symbols by `Symbol` or by name."""
        return evaluate(term_of(expr), bindings)

    def failed_guard(self, bindings: Mapping[Any, Number]) -> Guard | None:
        """The first declared range or guard that these values of the backed symbols break."""
        for symbol, (low, high) in self.declared_ranges.items():
            if symbol in self.hints and not low <= (value := evaluate(symbol, bindings)) <= high:
                broken = ("ge", (symbol, low)) if value < low else ("le", (symbol, high))
                return Guard(Expr(*broken, bool), "<declared range>", 0)
        for guard in self.guards:
            try:
                if not evaluate(guard.expr, bindings):
                    return guard
            except (ArithmeticError, ValueError):  # such as the floor of an infinity
                return guard
        return None

    def check_guards(self, bindings: Mapping[Any, Number]) -> bool:
        """Whether the trace is valid for these values of the backed symbols."""
        return self.failed_guard(bindings) is None

    def specialize(self, term: Term) -> Any:
        """The plain value of a term, recording a guard unless it is already known."""
        term = self.simplify(term)
        if not isinstance(term, Expr):
            return term
        value = self.hint(term)
        if value is None:
            unknown = sorted(s.name for s in term.free_symbols if s not in self.hints)
            filename, lineno = self.location or user_location()
            raise GuardOnDataDependentSymNode(
                f"Could not guard on data-dependent expression {term} at {filename}:{lineno}: "
                f"the value of {', '.join(unknown)} comes from a tensor's data. "
                "If you know the answer, state it first with torch._check."
            )
        if term.kind is bool:
            self.answered(term if value else apply("not", term))
        else:
            condition = apply("eq", term, value) if value == value else apply("ne", term, term)
            self.note_reading(condition)
            self.answered(condition)
        return value

    def note_reading(self, condition: Term) -> None:
        """The next answer is a number's value, which is one of many, and not a yes or a no."""

    def for_text(self, term: Term) -> Term:
        """What to show of a term that is being turned into text."""
        return term

    def hash_of(self, term: Term) -> int:
        raise TypeError("unhashable type: 'SymInt'")  # a hash would fix its value

    def needs_plain_truth(self, frame: FrameType) -> bool:
        """Whether a comparison in this frame must give a `bool`."""
        return False

    def needs_exact_layout(self) -> bool:
        return self.exact_layouts

    def answered(self, condition: Term) -> None:
        """Note the answer that the hints gave to a question."""
        self.assume(condition)

    def assume(self, condition: Term) -> None:
        """Record a simplified condition, which the hints must not contradict, as true."""
        if not isinstance(condition, Expr):
            return
        record = self.guards if self._is_backed(condition) else self.runtime_asserts
        record.append(Guard(condition, *(self.location or user_location())))
        self._facts.learn(condition, self._may_replace)
        self.computed.clear()

    def _may_replace(self, symbol: Symbol, value: Term) -> bool:
        if symbol not in self.hints:
            return True
        return self.hint(value) == self.hints[symbol]
