"""Scalars and vectors in registers, with NumPy's arithmetic."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opweave.native.builder import Scope, TraceError, current
from opweave.native.targets import current_target
from opweave.native.types import DTypeLike, Type, boolean, f64, i8, i64, value_type

Operand: TypeAlias = "Value | bool | int | float"
_Method: TypeAlias = "Callable[[Value, Operand], Value]"


def _operator(function: Callable[[Value, Value], Value]) -> tuple[_Method, _Method]:
    """The plain and the reflected method for a function of two values of one type."""

    def plain(self: Value, other: Operand) -> Value:
        if not isinstance(other, Value | int | float | np.generic):
            return NotImplemented
        return function(*unify(self, other))

    def reflected(self: Value, other: Operand) -> Value:
        return function(*unify(other, self))

    return plain, reflected


def _instruction(symbol: str, **opcodes: str) -> Callable[[Value, Value], Value]:
    """A binary operation. Each keyword lists the kinds that its opcode serves."""

    def apply(x: Value, y: Value) -> Value:
        for kinds, opcode in opcodes.items():
            if x.type.kind in kinds:
                return emit(x.type, f"{opcode} {x.typed}, {y.ref}")
        raise TypeError(f"{symbol} is not defined for {x.type}")

    return apply


def _comparison(relation: str) -> _Method:
    def compare(self: Value, other: Operand) -> Value:
        if isinstance(other, int) and self.type.kind in "iu" and not _fits(other, self.type):
            below = relation in ("lt", "le")
            outcome = relation == "ne" or (relation != "eq" and below == (other > 0))
            return constant(outcome, boolean.vector(self.lanes))
        x, y = unify(self, other)
        if x.type.kind == "f":
            opcode = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        elif relation in ("eq", "ne"):
            opcode = f"icmp {relation}"
        else:
            opcode = f"icmp {'s' if x.type.kind == 'i' else 'u'}{relation}"
        return emit(boolean.vector(x.lanes), f"{opcode} {x.typed}, {y.ref}")

    return compare


def _divide(x: Value, y: Value) -> Value:
    if x.type.kind != "f":
        x, y = cast(x, f64), cast(y, f64)
    return emit(x.type, f"fdiv {x.typed}, {y.ref}")


def truncated_divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """Integer division as in C, except that no divisor traps: division by zero gives zeros."""
    if x.type.kind == "b":
        x, y = cast(x, i8), cast(y, i8)
    signed = x.type.kind == "i"
    divisor = select((y == 0) | (y == -1), 1, y)
    quotient = emit(x.type, f"{'sdiv' if signed else 'udiv'} {x.typed}, {divisor.ref}")
    remainder = x - quotient * divisor
    return select(y == 0, 0, select(y == -1, -x, quotient)), remainder


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    if x.type.kind != "f":
        quotient, remainder = truncated_divmod(x, y)
        overshot = (remainder != 0) & ((remainder < 0) != (y < 0))
        return quotient - overshot, select(overshot, remainder + y, remainder)
    remainder = emit(x.type, f"frem {x.typed}, {y.ref}")
    overshot = (remainder != 0) & ((remainder < 0) != (y < 0))
    # The quotient is a whole number up to rounding, which floor(x / y) need not match.
    nearly = (x - remainder) / y - overshot
    whole = intrinsic("floor", nearly)
    whole = whole + (nearly - whole > 0.5)
    quotient = select(nearly == 0, intrinsic("copysign", 0.0, x / y), whole)
    remainder = select(overshot, remainder + y, remainder)
    remainder = select(remainder == 0, intrinsic("copysign", 0.0, y), remainder)
    return select(y == 0, x / y, quotient), remainder


def _shift(x: Value, count: Value, *, left: bool) -> Value:
    if x.type.kind not in "iu":
        raise TypeError(f"shifts are not defined for {x.type}")
    in_range = bitcast(count, Type("u", x.type.bits)) < x.type.bits
    opcode = "shl" if left else "ashr" if x.type.kind == "i" else "lshr"
    shifted = emit(x.type, f"{opcode} {x.typed}, {select(in_range, count, x.type.bits - 1).ref}")
    return shifted if opcode == "ashr" else select(in_range, shifted, 0)


class Value:
    """A scalar or vector computed by the kernel. Operators mean what they mean in NumPy."""

    __slots__ = ("type", "name", "scope")
    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __init__(self, type: Type, name: str, scope: Scope | None = None) -> None:
        self.type, self.name, self.scope = type, name, scope

    @property
    def lanes(self) -> int:
        return self.type.lanes

    @property
    def ref(self) -> str:
        if self.scope is None:
            return self.name
        return current().reach(self.name, self.type, self.scope)

    @property
    def typed(self) -> str:
        return f"{self.type.llvm} {self.ref}"

    __add__, __radd__ = _operator(_instruction("+", f="fadd", iu="add", b="or"))
    __sub__, __rsub__ = _operator(_instruction("-", f="fsub", iu="sub"))
    __mul__, __rmul__ = _operator(_instruction("*", f="fmul", iu="mul", b="and"))
    __and__, __rand__ = _operator(_instruction("&", iub="and"))
    __or__, __ror__ = _operator(_instruction("|", iub="or"))
    __xor__, __rxor__ = _operator(_instruction("^", iub="xor"))
    __truediv__, __rtruediv__ = _operator(_divide)
    __floordiv__, __rfloordiv__ = _operator(lambda x, y: _divmod(x, y)[0])
    __mod__, __rmod__ = _operator(lambda x, y: _divmod(x, y)[1])
    __lshift__, __rlshift__ = _operator(lambda x, y: _shift(x, y, left=True))
    __rshift__, __rrshift__ = _operator(lambda x, y: _shift(x, y, left=False))
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _comparison("eq")(self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _comparison("ne")(self, other)

    def __neg__(self) -> Value:
        if self.type.kind == "b":
            raise TypeError("- is not defined for boolean; use ~")
        return emit(self.type, f"fneg {self.typed}") if self.type.kind == "f" else 0 - self

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        if self.type.kind == "f":
            return intrinsic("fabs", self)
        return select(self < 0, -self, self) if self.type.kind == "i" else self

    def __invert__(self) -> Value:
        if self.type.kind == "f":
            raise TypeError(f"~ is not defined for {self.type}")
        return self ^ Value(self.type, _literal(self.type, "-1"))

    def __getitem__(self, lane: int) -> Value:
        lane = range(self.lanes)[lane]
        if self.lanes == 1:
            return self
        return emit(self.type.vector(1), f"extractelement {self.typed}, i32 {lane}")

    def __bool__(self) -> bool:
        raise TraceError(
            "a Value is not known until the kernel runs: use `with when(...)`, select(), "
            "& | ~ and math.minimum instead of if, and, or, not and min"
        )

    def __index__(self) -> int:
        raise TraceError("a Value is not known until the kernel runs: use loop(), not range()")

    def __repr__(self) -> str:
        return f"<Value {self.type}>"


def emit(type: Type, instruction: str) -> Value:
    function = current()
    return Value(type, function.assign(instruction), function.scopes[-1])


def call(name: str, returns: Type | None, *arguments: Value) -> Value:
    """Call a C function of this process, or an LLVM intrinsic."""
    function, result = current(), returns.llvm if returns else "void"
    parameters = ", ".join(argument.type.llvm for argument in arguments)
    function.module.globals.setdefault(f"@{name}", f"declare {result} @{name}({parameters})")
    instruction = f"call {result} @{name}({', '.join(argument.typed for argument in arguments)})"
    if returns is None:
        function.emit(instruction)
        return constant(0, i64)
    return emit(returns, instruction)


def intrinsic(name: str, *operands: Operand) -> Value:
    values = unify(*operands)
    return call(f"llvm.{name}.{values[0].type.suffix}", values[0].type, *values)


def _fits(number: int, type: Type) -> bool:
    lowest = -(1 << type.bits - 1) if type.kind == "i" else 0
    return lowest <= number < lowest + (1 << type.bits)


def _literal(type: Type, text: str) -> str:
    return text if type.lanes == 1 else f"splat ({type.vector(1).llvm} {text})"


def constant(number: bool | int | float, type: Type) -> Value:
    """`number` in every lane of `type`."""
    if type.kind == "f":
        with np.errstate(over="ignore"):
            rounded = float(type.dtype.type(number))
        text = f"0x{struct.pack('>d', rounded).hex()}"
    elif type.kind == "b":
        text = "true" if number else "false"
    elif _fits(int(number), type):
        text = str(int(number))
    else:
        raise OverflowError(f"Python integer {number} is out of bounds for {type}")
    return Value(type, _literal(type, text))


def _natural_type(number: Any) -> Type:
    if isinstance(number, bool | np.bool_):
        return boolean
    if isinstance(number, int | np.integer):
        return i64
    if isinstance(number, float | np.floating):
        return f64
    raise TypeError(f"expected a Value or a real number, not {type(number).__name__}")


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, _natural_type(operand))


def unify(*operands: Operand) -> list[Value]:
    """Promote and broadcast to one type. Python numbers adapt to values of their kind or above."""
    types = {operand.type for operand in operands if isinstance(operand, Value)}
    lanes = max((type.lanes for type in types), default=1)
    if len(types) > 1:
        common = value_type(np.result_type(*(type.dtype for type in types)))
    else:
        common = next(iter(types), boolean)
    for operand in operands:
        if not isinstance(operand, Value):
            natural = _natural_type(operand)
            if "biuf".index(natural.kind) > "biuf".index(common.kind):
                common = natural
    return [broadcast(cast(operand, common.vector(1)), lanes) for operand in operands]


def broadcast(operand: Operand, lanes: int) -> Value:
    """A vector with the scalar `operand` in each of its lanes."""
    value = as_value(operand)
    if value.lanes == lanes:
        return value
    if value.lanes != 1:
        raise TypeError(f"cannot combine {value.lanes} lanes with {lanes}")
    type = value.type.vector(lanes)
    if value.scope is None and value.name[0] not in "%@":
        return Value(type, _literal(type, value.name))
    first = emit(type, f"insertelement {type.llvm} poison, {value.typed}, i32 0")
    zeros = f"<{lanes} x i32> zeroinitializer"
    return emit(type, f"shufflevector {first.typed}, {type.llvm} poison, {zeros}")


def cast(operand: Operand, dtype: DTypeLike) -> Value:
    """Convert each lane. Floats saturate at an integer type's limits, and NaN becomes 0."""
    wanted = value_type(dtype)
    if not isinstance(operand, Value):
        return constant(operand, wanted)
    x = broadcast(operand, wanted.lanes) if wanted.lanes > 1 else operand
    source, type = x.type, wanted.vector(x.lanes)
    if source == type:
        return x
    if type.kind == "b":
        return x != 0
    if source.kind == "f" and type.kind != "f":
        sign = "s" if type.kind == "i" else "u"
        return call(f"llvm.fpto{sign}i.sat.{type.suffix}.{source.suffix}", type, x)
    if source.kind == "f":
        opcode = "fpext" if type.bits > source.bits else "fptrunc"
    elif type.kind == "f":
        opcode = "sitofp" if source.kind == "i" else "uitofp"
    elif type.bits > source.bits:
        opcode = "sext" if source.kind == "i" else "zext"
    else:
        opcode = "trunc" if type.bits < source.bits else "bitcast"
    return emit(type, f"{opcode} {x.typed} to {type.llvm}")


def bitcast(value: Value, element: Type) -> Value:
    """The same bits read as lanes of `element`."""
    lanes, leftover = divmod(value.type.bits * value.lanes, element.bits)
    if leftover:
        raise TypeError(f"the bits of {value.type} do not divide into {element}")
    type = element.vector(lanes)
    return emit(type, f"bitcast {value.typed} to {type.llvm}")


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """Choose lane by lane. Both alternatives are computed."""
    mask = cast(condition, boolean)
    x, y = unify(if_true, if_false)
    if mask.lanes > 1:
        x, y = broadcast(x, mask.lanes), broadcast(y, mask.lanes)
    return emit(x.type, f"select {mask.typed}, {x.typed}, {y.typed}")


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """x * y + z, rounded once on targets that have the instruction and twice elsewhere."""
    a, b, c = unify(x, y, z)
    return (
        intrinsic("fma", a, b, c) if a.type.kind == "f" and current_target().has_fma else a * b + c
    )


def extremum(x: Operand, y: Operand, *, largest: bool) -> Value:
    """The larger or smaller of two operands, and NaN if either is."""
    a, b = unify(x, y)
    chosen = select(a > b if largest else a < b, a, b)
    return select(a != a, a, chosen) if a.type.kind == "f" else chosen
