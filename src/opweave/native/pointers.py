"""Typed pointers. Offsets and strides count elements."""

from __future__ import annotations

from opweave.native import bounds as checks
from opweave.native.builder import current
from opweave.native.lanes import iota
from opweave.native.storage import decode, encode, stored_type
from opweave.native.types import DTypeLike, address, as_dtype, boolean, i32, i64, value_type
from opweave.native.values import (
    Operand,
    Value,
    as_value,
    broadcast,
    call,
    cast,
    constant,
    emit,
    select,
)

_MAX_STACK_BYTES = 64 << 10


def as_index(operand: Operand) -> Value:
    value = as_value(operand)
    if value.type.kind == "f":
        raise TypeError(f"an index or size must be an integer, not {value.type}")
    return cast(value, i64)


class Pointer:
    """The address of an element of `dtype`. Accesses are checked only in the mode of `bounds`.

    `p[i]` loads and `p[i] = x` stores; a vector `i` gathers or scatters. Loads give float16
    and bfloat16 as f32, and stores convert any value to `dtype`.
    """

    __slots__ = ("address", "dtype", "bounds", "_stored")

    def __init__(self, address: Value, dtype: DTypeLike, bounds: Value | None = None) -> None:
        self.address, self.dtype = address, as_dtype(dtype)
        self.bounds = checks.UNKNOWN if bounds is None and checks.are_checked() else bounds
        self._stored = stored_type(self.dtype)

    def confined(self, name: str, nbytes: Operand, *, writable: bool = True) -> Pointer:
        """This pointer, known to start a block of `nbytes` that errors call `name`."""
        if self.bounds is None:
            return self
        start = self.as_integer()
        record = checks.describe(name, start, start + nbytes, writable=writable)
        return Pointer(self.address, self.dtype, record)

    def _check(self, place: Value, lanes: int, mask: Value | None, *, is_store: bool) -> None:
        if self.bounds is not None and self.bounds is not checks.UNKNOWN:
            active = _lane_mask(mask, lanes)
            checks.check(self.bounds, place, self.dtype.itemsize, active, is_store=is_store)

    def __add__(self, offset: Operand) -> Pointer:
        """Move by `offset` elements. A vector of offsets gives one address for each lane."""
        index = as_index(offset)
        type = address.vector(max(index.lanes, self.address.lanes))
        moved = f"getelementptr {self._stored.llvm}, {self.address.typed}, {index.typed}"
        return Pointer(emit(type, moved), self.dtype, self.bounds)

    def __sub__(self, offset: Operand) -> Pointer:
        return self + -as_index(offset)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(value)

    __iter__ = None  # indexing has no end, so Python's fallback would never stop

    def view(self, dtype: DTypeLike) -> Pointer:
        """The same address, holding another dtype."""
        return Pointer(self.address, dtype, self.bounds)

    def as_integer(self) -> Value:
        type = i64.vector(self.address.lanes)
        return emit(type, f"ptrtoint {self.address.typed} to {type.llvm}")

    def _spread(self, lanes: int, stride: Operand) -> Value:
        if lanes == 1 or (isinstance(stride, int) and stride == 1):
            return self.address
        return (self + iota(lanes, i64) * as_index(stride)).address

    def load(
        self, lanes: int = 1, mask: Value | None = None, fill: Operand = 0, stride: Operand = 1
    ) -> Value:
        """Read `lanes` elements, `stride` apart. Lanes off in `mask` are `fill`, unread."""
        lanes = max(lanes, self.address.lanes)
        place, type = self._spread(lanes, stride), self._stored.vector(lanes)
        self._check(place, lanes, mask, is_store=False)
        if mask is None and place.lanes == 1:
            loaded = emit(type, f"load {type.llvm}, {place.typed}, align 1")
            return decode(loaded, self.dtype)
        active = _lane_mask(mask, lanes)
        name = "load" if place.lanes == 1 else "gather"
        is_converted = self._stored != value_type(self.dtype)
        default = broadcast(encode(0 if is_converted else fill, self.dtype), lanes)
        loaded = decode(self._masked(name, default, place, active), self.dtype)
        if is_converted and (isinstance(fill, Value) or repr(fill) not in ("0", "0.0")):
            return select(active, loaded, cast(fill, self.dtype))
        return loaded

    def store(self, value: Operand, mask: Value | None = None, stride: Operand = 1) -> None:
        """Write the lanes of `value`, `stride` apart. Lanes off in `mask` write nothing."""
        stored = encode(value, self.dtype)
        lanes = max(stored.lanes, self.address.lanes, 1 if mask is None else mask.lanes)
        stored, place = broadcast(stored, lanes), self._spread(lanes, stride)
        self._check(place, lanes, mask, is_store=True)
        if mask is None and place.lanes == 1:
            current().emit(f"store {stored.typed}, {place.typed}, align 1")
        else:
            name = "store" if place.lanes == 1 else "scatter"
            self._masked(name, stored, place, _lane_mask(mask, lanes))

    def _masked(self, name: str, data: Value, place: Value, mask: Value) -> Value:
        """Call one of LLVM's masked intrinsics, which want vectors even for one lane."""
        function, lanes, element = current(), data.lanes, self._stored
        vector, flags = f"<{lanes} x {element.llvm}>", f"<{lanes} x i1>"
        payload = f"{vector} {function.assign(f'bitcast {data.typed} to {vector}')}"
        active = f"{flags} {function.assign(f'bitcast {mask.typed} to {flags}')}"
        pointers = "p0" if place.lanes == 1 else f"v{lanes}p0"
        callee = f"@llvm.masked.{name}.v{lanes}{element.suffix}.{pointers}"
        where = f"{place.type.llvm} align 1 {place.ref}"
        if name in ("store", "scatter"):
            function.emit(f"call void {callee}({payload}, {where}, {active})")
            return data
        loaded = function.assign(f"call {vector} {callee}({where}, {active}, {payload})")
        return emit(data.type, f"bitcast {vector} {loaded} to {data.type.llvm}")

    def prefetch(self, level: int = 1, *, write: bool = False) -> None:
        """Hint that this address will be needed in cache `level`. Any address is safe."""
        if level not in (1, 2, 3):
            raise ValueError(f"the cache level must be 1, 2 or 3, not {level}")
        options = (constant(number, i32) for number in (write, 4 - level, 1))
        call("llvm.prefetch.p0", None, self.address, *options)

    def atomic_load(self) -> Value:
        return emit(self._stored, f"load atomic {self._stored.llvm}, {self._ordered(False)}")

    def atomic_store(self, value: Operand) -> None:
        current().emit(f"store atomic {cast(value, self._stored).typed}, {self._ordered(True)}")

    def atomic_add(self, value: Operand) -> Value:
        """Add `value` and return what was there before."""
        return self._update("fadd" if self._stored.kind == "f" else "add", value)

    def atomic_exchange(self, value: Operand) -> Value:
        return self._update("xchg", value)

    def _update(self, opcode: str, value: Operand) -> Value:
        self._ordered(True)
        operand = cast(value, self._stored).typed
        return emit(self._stored, f"atomicrmw {opcode} {self.address.typed}, {operand} seq_cst")

    def _ordered(self, is_store: bool) -> str:
        if self._stored != value_type(self.dtype):
            raise TypeError(f"atomic operations do not support {self.dtype}")
        self._check(self.address, 1, None, is_store=is_store)
        return f"{self.address.typed} seq_cst, align {self.dtype.itemsize}"


def _lane_mask(mask: Value | None, lanes: int) -> Value:
    return broadcast(True if mask is None else cast(mask, boolean), lanes)


def stack(dtype: DTypeLike, count: int) -> Pointer:
    """Uninitialised, 64-byte aligned room for `count` elements on the thread's stack."""
    function, size = current(), as_dtype(dtype).itemsize * count
    if not 0 <= size <= _MAX_STACK_BYTES:
        raise ValueError(f"a stack array holds at most {_MAX_STACK_BYTES} bytes, not {size}")
    memory = Pointer(Value(address, function.allocate(size), function.scopes[-1]), dtype)
    return memory.confined("a stack array", size)


def select_pointer(condition: Operand, if_true: Pointer, if_false: Pointer) -> Pointer:
    """One of two pointers to the same dtype, without a branch."""
    if if_true.dtype != if_false.dtype:
        raise TypeError(f"cannot choose between pointers to {if_true.dtype} and {if_false.dtype}")
    chosen = select(condition, if_true.address, if_false.address)
    if if_true.bounds is None or if_false.bounds is None:
        return Pointer(chosen, if_true.dtype)
    return Pointer(chosen, if_true.dtype, select(condition, if_true.bounds, if_false.bounds))


def symbol(name: str, dtype: DTypeLike) -> Pointer:
    return Pointer(Value(address, current().module.symbol(name)), dtype)


def pointer_from(integer: Operand, dtype: DTypeLike) -> Pointer:
    """The pointer whose `as_integer()` is `integer`. Its accesses are never checked."""
    return Pointer(emit(address, f"inttoptr {as_index(integer).typed} to ptr"), dtype)
