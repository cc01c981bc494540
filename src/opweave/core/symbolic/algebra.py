"""The normal form: rewrites that hold for all values of the symbols.

An integer expression is a sum of products, constant last; a product is its coefficient (unless 1)
followed by sorted atoms; an atom is a symbol or any other operation. Float arithmetic is kept as
written, since reordering it would change its rounding.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from opweave.core.symbolic.expr import COMPARISONS, OPERATIONS, Expr, Term, kind_of, sort_key

Monomial = tuple[Expr, ...]
Polynomial = dict[Monomial, int]

_OPPOSITE = {"eq": "ne", "ne": "eq", "ge": "lt", "le": "gt"}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_LARGEST_EXPANDED_POWER = 8


def expand(term: Any) -> Polynomial:
    """The coefficients of an integer expression, by monomial."""
    if not isinstance(term, Expr):
        return {(): term} if term else {}
    if term.op == "add":
        return {monomial: c for arg in term.args for monomial, c in expand(arg).items()}
    if term.op != "mul":
        return {(term,): 1}
    factors: tuple[Any, ...] = term.args
    return {factors: 1} if isinstance(factors[0], Expr) else {factors[1:]: factors[0]}


def collect(polynomial: Polynomial) -> Term:
    """The inverse of `expand`."""
    products: list[Term] = []
    for monomial in sorted(polynomial, key=_monomial_order):
        if coefficient := polynomial[monomial]:
            factors: tuple[Term, ...] = (coefficient, *monomial)
            factors = monomial if coefficient == 1 and monomial else factors
            products.append(factors[0] if len(factors) == 1 else Expr("mul", factors, int))
    if len(products) > 1:
        return Expr("add", tuple(products), int)
    return products[0] if products else 0


def _monomial_order(monomial: Monomial) -> tuple[Any, ...]:
    return -len(monomial), [atom.key for atom in monomial]


def add(left: Polynomial, right: Polynomial, scale: int = 1) -> Polynomial:
    """`left + scale * right`."""
    total = dict(left)
    for monomial, coefficient in right.items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: c for monomial, c in total.items() if c}


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for first, a in left.items():
        for second, b in right.items():
            monomial = tuple(sorted(first + second, key=sort_key))
            product[monomial] = product.get(monomial, 0) + a * b
    return {monomial: c for monomial, c in product.items() if c}


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division: a quotient and a rest with `dividend == quotient * divisor + rest`."""
    leading = min(divisor, key=_monomial_order)
    quotient: Polynomial = {}
    rest: Polynomial = {}
    dividend = dict(dividend)
    while dividend:
        monomial = min(dividend, key=_monomial_order)
        factors = _without(monomial, leading)
        coefficient, inexact = divmod(dividend[monomial], divisor[leading])
        if factors is None or inexact:
            rest[monomial] = dividend.pop(monomial)
        else:
            quotient[factors] = coefficient
            dividend = add(dividend, multiply({factors: coefficient}, divisor), -1)
    return quotient, rest


def split_constant(polynomial: Polynomial) -> tuple[Polynomial, int]:
    return {m: c for m, c in polynomial.items() if m}, polynomial.get((), 0)


def difference(left: Term, right: Term) -> Polynomial:
    return add(expand(left), expand(right), -1)


def _congruent(polynomial: Polynomial, modulus: Term) -> Polynomial:
    """Under `% 7`, `a % 7` is as good as `a`. So a size that was padded to a multiple shows it."""

    def is_multiple(divisor: Term, coefficient: int) -> bool:
        if isinstance(divisor, int) and isinstance(modulus, int):
            return divisor * coefficient % modulus == 0
        return divisor is modulus

    total: Polynomial = {}
    for monomial, coefficient in polynomial.items():
        product: Polynomial = {(): coefficient}
        for atom in monomial:
            is_open = atom.op == "mod" and is_multiple(atom.args[1], coefficient)
            product = multiply(product, expand(atom.args[0] if is_open else atom))
        total = add(total, product)
    return total


def _divmod(op: str, dividend: Term, divisor: Term) -> Term:
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if isinstance(divisor, int) and divisor < 0:
        mirrored = apply(op, apply("mul", -1, dividend), -divisor)
        return mirrored if op == "floordiv" else apply("mul", -1, mirrored)
    if op == "mod":
        dividend = collect(_congruent(expand(dividend), divisor))
    denominator = expand(divisor)
    quotient, rest = divide(expand(dividend), denominator)
    if rest and len(denominator) > 1:
        # Partial division by a sum would only make the expression longer.
        quotient, rest = {}, expand(dividend)
    if isinstance(divisor, int):
        variable, constant = split_constant(rest)
        quotient = add(quotient, expand(constant // divisor))
        rest = add(variable, expand(constant % divisor))
        if not variable:
            return collect(quotient if op == "floordiv" else rest)
    if op == "mod":
        return Expr("mod", (collect(rest), divisor), int) if rest else 0
    return collect(add(quotient, expand(_proper_floordiv(rest, divisor)) if rest else {}))


def _proper_floordiv(numerator: Polynomial, divisor: Term) -> Term:
    """Floor division once whole multiples of the divisor are gone: cancel and merge."""
    if not isinstance(divisor, int):
        denominator = expand(divisor)
        common = math.gcd(*numerator.values(), *denominator.values())
        for factor in map(expand, [common] if common > 1 else next(iter(numerator))):
            (top, top_rest), (bottom, rest) = divide(numerator, factor), divide(denominator, factor)
            if not top_rest and not rest:
                return apply("floordiv", collect(top), collect(bottom))
        return Expr("floordiv", (collect(numerator), divisor), int)
    variable, constant = split_constant(numerator)
    common = math.gcd(*variable.values(), divisor)
    if common > 1:
        reduced = {monomial: c // common for monomial, c in numerator.items()}
        return apply("floordiv", collect(reduced), divisor // common)
    inner = collect(variable)
    if isinstance(inner, Expr) and inner.op == "floordiv" and isinstance(inner.args[1], int):
        dividend, step = inner.args[0], inner.args[1]
        return apply("floordiv", apply("add", dividend, constant * step), divisor * step)
    return Expr("floordiv", (collect(numerator), divisor), int)


def _compare(op: str, left: Term, right: Term) -> Term:
    """An `eq`, `ne`, `ge` or `le` with coprime positive coefficients and the constant last."""
    if op in ("le", "lt"):
        left, right = right, left
    variable, constant = split_constant(difference(left, right))
    if op in ("gt", "lt"):
        constant -= 1
    op = op if op in ("eq", "ne") else "ge"
    if not variable:
        return OPERATIONS[op](constant, 0)
    common = math.gcd(*variable.values())
    if op != "ge" and constant % common:
        return op == "ne"
    sign = 1 if variable[min(variable, key=_monomial_order)] > 0 else -1
    scaled = {monomial: sign * c // common for monomial, c in variable.items()}
    positive = {monomial: c for monomial, c in scaled.items() if c > 0}
    negative = add(add(positive, scaled, -1), expand(constant // common), -sign)
    op = "le" if op == "ge" and sign < 0 else op
    return Expr(op, (collect(positive), collect(negative)), bool)


def _flatten(op: str, args: tuple[Term, ...], kind: type) -> Term:
    """An operation that ignores order, grouping and repetition."""
    flat = {x for a in args for x in (a.args if isinstance(a, Expr) and a.op == op else [a])}
    constants = [term for term in flat if not isinstance(term, Expr)]
    terms: list[Term] = sorted((term for term in flat if isinstance(term, Expr)), key=sort_key)
    if constants:
        constant = OPERATIONS[op](constants[0], *constants)
        if kind is int:
            terms.append(constant)
        elif constant == (op == "or"):
            return constant
    return terms[0] if len(terms) == 1 else Expr(op, tuple(terms), kind)


def _negate(condition: Any) -> Term:
    if condition.op == "not":
        return condition.args[0]
    if condition.op in ("and", "or"):
        return apply("or" if condition.op == "and" else "and", *map(_negate, condition.args))
    if is_integer_comparison(condition):  # With a NaN, `not a >= b` is not `a < b`.
        return apply(_OPPOSITE[condition.op], *condition.args)
    return Expr("not", (condition,), bool)


def is_integer_comparison(node: Expr) -> bool:
    return node.op in COMPARISONS and all(kind_of(arg) is int for arg in node.args)


def _round(op: str, value: Any) -> Term:
    if value.kind is int:
        return value
    if value.op == "float":
        return value.args[0]
    if value.op == "truediv" and all(kind_of(arg) is int for arg in value.args):
        dividend, divisor = value.args
        if op == "floor":
            return apply("floordiv", dividend, divisor)
        if op == "ceil" and isinstance(divisor, int) and divisor > 0:
            return apply("floordiv", apply("add", dividend, divisor - 1), divisor)
    return Expr(op, (value,), int)


@functools.lru_cache(4096)
def _integer_arithmetic(op: str, args: tuple[Any, ...]) -> Term:
    if op in ("add", "mul"):
        result = expand(args[0])
        for arg in args[1:]:
            result = (add if op == "add" else multiply)(result, expand(arg))
        return collect(result)
    if op == "sub":
        return collect(difference(*args))
    if op in ("floordiv", "mod"):
        return _divmod(op, *args)
    if op in ("max", "min"):
        return _flatten(op, args, int)
    if op == "abs":
        return apply("max", args[0], apply("mul", -1, args[0]))
    if op == "pow" and isinstance(args[1], int) and 0 <= args[1] <= _LARGEST_EXPANDED_POWER:
        return apply("mul", 1, *[args[0]] * args[1])
    if op in COMPARISONS:
        return _compare(op, *args)
    return Expr(op, args, float if op in ("truediv", "sqrt", "float") else int)


def apply(op: str, *args: Term) -> Term:
    """The normal form of an operation on terms that are in normal form."""
    if not any(isinstance(arg, Expr) for arg in args):
        return OPERATIONS[op](*args)
    if op in ("and", "or"):
        return _flatten(op, args, bool)
    if op == "not":
        return _negate(args[0])
    if op == "ite":
        condition, then, otherwise = args
        if isinstance(condition, Expr) and then != otherwise:
            return Expr(op, args, kind_of(then))
        return then if condition else otherwise
    if op in _ROUNDINGS and len(args) == 1:
        return _round(op, args[0])
    if all(kind_of(arg) is int for arg in args):
        return _integer_arithmetic(op, args)
    if op == "float":
        return args[0]
    return Expr(op, args, bool if op in COMPARISONS else float)
