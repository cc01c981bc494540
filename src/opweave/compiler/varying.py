"""Numbers that differ between calls, and that planning can treat as plain ones.

A `Varying` acts as its value in the call that is being planned, and remembers its formula. Each
comparison is noted. Wherever the comparisons come out the same, planning would have taken the same
path, so the plan serves there too once its formulas are evaluated. Whatever takes the bare value,
as `int` and `range` do, ties the plan to that value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from math import gcd
from typing import Any

import numpy as np

from opweave.capture.guards import Check, Guards, Source
from opweave.core.symbolic import OPERATIONS, Expr, ShapeEnv, Symbol, Symbolic, evaluate, fold
from opweave.core.symbolic.algebra import apply, collect, expand
from opweave.core.symbolic.expr import COMPARISONS

# A table of steps gets its numbers as float64.
_LARGEST = 1 << 53


class Numbers:
    """The `values` of a plan's `Varying` numbers in one call, by slot, and those of its symbols."""

    __slots__ = ("symbols", "values", "_array")

    def __init__(self, symbols: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        self.symbols, self.values, self._array = symbols, values, np.array(values, np.float64)


def _arithmetic(op: str, reflected: bool = False) -> Callable[[Varying, Any], Any]:
    def method(self: Varying, other: Any) -> Any:
        return self.owner.compute(op, *((other, self) if reflected else (self, other)))

    return method


def _comparison(op: str) -> Callable[[Varying, Any], Any]:
    def method(self: Varying, other: Any) -> Any:
        if not isinstance(other, int | float | Varying):
            return self.pinned() == other if isinstance(other, np.number) else NotImplemented
        return self.owner.compare(op, self, other)

    return method


class Varying:
    """An int, or a float that can only be passed on."""

    __slots__ = ("value", "term", "slot", "owner")
    __array_ufunc__ = None

    def __init__(self, value: Any, term: Expr, slot: int, owner: Variation) -> None:
        self.value, self.term, self.slot, self.owner = value, term, slot, owner

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", True)
    __truediv__, __rtruediv__ = _arithmetic("truediv"), _arithmetic("truediv", True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))

    def __eq__(self, other: Any) -> Any:
        # A finished plan's numbers must not pass for others in some cache.
        return self is other or (self.owner.is_open and _equal(self, other))

    def __hash__(self) -> int:
        return hash(self.value)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return -1 * self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def pinned(self) -> Any:
        """The value, which the plan then needs in every call."""
        return self.owner.pin(self.term, self.value)

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __repr__(self) -> str:
        return repr(self.term)

    def factored(self) -> tuple[int, Any]:
        """The largest int that divides the formula, and the quotient."""
        polynomial = expand(self.term)
        factor = gcd(*polynomial.values())
        rest = collect({monomial: each // factor for monomial, each in polynomial.items()})
        return factor, self.owner.number(rest, self.value // factor)


_equal = _comparison("eq")


class Variation(ShapeEnv):
    """The `Varying` numbers of one plan, and what planning has asked about them.

    Operators' rules see them as this environment's symbolic numbers.
    """

    def __init__(self, bindings: Mapping[Symbol, Any]) -> None:
        super().__init__()
        self.hints.update(bindings)
        self.is_open = True
        self._numbers: dict[Expr, Varying] = {}
        self._results: dict[tuple[Any, ...], Any] = {}
        # In the order of asking: an operation or test and its terms, or a term, and the outcome.
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._reduced: dict[Expr, Any] = {}

    def of(self, term: Any) -> Any:
        """A term as planning sees it. A size of 0 or 1 changes too much to be left open."""

        def symbol(each: Symbol) -> Any:
            value = evaluate(each, self.hints)
            return self.pin(each, value) if each.kind is int and value in (0, 1) else each

        term = fold(term, symbol, lambda node, args: apply(node.op, *args), self._reduced)
        if not isinstance(term, Expr):
            return term
        value = evaluate(term, self.hints)
        if term.kind is bool or (term.kind is int and value in (0, 1)):
            return self.pin(term, value)
        return self.number(term, value)

    def number(self, term: Any, value: Any) -> Any:
        if not isinstance(term, Expr):
            return term
        if term.kind is int and abs(value) >= _LARGEST:
            return self.pin(term, value)
        if term not in self._numbers:
            self._numbers[term] = Varying(value, term, len(self._numbers), self)
        return self._numbers[term]

    def _parts(self, number: Any) -> tuple[Any, Any]:
        if type(number) is not Varying:
            return number, number
        if number.owner is not self or not self.is_open:
            raise TypeError(f"{number} belongs to a plan that is finished")
        return number.term, number.value

    def pin(self, term: Expr, value: Any) -> Any:
        if not self.is_open:
            raise TypeError(f"{term} belongs to a plan that is finished")
        self._answers[term,] = value
        return value

    def compute(self, op: str, left: Any, right: Any) -> Any:
        (a, x), (b, y) = self._parts(left), self._parts(right)
        if op == "truediv" or not (isinstance(x, int) and isinstance(y, int)):
            if not (
                isinstance(x, int | float | np.number) and isinstance(y, int | float | np.number)
            ):
                return NotImplemented
            return OPERATIONS[op](*[n.pinned() if type(n) is Varying else n for n in (left, right)])
        if (
            op in ("floordiv", "mod")
            and type(right) is Varying
            and 0 <= x < y
            and 0 <= left < right
        ):
            return left if op == "mod" else 0  # a stride, split along axes that it does not reach
        if (found := self._results.get((op, a, b))) is None:
            a, b = (each if isinstance(each, Expr) else int(each) for each in (a, b))
            found = self._results[op, a, b] = self.number(apply(op, a, b), OPERATIONS[op](x, y))
        return found

    def compare(self, op: str, left: Any, right: Any) -> bool:
        (a, x), (b, y) = self._parts(left), self._parts(right)
        if (found := self._answers.get((op, a, b))) is None:
            found = self._answers[op, a, b] = OPERATIONS[op](x, y)
        return bool(found)

    def ask(self, test: Callable[..., bool], *numbers: Any) -> bool:
        """What a function says of the numbers' values. It is asked again in each call."""
        terms, values = zip(*map(self._parts, numbers), strict=True)
        answer = self._answers[test, *terms] = test(*values)
        return answer

    def finish(self) -> Check:
        """Its `run` takes the symbols' values. Where the plan serves, it gives those by slot."""
        self.is_open, guards = False, Guards({})
        for position, symbol in enumerate(self.hints):
            guards.match(f"values[{position}]", symbol, symbol.name)
        # Nobody reads the descriptions, and a term's text can be far longer than its formula.
        for question, answer in self._answers.items():
            if callable(question[0]):
                arguments = ", ".join(map(guards.formula, question[1:]))
                test = f"{guards.constant(question[0])}({arguments}) is {answer}"
                guards.require(test, "a test is as planned")
            elif len(question) == 1:
                guards.equal(Source(guards.formula(question[0]), "a number"), answer)
            else:
                op, a, b = question
                test = f"({guards.formula(a)} {COMPARISONS[op]} {guards.formula(b)}) is {answer}"
                guards.require(test, "a comparison is as planned")
        guards.assumptions(self)
        names = [guards.formula(term) for term in self._numbers]
        for name, term in zip(names, self._numbers, strict=True):
            if term.kind is int:
                guards.require(f"{-_LARGEST} < {name} < {_LARGEST}", "a number is not huge")
        return guards.finish(names)


def as_symbolic(number: Any) -> Any:
    """A number in the form that operators' rules take."""
    return number.owner.wrap(number.term) if type(number) is Varying else number


def as_planned(number: Any) -> Any:
    """The inverse of `as_symbolic`."""
    if not isinstance(number, Symbolic):
        return number
    variation = number.node.shape_env
    assert isinstance(variation, Variation)
    return variation.of(number.node.expr)
