"""Expression trees over symbols, and what each operation in them means.

A constant is a plain Python number. Everything else is an `Expr`: either a `Symbol`, or an `op`
from `OPERATIONS` applied to `args`. `fold` walks a tree from its leaves.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, TypeVar

Result = TypeVar("Result")
Number = int | float

OPERATIONS: dict[str, Callable[..., Any]] = {
    # These six take two or more arguments.
    "add": lambda *values: reduce(operator.add, values),
    "mul": lambda *values: reduce(operator.mul, values),
    "max": max,
    "min": min,
    "and": lambda *values: all(values),
    "or": lambda *values: any(values),
    "sub": operator.sub,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "abs": abs,
    "sqrt": math.sqrt,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "eq": operator.eq,
    "ne": operator.ne,
    "ge": operator.ge,
    "gt": operator.gt,
    "le": operator.le,
    "lt": operator.lt,
    "not": operator.not_,
    "ite": lambda condition, then, otherwise: then if condition else otherwise,
}

COMPARISONS = {"eq": "==", "ne": "!=", "ge": ">=", "gt": ">", "le": "<=", "lt": "<"}

# Python's spelling and precedence of the operations that are printed infix.
_INFIX = {
    "or": (" or ", 1),
    "and": (" and ", 2),
    **{op: (f" {sign} ", 3) for op, sign in COMPARISONS.items()},
    "add": (" + ", 4),
    "sub": (" - ", 4),
    "mul": ("*", 5),
    "truediv": ("/", 5),
    "floordiv": ("//", 5),
    "mod": (" % ", 5),
}
_TIGHTEST = 6


class Expr:
    """An immutable operation on `args`, whose value has the type `kind`: int, float or bool."""

    __slots__ = ("op", "args", "kind", "free_symbols", "key", "_hash")

    def __init__(self, op: str, args: tuple[Term, ...], kind: type) -> None:
        self.op = op
        self.args = args
        self.kind = kind
        self.free_symbols: frozenset[Symbol] = frozenset().union(*map(free_symbols, args))
        self.key: tuple[Any, ...] = (1, op, *map(sort_key, args))
        self._hash = hash((op, args))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._hash == other._hash and self.key == other.key

    def __repr__(self) -> str:
        if self.op not in _INFIX:
            return f"{self.op}({', '.join(map(repr, self.args))})"
        sign, precedence = _INFIX[self.op]
        # `a//b*c` is valid but easily misread, so a product's first factor is bracketed too.
        first = _bracket(self.args[0], precedence + (self.op != "floordiv" and precedence != 4))
        text = sign.join([first, *(_bracket(arg, precedence + 1) for arg in self.args[1:])])
        if self.op == "mul" and text.startswith("-1*"):
            return "-" + text[3:]
        return text.replace(" + -", " - ")


class Symbol(Expr):
    """A named unknown."""

    __slots__ = ("name",)

    def __init__(self, name: str, kind: type = int) -> None:
        self.op = "symbol"
        self.args = ()
        self.kind = kind
        self.name = name
        self.key = (0, len(name), name, kind.__name__)
        self._hash = hash(name)
        self.free_symbols = frozenset([self])

    def __repr__(self) -> str:
        return self.name


Term = Expr | int | float


def _bracket(term: Term, least_precedence: int) -> str:
    infix = _INFIX.get(term.op) if isinstance(term, Expr) else None
    return f"({term})" if (infix[1] if infix else _TIGHTEST) < least_precedence else repr(term)


def sort_key(term: Term) -> tuple[Any, ...]:
    """A total order that is the same in every process, and tells 1 from 1.0 and True."""
    return term.key if isinstance(term, Expr) else (2, repr(term))


def kind_of(term: Term) -> type:
    return term.kind if isinstance(term, Expr) else type(term)


def free_symbols(term: Term) -> frozenset[Symbol]:
    return term.free_symbols if isinstance(term, Expr) else frozenset()


def fold(
    term: Term,
    leaf: Callable[[Symbol], Result],
    branch: Callable[[Expr, list[Any]], Result],
    done: dict[Expr, Result] | None = None,
) -> Result | Number:
    """Rebuild a tree from its leaves, visiting each distinct subtree once.

    `branch` gets a node and the results for its arguments; constants are passed as they are.
    Results are kept in `done`, which several calls may share.
    """
    if not isinstance(term, Expr):
        return term
    done = {} if done is None else done
    if term not in done:
        if isinstance(term, Symbol):
            done[term] = leaf(term)
        else:
            done[term] = branch(term, [fold(arg, leaf, branch, done) for arg in term.args])
    return done[term]


def evaluate(term: Term, bindings: Mapping[Any, Number]) -> Any:
    """The value of `term`, given the values of its symbols by `Symbol` or by name."""

    def look_up(symbol: Symbol) -> Number:
        value = bindings.get(symbol, bindings.get(symbol.name))
        if value is None:
            raise KeyError(f"no value was given for the symbol {symbol}")
        return value

    return fold(term, look_up, lambda node, values: OPERATIONS[node.op](*values))
