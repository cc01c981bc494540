"""What is known about some symbols, and the simplifications that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import inf, isfinite
from typing import Any

from opweave.core.symbolic.algebra import (
    Polynomial,
    add,
    apply,
    collect,
    difference,
    divide,
    expand,
    is_integer_comparison,
    multiply,
    split_constant,
)
from opweave.core.symbolic.expr import Expr, Number, Symbol, Term, fold, free_symbols, kind_of

Interval = tuple[Number, Number]

_ANYTHING: Interval = (-inf, inf)
# How many nested max, min and floordiv atoms a proof may open, and how many terms it may look at
# in all. Without the second, its cost would grow as a power of the length of the question.
_PROOF_DEPTH, _PROOF_TERMS = 3, 400
# Longer sums, and clamps with more cases, are left as they are.
_MOST_REWRITTEN = 8


def _product(left: Interval, right: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in left for b in right]
    return min(corners), max(corners)


def _quotient(dividend: Interval, divisor: Interval) -> Interval:
    (low, high), (smallest, largest) = dividend, divisor
    if smallest < 0 or largest < 1:
        return _ANYTHING

    def floordiv(a: Number, b: Number) -> Number:
        return a if not isfinite(a) else a // b if isfinite(b) else -(a < 0)

    corners = [floordiv(a, b) for a in (low, high) for b in (max(smallest, 1), largest)]
    return min(corners), max(corners)


def _extreme(op: str, args: Sequence[Term]) -> Term:
    return args[0] if len(args) == 1 else apply(op, *args)


def _cases(op: str, term: Term) -> list[Term]:
    """Terms whose max, or min, is `term`: `max(a, b) - min(c, d)` is the max of four."""
    sums: list[Polynomial] = [{}]
    for monomial, coefficient in expand(term).items():
        parts = [{monomial: 1}]
        is_extreme = len(monomial) == 1 and monomial[0].op in ("max", "min")
        if is_extreme and (monomial[0].op == op) == (coefficient > 0):
            parts = list(map(expand, monomial[0].args))
        sums = [add(total, part, coefficient) for total in sums for part in parts]
        if len(sums) > _MOST_REWRITTEN:
            return [term]
    return list(map(collect, sums))


class Facts:
    """Ranges, true conditions and substitutions. It may miss a consequence, but is never wrong."""

    def __init__(self) -> None:
        self.replacements: dict[Symbol, Term] = {}
        self._ranges: dict[Term, Interval] = {}  # keyed by polynomials with no constant term
        self._truths: dict[Expr, bool] = {}
        self._simplified: dict[Expr, Term] = {}
        self._bounds: dict[Expr, Interval] = {}
        # What shortened sums were, so that the pieces of a size still add up to it.
        self._longer: dict[Term, Polynomial] = {}
        self._terms_left = 0  # for the proof that is under way

    def bounds(self, term: Term) -> Interval:
        """The least and greatest value that `term` may have; either may be infinite."""
        if not isinstance(term, Expr):
            return term, term
        if term.kind is not int:
            return _ANYTHING
        if term not in self._bounds:
            variable, constant = split_constant(expand(term))
            least, most = self._ranges.get(collect(variable), _ANYTHING)
            low, high = self._derive_bounds(term)
            self._bounds[term] = max(low, least + constant), min(high, most + constant)
        return self._bounds[term]

    def _derive_bounds(self, node: Expr) -> Interval:
        parts = [self.bounds(arg) for arg in node.args]
        lows, highs = [low for low, _ in parts], [high for _, high in parts]
        match node.op:
            case "add":
                return sum(lows), sum(highs)
            case "mul":
                result = parts[0]
                for part in parts[1:]:
                    result = _product(result, part)
                return result
            case "max":
                return max(lows), max(highs)
            case "min":
                return min(lows), min(highs)
            case "floordiv":
                return _quotient(*parts)
            case "mod" if lows[1] >= 0:
                return 0, min(highs[1] - 1, highs[0] if lows[0] >= 0 else inf)
            case "pow" if lows[0] >= 0:
                return min(lows[0], 1), inf
            case "ite":
                return min(lows[1:]), max(highs[1:])
        return _ANYTHING

    def _nonnegative(self, polynomial: Polynomial, depth: int = _PROOF_DEPTH) -> bool:
        low, high = self.bounds(collect(polynomial))
        if low >= 0 or high < 0:
            return low >= 0
        if self._grows_from_nonnegative(polynomial):
            return True
        self._terms_left -= len(polynomial)
        for monomial, coefficient in polynomial.items():
            if depth and self._terms_left > 0 and len(monomial) == 1 and monomial[0].args:
                rest = add(polynomial, {monomial: coefficient}, -1)
                if self._nonnegative_by_cases(rest, coefficient, monomial[0], depth - 1):
                    return True
        return False

    def _grows_from_nonnegative(self, polynomial: Polynomial) -> bool:
        """Measure each atom from its lower bound, which shows `a*b >= a` when `b >= 1`."""
        shifted: Polynomial = {}
        for monomial, coefficient in polynomial.items():
            product: Polynomial = {(): coefficient}
            for atom in monomial:
                low = self.bounds(atom)[0]
                if low == -inf:
                    return False
                product = multiply(product, add({(atom,): 1}, expand(low)))
            shifted = add(shifted, product)
        return all(coefficient >= 0 for coefficient in shifted.values())

    def _nonnegative_by_cases(self, rest: Polynomial, scale: int, atom: Expr, depth: int) -> bool:
        """Whether `rest + scale * atom >= 0` follows from the atom's definition."""
        if atom.op in ("max", "min"):
            cases = (self._nonnegative(add(rest, expand(arg), scale), depth) for arg in atom.args)
            return any(cases) if (atom.op == "max") == (scale > 0) else all(cases)
        if atom.op == "floordiv" and isinstance(step := atom.args[1], int):
            # step * atom lies between dividend - (step - 1) and dividend, and an integer is
            # nonnegative as soon as step times it exceeds -step.
            slack = (step - 1) * (1 - max(scale, 0))
            scaled = add(add(expand(slack), rest, step), expand(atom.args[0]), scale)
            return self._nonnegative(scaled, depth)
        if atom.op == "mod" and scale < 0 and self.bounds(atom.args[1])[0] > 0:
            return self._nonnegative(add(rest, difference(atom.args[1], 1), scale), depth)
        return False

    def _at_least(self, left: Term, right: Term, margin: int = 0) -> bool:
        self._terms_left = _PROOF_TERMS
        return self._nonnegative(add(difference(left, right), expand(-margin)))

    def simplify(self, term: Term) -> Term:
        """An equal term that uses what is known; a plain number if that fixes its value."""
        return fold(term, self._simplify_symbol, self._simplify_node, self._simplified)

    def _simplify_symbol(self, symbol: Symbol) -> Term:
        if symbol in self.replacements:
            return self.simplify(self.replacements[symbol])
        return self._refine(symbol)

    def _simplify_node(self, node: Expr, args: list[Term]) -> Term:
        term = node if tuple(args) == node.args else apply(node.op, *args)
        return self._refine(term) if isinstance(term, Expr) else term

    def _refine(self, node: Expr) -> Term:
        if node.kind is bool:
            return self._truths[node] if node in self._truths else self._decide(node)
        if node.kind is float:
            return node
        low, high = self.bounds(node)
        if low == high:
            return low
        if node.op in ("max", "min"):
            return self._clamped(node) if len(node.args) <= _MOST_REWRITTEN else node
        if node.op in ("floordiv", "mod"):
            dividend, divisor = node.args
            if self._at_least(dividend, 0) and self._at_least(divisor, dividend, 1):
                return dividend if node.op == "mod" else 0
        if node.op == "trunc" and isinstance(ratio := node.args[0], Expr):
            parts = ratio.args
            if ratio.op == "truediv" and all(self.bounds(part)[0] >= 0 for part in parts):
                return apply("floor", ratio)
        if node.op == "add" and (shorter := self._shortened(node)) is not node:
            return self.simplify(shorter)
        return self._undo_exact_division(node) if node.op in ("add", "mul") else node

    def _clamped(self, node: Expr) -> Term:
        """A max or min, without those inside it if that makes it no longer.

        A size that each layer slices again then stays as short as after the first.
        """
        kept = self._undominated(node.op, node.args)
        cases = [case for arg in kept for case in _cases(node.op, arg)]
        if len(kept) < len(cases) <= _MOST_REWRITTEN:
            opened = self._undominated(node.op, list(dict.fromkeys(cases)))
            if len(opened) <= len(kept):
                return self.simplify(_extreme(node.op, opened))
        return _extreme(node.op, kept)

    def _undominated(self, op: str, args: Sequence[Term]) -> list[Term]:
        kept = list(args)
        for arg in args:
            others = [each for each in kept if each != arg]
            rivals = [*others, apply(op, *others)] if len(others) > 1 else others
            if any(self._at_least(*((x, arg) if op == "max" else (arg, x))) for x in rivals):
                kept = others
        return kept

    def _shortened(self, node: Expr) -> Term:
        """A sum with fewer terms, if another form of a max or min in it cancels some.

        So `a - min(a, 1)`, which is what a slice leaves of a size, becomes `max(a - 1, 0)`.
        """
        polynomial = expand(node)
        count = len(split_constant(polynomial)[0])
        for monomial, coefficient in polynomial.items() if 1 < count <= _MOST_REWRITTEN else ():
            rest = add(polynomial, {monomial: coefficient}, -1)
            for form in self._other_forms(monomial[0]) if len(monomial) == 1 else ():
                variable, constant = split_constant(total := add(rest, form, coefficient))
                if len(variable) >= count:
                    continue
                atom = collect(variable)
                if isinstance(atom, Expr) and atom.op in ("max", "min"):
                    short = apply(atom.op, *[apply("add", x, constant) for x in atom.args])
                    self._longer.setdefault(self.simplify(short), polynomial)
                    return short
                if form is self._longer.get(monomial[0]) or len(variable) == 1:
                    return collect(total)
        return node

    def _other_forms(self, atom: Expr) -> Iterator[Polynomial]:
        """`max(a, b)` is `b + max(a - b, 0)` and `a - min(a - b, 0)`, and likewise for `min`."""
        if atom in self._longer:
            yield self._longer[atom]
        if atom.op == "mod" and isinstance(step := atom.args[1], int):
            # `-a % 4` is `4*((a + 3)//4) - a`, so a padded size is one term, with its factor.
            for size in (apply("mul", -1, atom.args[0]), *atom.args[: step == 2]):
                if self.bounds(size)[0] >= 0:
                    steps = self.simplify(apply("floordiv", apply("add", size, step - 1), step))
                    yield difference(apply("mul", step, steps), size)
        if atom.op in ("max", "min") and len(atom.args) <= _MOST_REWRITTEN:
            opposite = "min" if atom.op == "max" else "max"
            halves = _extreme(atom.op, atom.args[:-1]), atom.args[-1]
            for a, b in halves, halves[::-1]:
                gap = apply("sub", a, b)
                yield add(expand(b), expand(self.simplify(apply(atom.op, gap, 0))))
                yield add(expand(a), expand(self.simplify(apply(opposite, gap, 0))), -1)

    def _undo_exact_division(self, node: Expr) -> Term:
        """`b * (a // b)` is `a` once `a % b == 0` is known, as after a reshape."""
        polynomial = expand(node)
        for atom in [a for monomial in polynomial for a in monomial if a.op == "floordiv"]:
            dividend, divisor = atom.args
            if (whole := self._multiple(dividend, divisor)) is not None:
                quotient, rest = divide(polynomial, multiply({(atom,): 1}, expand(divisor)))
                if quotient:
                    return self.simplify(collect(add(rest, multiply(quotient, expand(whole)))))
        return node

    def _multiple(self, dividend: Term, divisor: Term) -> Term | None:
        """`divisor * (dividend // divisor)`, if an exact division rounds down or up to it."""
        if self.bounds(apply("mod", dividend, divisor)) == (0, 0):
            return dividend
        if isinstance(divisor, int):
            size = apply("sub", dividend, divisor - 1)
            rests = (apply("mod", apply("mul", sign, size), divisor) for sign in (1, -1))
            if any(self.bounds(each) == (0, 0) for each in rests):
                return size
        return None

    def _decide(self, node: Expr) -> Term:
        if not is_integer_comparison(node):
            return node
        left, right = node.args[::-1] if node.op == "le" else node.args
        if node.op in ("ge", "le"):
            if self._at_least(left, right):
                return True
            return False if self._at_least(right, left, 1) else node
        if self._at_least(left, right, 1) or self._at_least(right, left, 1):
            return node.op == "ne"
        if self._at_least(left, right) and self._at_least(right, left):
            return node.op == "eq"
        return self._unclamped(node)

    def _unclamped(self, equation: Expr) -> Term:
        """`a == min(a, b)`, which a slice of a table gives rise to, is `a <= b`."""
        gap = collect(difference(*equation.args))
        for op, order in ("max", "le"), ("min", "ge"):
            if len(cases := _cases(op, gap)) == 2 and 0 in cases:
                is_zero = apply(order, cases[cases[0] == 0], 0)
                return self.simplify(is_zero if equation.op == "eq" else apply("not", is_zero))
        return equation

    def restrict(self, term: Term, low: Number, high: Number) -> None:
        """Learn that `low <= term <= high`."""
        variable, constant = split_constant(expand(term))
        if not variable:
            return
        key = collect(variable)
        least, most = self._ranges.get(key, _ANYTHING)
        least, most = max(least, low - constant), min(most, high - constant)
        self._ranges[key] = least, most
        self._ranges[apply("mul", -1, key)] = -most, -least
        self._forget_conclusions()

    def learn(self, condition: Term, may_replace: Callable[[Symbol, Term], bool]) -> None:
        """Take a simplified condition as true."""
        if not isinstance(condition, Expr):
            return
        self._record(condition)
        if condition.op == "and":
            for part in condition.args:
                self.learn(self.simplify(part), may_replace)
        elif is_integer_comparison(condition):
            gap = collect(difference(*condition.args))
            if condition.op == "ne":
                self._exclude_zero(gap)
            else:
                low, high = {"eq": (0, 0), "ge": (0, inf), "le": (-inf, 0)}[condition.op]
                self.restrict(gap, low, high)
                self._bound_terms(expand(gap), low, high)
            if self.bounds(gap) == (0, 0):
                self._solve(expand(gap), may_replace)
        elif condition.op == "eq":
            symbol, value = condition.args
            # Equality with zero leaves a float's sign open.
            if isinstance(symbol, Symbol) and type(value) is symbol.kind is float and value:
                self._replace(symbol, value)

    def _bound_terms(self, total: Polynomial, low: Number, high: Number) -> None:
        """Neither of two sizes is more than their sum can be."""
        variable = split_constant(total)[0]
        for monomial, sign in variable.items() if 1 < len(variable) <= _MOST_REWRITTEN else ():
            if len(monomial) == 1 and sign in (1, -1):
                least, most = self.bounds(collect(add(total, {monomial: sign}, -1)))
                term = collect({monomial: sign})
                before = self.bounds(term)
                if low - most > before[0] or high - least < before[1]:
                    self.restrict(term, low - most, high - least)

    def _record(self, condition: Expr) -> None:
        opposite: Any = apply("not", condition)
        self._truths[condition] = True
        self._truths[opposite] = False
        self._forget_conclusions()

    def _exclude_zero(self, term: Term) -> None:
        low, high = self.bounds(term)
        if low == 0:
            self.restrict(term, 1, inf)
        elif high == 0:
            self.restrict(term, -inf, -1)
        if isinstance(term, Expr) and term.op == "mul":
            for factor in term.args:
                self._exclude_zero(factor)

    def _solve(self, zero: Polynomial, may_replace: Callable[[Symbol, Term], bool]) -> None:
        """Eliminate one symbol, the last by name that can be isolated."""
        for symbol in sorted(free_symbols(collect(zero)), key=lambda s: s.key, reverse=True):
            coefficient = zero.get((symbol,))
            if coefficient in (1, -1):
                value = collect(add({(symbol,): 1}, zero, -coefficient))
                if symbol not in free_symbols(value) and may_replace(symbol, value):
                    self._replace(symbol, value)
                    return

    def _replace(self, symbol: Symbol, value: Term) -> None:
        """Substitute from now on, and restate what was known about the symbol."""

        def restate(term: Term) -> Term:
            return fold(
                term, lambda s: value if s == symbol else s, lambda n, args: apply(n.op, *args)
            )

        self.replacements[symbol] = value
        if kind_of(value) is int:
            for term, interval in list(self._ranges.items()):
                if symbol in free_symbols(term):
                    self._ranges.pop(term)
                    self.restrict(restate(term), *interval)
        for condition, holds in list(self._truths.items()):
            if symbol in condition.free_symbols:
                del self._truths[condition]
                if holds and isinstance(restated := restate(condition), Expr):
                    self._record(restated)
        self._forget_conclusions()

    def _forget_conclusions(self) -> None:
        self._simplified = {}
        self._bounds = {}
