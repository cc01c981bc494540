"""`Region`: the sizes that meet some conditions, and the search for one of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from math import inf, isfinite

from opweave.core.symbolic.algebra import apply, collect, difference, is_integer_comparison
from opweave.core.symbolic.expr import Expr, Symbol, Term, evaluate, fold, free_symbols
from opweave.core.symbolic.facts import Facts, Interval

Point = dict[Symbol, int]

# A search gives up after splitting its region into this many boxes.
_MOST_BOXES = 48
# A value with at most this many possibilities is worth taking case by case.
_MOST_CASES = 3


def holds(condition: Term, point: Mapping[Symbol, int]) -> bool:
    try:
        return bool(evaluate(condition, point))
    except (ArithmeticError, ValueError):  # such as a division by zero
        return False


def _literals(term: Term) -> set[int]:
    found: set[int] = set()

    def note(node: Expr, _: object) -> None:
        found.update(abs(int(x)) for x in node.args if not isinstance(x, Expr) and isfinite(x))

    fold(term, lambda _: None, note)
    return found


def _extremes(term: Term) -> list[Expr]:
    """The minima and maxima of integers in a term, the innermost first."""
    nodes: dict[Expr, None] = {}
    fold(term, lambda _: None, lambda *_: None, nodes)
    return [each for each in nodes if each.op in ("min", "max") and each.kind is int]


class Region:
    """The integer points within `ranges` where all `conditions` hold.

    Each condition may rely on those before it, such as on a divisor not being zero.
    """

    def __init__(self, ranges: Mapping[Symbol, Interval], *conditions: Term) -> None:
        self.ranges, self.conditions = ranges, conditions
        self._known: list[Facts | None] = []

    def where(self, *conditions: Term) -> Region:
        return Region(self.ranges, *self.conditions, *conditions)

    def __contains__(self, point: Mapping[Symbol, int]) -> bool:
        inside = all(low <= point[symbol] <= high for symbol, (low, high) in self.ranges.items())
        return inside and all(holds(each, point) for each in reversed(self.conditions))

    @property
    def facts(self) -> Facts | None:
        """What follows from the conditions, or None if a contradiction does."""
        if not self._known:
            # The second pass lets each condition use the bounds that later ones give.
            facts = self._learn(self.ranges)
            if facts is not None and (ranges := _bounds(facts, self.ranges)) != self.ranges:
                facts = self._learn(ranges)
            self._known.append(facts)
        return self._known[0]

    def _learn(self, ranges: Mapping[Symbol, Interval]) -> Facts | None:
        facts = Facts()
        for symbol, (low, high) in ranges.items():
            if low > high:
                return None
            facts.restrict(symbol, low, high)
        try:
            for each in self.conditions:
                if (condition := facts.simplify(each)) is False:
                    return None
                facts.learn(condition, lambda symbol, value: True)
        except ZeroDivisionError:  # a condition is undefined throughout, so it holds nowhere
            return None
        return facts

    def search(self, near: Point) -> Point | bool:
        """A point of the region, close to `near`. Else whether it is proved that there is none."""
        if self.facts is None:
            return True
        for point in self._guesses(self.facts, near):
            if point in self:
                return point
        boxes = deque([self._reduced(self.facts)])
        for _ in range(_MOST_BOXES):
            if (facts := (box := boxes.popleft()).facts) is not None:
                ranges = _bounds(facts, box.ranges)
                point = _completed(self.facts, near | _completed(facts, _clamped(near, ranges)))
                if point in self:
                    return point
                boxes += box._halves(facts, ranges)
            if not boxes:
                return True
        return False

    def _reduced(self, facts: Facts) -> Region:
        """The region without the sizes that follow from others, which makes it quicker to split."""
        values = {each: facts.simplify(each) for each in facts.replacements}
        limits = [apply("ge", value, int(self.ranges[each][0])) for each, value in values.items()]
        highs = ((values[each], high) for each, (_, high) in self.ranges.items() if each in values)
        limits += [apply("le", value, int(high)) for value, high in highs if high < inf]
        conditions = (
            fold(each, lambda x: values.get(x, x), lambda node, args: apply(node.op, *args))
            for each in self.conditions
        )
        kept = dict.fromkeys(each for each in (*limits, *conditions) if each is not True)
        ranges = _bounds(facts, self.ranges)
        return Region({each: ranges[each] for each in ranges if each not in values}, *kept)

    def _guesses(self, facts: Facts, near: Point) -> Iterator[Point]:
        """`near` with the sizes of a condition that it breaks changed, singly or together."""
        start = _clamped(near, _bounds(facts, self.ranges))
        yield _completed(facts, start)
        broken = [each for each in self.conditions if not holds(each, start)]
        varied = {x for each in broken for s in free_symbols(each) for x in _roots(facts, s)}
        symbols = sorted(varied, key=lambda each: each.key)
        numbers = {1}.union(*map(_literals, self.conditions[-8:]), *map(_literals, broken)) - {0}
        centres = {start[each] for each in symbols} | numbers
        centres |= {a * b for a in centres for b in numbers if a * b < 2**40}
        centres |= {start[s] // step * step + step for s in symbols for step in numbers}
        values = {centre + step for centre in centres for step in range(-2, 3)}
        values |= {*range(33), *(2**power for power in range(6, 40))}
        origin = min((start[each] for each in symbols), default=0)
        # Sizes of 0 and 1 come last: code often treats them apart, which costs more traces.
        for value in sorted(values, key=lambda each: (each < 2, each < 1, abs(each - origin))):
            for changed in [*([each] for each in symbols), symbols][: len(symbols) ** 2]:
                yield _completed(facts, start | dict.fromkeys(changed, value))

    def _halves(self, facts: Facts, ranges: dict[Symbol, Interval]) -> list[Region]:
        """Two regions that cover this one, or none if it is one point."""
        for order in self._orders(facts):
            # Without their minima and maxima, the conditions are more easily refuted.
            return [Region(ranges, x, *self.conditions) for x in (order, apply("not", order))]
        asked = {
            x for each in self.conditions for s in free_symbols(each) for x in _roots(facts, s)
        }
        if not (free := [each for each in ranges if each in asked]):
            return []
        last = {x for s in free_symbols(self.conditions[-1]) for x in _roots(facts, s)}
        symbol = min(free, key=lambda each: (each not in last, ranges[each][0]))
        low, high = ranges[symbol]
        middle = 2 * low + 1 if high == inf else (low + high) // 2
        halves = (low, middle), (middle + 1, high)
        return [Region(ranges | {symbol: half}, *self.conditions) for half in halves]

    def _orders(self, facts: Facts) -> Iterator[Expr]:
        """The open questions of which argument a minimum or maximum in the conditions takes."""
        for extreme in dict.fromkeys(x for each in self.conditions[::-1] for x in _extremes(each)):
            if isinstance(order := facts.simplify(apply("le", *extreme.args[:2])), Expr):
                yield order

    def implies(self, condition: Term, near: Point) -> bool:
        """Whether `condition` is proved to hold throughout."""
        if condition in self.conditions:
            return True
        return self.where(apply("not", condition)).search(near) is True

    def cases(self) -> list[Region]:
        """Regions that cover this one and know more, such as which factor of a product is 0."""
        if (facts := self.facts) is None:
            return []
        for order in self._orders(facts):
            sides = (Region(self.ranges, x, *self.conditions) for x in (order, apply("not", order)))
            if len(possible := [each for each in sides if each.facts is not None]) < 2:
                return [case for each in possible for case in each.cases()]
        for condition in self.conditions:
            options = [*_alternatives(facts, condition)]
            if options and not any(facts.simplify(each) is True for each in options):
                return [case for each in options for case in self.where(each).cases()]
        return [self]


def _alternatives(facts: Facts, condition: Term) -> Iterator[Term]:
    """Conditions of which one must hold, if `condition` does."""
    if isinstance(condition, Expr) and condition.op == "or":
        yield from condition.args
    elif isinstance(condition, Expr) and is_integer_comparison(condition):
        gap = collect(difference(*condition.args))
        if condition.op == "eq" and isinstance(gap, Expr) and gap.op == "mul":
            yield from (apply("eq", factor, 0) for factor in gap.args if isinstance(factor, Expr))
        elif (bounds := facts.bounds(facts.simplify(gap)))[1] - bounds[0] < _MOST_CASES:
            yield from (apply("eq", gap, n) for n in range(int(bounds[0]), int(bounds[1]) + 1))


def _roots(facts: Facts, symbol: Symbol) -> frozenset[Symbol]:
    """The symbols that `symbol` follows from, which is itself unless an equality is known."""
    return free_symbols(facts.simplify(symbol))


def _bounds(facts: Facts, ranges: Mapping[Symbol, Interval]) -> dict[Symbol, Interval]:
    found = {symbol: facts.bounds(facts.simplify(symbol)) for symbol in ranges}
    return {
        s: (max(ranges[s][0], low), min(ranges[s][1], high)) for s, (low, high) in found.items()
    }


def _clamped(point: Point, ranges: Mapping[Symbol, Interval]) -> Point:
    return {
        symbol: int(min(max(point[symbol], low), high)) for symbol, (low, high) in ranges.items()
    }


def _completed(facts: Facts, point: Point) -> Point:
    """`point` with the sizes that follow from others brought into line."""
    try:
        return point | {each: evaluate(facts.simplify(each), point) for each in facts.replacements}
    except (ArithmeticError, ValueError):
        return point
