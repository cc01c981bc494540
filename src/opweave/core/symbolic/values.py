"""`SymInt`, `SymFloat` and `SymBool`: expressions that act like Python numbers."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from opweave.core.symbolic.algebra import apply
from opweave.core.symbolic.expr import Expr, Term, height_of, kind_of

if TYPE_CHECKING:
    from opweave.core.symbolic.env import ShapeEnv

# Each use of a formula walks all of it, by recursion. A higher one is fixed at its example value.
MOST_NESTED = 200


class SymNode:
    """An expression in its `ShapeEnv`. `original` is its form before any later substitution."""

    __slots__ = ("original", "shape_env")

    def __init__(self, original: Expr, shape_env: ShapeEnv) -> None:
        self.original = original
        self.shape_env = shape_env

    @property
    def expr(self) -> Term:
        """The simplest form known now: a plain number once guards have fixed the value."""
        return self.shape_env.simplify(self.original)

    @property
    def hint(self) -> Any:
        """The value in the example, or None if it depends on a tensor's data."""
        return self.shape_env.hint(self.expr)

    def specialize(self) -> Any:
        return self.shape_env.specialize(self.original)


def wrap(term: Term, env: ShapeEnv) -> Any:
    term = env.simplify(term)
    return _CLASSES[term.kind](SymNode(term, env)) if isinstance(term, Expr) else term


def term_of(value: Any) -> Term:
    """The expression behind a symbolic number, or a plain number as a built-in one."""
    if isinstance(value, Symbolic):
        return value.node.expr
    if isinstance(value, int | Expr):
        return value if isinstance(value, bool | Expr) else int(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    raise TypeError(f"expected a number, but got {type(value).__name__}")


def _env_of(*values: Any) -> ShapeEnv:
    envs = {value.node.shape_env for value in values if isinstance(value, Symbolic)}
    if len(envs) > 1:
        raise RuntimeError(f"the symbolic values {values} belong to different traces")
    return envs.pop()


def _number(value: Any) -> Term:
    term = term_of(value)
    return apply("ite", term, 1, 0) if kind_of(term) is bool else term


def _compute(op: str, *values: Any) -> Any:
    """A model's layers repeat the same arithmetic on sizes, so its results are remembered."""
    a, b = values[0], values[-1]
    if len(values) != 2 or type(a) not in _INTEGERS or type(b) not in _INTEGERS:
        return _computed(op, values)
    if type(a) is int:
        env, key = b.node.shape_env, (op, a, b.node.original)
    elif type(b) is int:
        env, key = a.node.shape_env, (op, a.node.original, b)
    elif (env := a.node.shape_env) is b.node.shape_env:
        key = op, a.node.original, b.node.original
    else:
        return _computed(op, values)
    if (result := env.computed.get(key)) is None:
        result = _computed(op, values)
        env.computed[key] = result
    return result


def _computed(op: str, values: tuple[Any, ...]) -> Any:
    env = _env_of(*values)
    terms = [_number(value) for value in values]
    # Cancelling a divisor would otherwise hide the error at sizes that make it zero.
    if op in ("truediv", "floordiv", "mod") and not expect_true(values[1] != 0):
        raise ZeroDivisionError(f"division by zero: {values[0]} by {values[1]}")
    has_float = any(kind_of(term) is float for term in terms)
    if (op in ("max", "min") and has_float) or (
        op == "pow" and not has_float and not expect_true(values[1] >= 0)
    ):
        terms = [apply("float", term) for term in terms]
    result = apply(op, *terms)
    if height_of(result) > MOST_NESTED and env.hint(result) is not None:
        return env.specialize(result)
    return wrap(result, env)


def _binary(op: str, *, reflected: bool = False, integers: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, other: Any) -> Any:
        accepted = (int, SymInt, SymBool, Integral) if integers else (int, Symbolic, Real)
        if not isinstance(other, accepted):
            return NotImplemented
        return _compute(op, other, self) if reflected else _compute(op, self, other)

    return method


def _comparison(op: str) -> Callable[..., Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, (Symbolic, int, Real)):
            return NotImplemented
        result = _compute(op, self, other)
        if type(result) is SymBool and self.node.shape_env.needs_plain_truth(sys._getframe(1)):
            return result if result.node.hint is None else bool(result)
        return result

    return method


def _with_reflection(op: str, *, integers: bool = False) -> tuple[Callable[..., Any], ...]:
    return _binary(op, integers=integers), _binary(op, reflected=True, integers=integers)


def _unary(op: str) -> Callable[..., Any]:
    return lambda self: _compute(op, self)


def _logical(op: str) -> Callable[..., Any]:
    def method(self: SymBool, other: Any) -> Any:
        if not isinstance(other, SymBool | bool):
            return NotImplemented
        return wrap(apply(op, self.node.expr, term_of(other)), _env_of(self, other))

    return method


class Symbolic:
    """The arithmetic that the three symbolic types share."""

    __slots__ = ("node", "__weakref__")

    def __init__(self, node: SymNode) -> None:
        self.node = node

    __add__, __radd__ = _with_reflection("add")
    __sub__, __rsub__ = _with_reflection("sub")
    __mul__, __rmul__ = _with_reflection("mul")
    __truediv__, __rtruediv__ = _with_reflection("truediv")
    __floordiv__, __rfloordiv__ = _with_reflection("floordiv")
    __mod__, __rmod__ = _with_reflection("mod")
    __pow__, __rpow__ = _with_reflection("pow")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __ge__, __gt__, __le__, __lt__ = map(_comparison, ("ge", "gt", "le", "lt"))
    sqrt = _unary("sqrt")  # what NumPy's calls on an object
    __abs__ = _unary("abs")
    __floor__, __ceil__, __trunc__ = _unary("floor"), _unary("ceil"), _unary("trunc")

    def __neg__(self) -> Any:
        return -1 * self

    def __pos__(self) -> Any:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, ndigits: int | None = None) -> Any:
        return _compute("round", self) if ndigits is None else _compute("round", self, ndigits)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        whole = math.trunc(self)
        return whole.node.specialize() if isinstance(whole, Symbolic) else whole

    def __float__(self) -> float:
        return float(self.node.specialize())

    def __repr__(self) -> str:
        return repr(self.node.shape_env.for_text(self.node.expr))

    def __format__(self, spec: str) -> str:
        shown = self.node.shape_env.for_text(self.node.expr)
        return repr(shown) if isinstance(shown, Expr) else format(shown, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Symbolic:
        return self


class SymInt(Symbolic):
    """An integer that may differ between runs."""

    __slots__ = ()

    def __hash__(self) -> int:
        return self.node.shape_env.hash_of(self.node.original)

    def bit_length(self) -> int:
        return self.__index__().bit_length()

    __and__, __rand__ = _with_reflection("bitand", integers=True)
    __or__, __ror__ = _with_reflection("bitor", integers=True)
    __xor__, __rxor__ = _with_reflection("bitxor", integers=True)

    def __invert__(self) -> Any:
        return -1 - self

    def __lshift__(self, count: Any) -> Any:
        return self * (1 << count)

    def __rshift__(self, count: Any) -> Any:
        return self // (1 << count)

    def __rlshift__(self, value: Any) -> Any:
        if not expect_true(self >= 0):
            raise ValueError("negative shift count")
        return value * 2**self

    def __rrshift__(self, value: Any) -> Any:
        return value // (1 << self)

    def __index__(self) -> int:
        return self.node.specialize()


class SymFloat(Symbolic):
    """A float that may differ between runs."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(float(self))

    def is_integer(self) -> Any:
        return self % 1.0 == 0.0


class SymBool(Symbolic):
    """A condition on symbolic numbers. Combine with `&`, `|` and `sym_not`; `bool` decides it."""

    __slots__ = ()

    __and__ = __rand__ = _logical("and")
    __or__ = __ror__ = _logical("or")

    def __xor__(self, other: Any) -> Any:
        return self != other if isinstance(other, SymBool | bool) else NotImplemented

    __rxor__ = __xor__

    def __bool__(self) -> bool:
        return self.node.specialize()

    def __int__(self) -> int:
        return int(bool(self))

    def __hash__(self) -> int:
        return hash(bool(self))


_CLASSES: dict[type, type[Symbolic]] = {int: SymInt, float: SymFloat, bool: SymBool}

_INTEGERS = {int, SymInt}


def _extreme(op: str, choose: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return _compute(op, a, b)
    return float(choose(a, b)) if isinstance(a, float) or isinstance(b, float) else choose(a, b)


def sym_max(a: Any, b: Any) -> Any:
    """The larger number, without a guard on which it is. A float if either is one."""
    return _extreme("max", max, a, b)


def sym_min(a: Any, b: Any) -> Any:
    """The smaller number, without a guard on which it is. A float if either is one."""
    return _extreme("min", min, a, b)


def sym_int(a: Any) -> Any:
    """`int(a)` that keeps a symbolic value symbolic."""
    return _compute("trunc", a) if isinstance(a, Symbolic) else int(a)


def sym_float(a: Any) -> Any:
    """`float(a)` that keeps a symbolic value symbolic."""
    return _compute("float", a) if isinstance(a, Symbolic) else float(a)


def sym_sqrt(a: Any) -> Any:
    """`math.sqrt(a)` that keeps a symbolic value symbolic."""
    return _compute("sqrt", a) if isinstance(a, Symbolic) else math.sqrt(a)


def _condition(value: Symbolic) -> Term:
    return term_of(value if isinstance(value, SymBool) else value != 0)


def sym_not(a: Any) -> Any:
    """`not a` that keeps a symbolic value symbolic."""
    if isinstance(a, Symbolic):
        return wrap(apply("not", _condition(a)), a.node.shape_env)
    return not a


def sym_ite(b: Any, t: Any, f: Any) -> Any:
    """`t if b else f` without a guard on `b`. Both choices must be the same kind of number."""
    if not isinstance(b, Symbolic):
        return t if b else f
    then, otherwise = term_of(t), term_of(f)
    if kind_of(then) is not kind_of(otherwise):
        raise TypeError(f"sym_ite needs two choices of the same type, but got {t!r} and {f!r}")
    return wrap(apply("ite", _condition(b), then, otherwise), _env_of(b, t, f))


def statically_known_true(cond: Any) -> bool:
    """Whether `cond` follows from what is already known. Never adds a guard."""
    return _condition(cond) is True if isinstance(cond, Symbolic) else bool(cond)


def holds_for_layout(cond: Any) -> bool:
    """A condition that chooses a layout: known to be true, or guarded if layouts must be exact."""
    if isinstance(cond, Symbolic):
        is_exact = cond.node.shape_env.needs_exact_layout()
        return guard_or_false(cond) if is_exact else _condition(cond) is True
    return bool(cond)


def guard_or_false(cond: Any) -> bool:
    """`bool(cond)`, or False where that depends on a tensor's data."""
    if isinstance(cond, Symbolic) and cond.node.shape_env.hint(_condition(cond)) is None:
        return False
    return bool(cond)


def expect_true(cond: Any) -> bool:
    """`bool(cond)` for a check: where that depends on a tensor's data, it is assumed to hold."""
    if isinstance(cond, Symbolic):
        env, condition = cond.node.shape_env, _condition(cond)
        if env.hint(condition) in (None, True):
            env.assume(condition)
            return True
    return bool(cond)
