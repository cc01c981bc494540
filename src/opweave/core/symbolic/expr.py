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
from weakref import WeakValueDictionary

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


# Sizes reuse their subtrees, so written out in full they can be exponentially long. Keeping one
# object for each distinct tree makes equality an identity test, and printing stops at a limit.
# There is no lock: two threads that race can only miss a simplification.
_INTERNED: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_LONGEST_TEXT = 2000
# Higher trees are ordered by height first, since finding where two differ means walking down both.
_LOW = 8


class Expr:
    """An immutable operation on `args`, whose value has the type `kind`: int, float or bool."""

    __slots__ = ("op", "args", "kind", "free_symbols", "height", "key", "__weakref__")
    op: str
    args: tuple[Term, ...]
    kind: type
    free_symbols: frozenset[Symbol]
    height: int
    key: tuple[Any, ...]

    def __new__(cls, op: str, args: tuple[Term, ...], kind: type) -> Expr:
        identity = (op, *[arg if isinstance(arg, Expr) else repr(arg) for arg in args])
        if (node := _INTERNED.get(identity)) is None:
            node = object.__new__(cls)
            node.op, node.args, node.kind = op, args, kind
            node.free_symbols = frozenset().union(*map(free_symbols, args))
            node.height = 1 + max(map(height_of, args))
            node.key = (1, max(node.height, _LOW), op, *map(sort_key, args))
            _INTERNED[identity] = node
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.kind)

    def __repr__(self) -> str:
        return str(fold(self, lambda symbol: symbol.name, _format))


class Symbol(Expr):
    """A named unknown."""

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str, kind: type = int) -> Symbol:
        key = (0, len(name), name, kind.__name__)
        if (symbol := _INTERNED.get(key)) is None:
            symbol = object.__new__(cls)
            symbol.op, symbol.args, symbol.kind, symbol.height = "symbol", (), kind, 0
            symbol.name, symbol.key, symbol.free_symbols = name, key, frozenset([symbol])
            _INTERNED[key] = symbol
        return symbol

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.kind)


Term = Expr | int | float


def _format(node: Expr, parts: list[Any]) -> str:
    parts = [text if len(text) <= _LONGEST_TEXT else "..." for text in map(str, parts)]
    if node.op not in _INFIX:
        return f"{node.op}({', '.join(parts)})"
    sign, precedence = _INFIX[node.op]
    for index, arg in enumerate(node.args):
        if isinstance(arg, Expr) and arg.op in _INFIX:
            # `a//b*c` is valid but easily misread, so a product's first factor is bracketed too.
            chains = index == 0 and node.op in ("add", "sub", "floordiv")
            if _INFIX[arg.op][1] + chains <= precedence:
                parts[index] = f"({parts[index]})"
    text = parts[0]
    for arg, part in zip(node.args[1:], parts[1:], strict=True):
        has_coefficient = not isinstance(arg, Expr) or arg.op == "mul"
        subtracts = node.op == "add" and has_coefficient and part.startswith("-")
        text += f" - {part[1:]}" if subtracts else sign + part
    if node.op == "mul" and text.startswith("-1*"):
        return "-" + text[3:]
    return text


def sort_key(term: Term) -> tuple[Any, ...]:
    """A total order that is the same in every process, and tells 1 from 1.0 and True."""
    return term.key if isinstance(term, Expr) else (2, repr(term))


def kind_of(term: Term) -> type:
    return term.kind if isinstance(term, Expr) else type(term)


def height_of(term: Term) -> int:
    return term.height if isinstance(term, Expr) else 0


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
