"""A kernel's arguments, read and checked straight from the Python objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opweave.native import bounds
from opweave.native.builder import Function, Module, TraceError, current, error_record, tracing
from opweave.native.control import Var, loop, otherwise, require, subroutine, when
from opweave.native.pointers import Pointer, pointer_from, symbol
from opweave.native.tasks import scratch
from opweave.native.types import DTypeLike, address, as_dtype, f64, i32, i64, u8, u64, value_type
from opweave.native.values import Operand, Value, as_value, call, cast, emit, select

ENTRY = "opweave_kernel"
# `error = body(arguments, result)` needs no GIL if the arguments are the records of `steps`.
BODY = "opweave_body"

# Byte offsets in PyObject, and in PyArrayObject and PyArray_Descr of NumPy 2's ABI.
_TYPE = 8
_DATA, _NDIM, _SHAPE, _STRIDES, _DESCR, _FLAGS = 16, 24, 32, 40, 56, 64
_KIND, _CHAR, _BYTE_ORDER, _ITEMSIZE = 24, 25, 26, 40
# A number in a table of steps is a record with no type.
_INTEGER, _REAL = 16, 24
_C_CONTIGUOUS, _ALIGNED, _WRITABLE = 0x1, 0x100, 0x400


class Array(NamedTuple):
    """An ndarray argument. Strides count elements.

    `shape` and `strides` are empty if the rank was left open; `size` and `stride` always work.
    """

    data: Pointer
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    ndim: Value
    sizes: Pointer
    byte_strides: Pointer

    def size(self, axis: Operand) -> Value:
        return self.sizes[axis]

    def stride(self, axis: Operand) -> Value:
        return self.byte_strides[axis] >> self.data.dtype.itemsize.bit_length() - 1

    def at(self, *indices: Operand) -> Pointer:
        """The address of an element. Trailing indices that are left out are zero."""
        if len(indices) > len(self.strides):
            raise IndexError(f"{len(indices)} indices for an array of rank {len(self.strides)}")
        pointer = self.data
        for index, stride in zip(indices, self.strides, strict=False):
            pointer += index * stride
        return pointer


class _Body(Function):
    def __init__(self, module: Module) -> None:
        super().__init__(module, "@body")
        self.count = 0


def _next_argument(name: str) -> tuple[Pointer, str]:
    body = current()
    if not isinstance(body, _Body) or len(body.scopes) > 1:
        raise TraceError("arguments must be declared at the top level of a kernel")
    body.count += 1
    location = Pointer(Value(address, "%arguments"), i64)[body.count - 1]
    return pointer_from(location, u8), f"{body.module.title}: {name}"


def _field(record: Pointer, offset: int, dtype: DTypeLike = i64) -> Value:
    return (record + offset).view(dtype).load()


def array_arg(
    name: str,
    dtype: DTypeLike,
    ndim: int | None = None,
    *,
    writable: bool = False,
    contiguous: bool = False,
) -> Array:
    """Declare the next argument: an ndarray of `dtype` and rank `ndim` (any rank if None)."""
    array, label = _next_argument(name)
    dtype, ndarray = as_dtype(dtype), symbol("opweave_ndarray", u8)
    with when(_field(array, _TYPE) != ndarray.as_integer()):
        is_subclass = call("PyType_IsSubtype", i32, _field(array, _TYPE), ndarray.address)
        require(is_subclass, f"{label} must be a NumPy array", TypeError)
    descr = pointer_from(_field(array, _DESCR), u8)
    # Integers of one size go by several letters; each float has its own.
    offset, letter = (_KIND, dtype.kind) if dtype.kind in "iu" else (_CHAR, dtype.char)
    matches = (descr[offset] == ord(letter)) & (_field(descr, _ITEMSIZE) == dtype.itemsize)
    require(matches & (descr[_BYTE_ORDER] != ord(">")), f"{label} must be {dtype}", TypeError)
    rank, flags = cast(_field(array, _NDIM, i32), i64), _field(array, _FLAGS, i32)
    if ndim is not None:
        require(rank == ndim, f"{label} must have {ndim} dimensions")
    if writable:
        require(flags & _WRITABLE, f"{label} must be writable")
    if contiguous:
        require(flags & _C_CONTIGUOUS, f"{label} must be C-contiguous")
    sizes, strides = (pointer_from(_field(array, field), i64) for field in (_SHAPE, _STRIDES))
    # Weights mapped from a file may start at any byte, so loads and stores assume no alignment.
    with when(flags & _ALIGNED == 0):
        for axis in loop(rank):
            is_whole = (strides[axis] % dtype.itemsize == 0) | (sizes[axis] == 1)
            require(is_whole, f"{label} must have strides of whole elements")
    return _array(name, array, dtype, ndim, rank, writable)


@subroutine
def _reach(sizes: Pointer, strides: Pointer, rank: Value, itemsize: Value) -> tuple[Value, Value]:
    """The offsets of an array's lowest byte, and of the one past its highest."""
    low, high, is_empty = Var(0), Var(itemsize), Var(False)
    for axis in loop(rank):
        distance = (sizes[axis] - 1) * strides[axis]
        low.value += select(distance < 0, distance, 0)
        high.value += select(distance > 0, distance, 0)
        is_empty.value |= sizes[axis] == 0
    return low.value, select(is_empty.value, low.value, high.value)


def _array(
    name: str, array: Pointer, dtype: DTypeLike, ndim: int | None, rank: Value, writable: bool
) -> Array:
    sizes, strides = (pointer_from(_field(array, field), i64) for field in (_SHAPE, _STRIDES))
    data = pointer_from(_field(array, _DATA), dtype)
    if bounds.are_checked():
        low, high = _reach(sizes, strides, rank, as_value(data.dtype.itemsize))
        start = data.as_integer()
        data.bounds = bounds.describe(name, start + low, start + high, writable=writable)
        if ndim is None:
            sizes = sizes.confined(f"the shape of {name}", rank * 8, writable=False)
            strides = strides.confined(f"the strides of {name}", rank * 8, writable=False)
    result = Array(data, (), (), rank, sizes, strides)
    axes = range(ndim or 0)
    return result._replace(
        shape=tuple(map(result.size, axes)), strides=tuple(map(result.stride, axes))
    )


def scalar_arg(name: str, dtype: DTypeLike) -> Value:
    """Declare the next argument: a Python number, which is converted to `dtype`."""
    number, label = _next_argument(name)
    type = value_type(dtype)
    if type.kind == "f":
        read, wide, place, expected = "PyFloat_AsDouble", f64, _REAL, "a real number"
    else:
        read, wide, place, expected = "PyLong_AsLongLong", i64, _INTEGER, "a 64-bit integer"
    found = Var(0, wide)
    with when(_field(number, _TYPE) == 0):
        found.value = _field(number, place, wide)
    with otherwise():
        found.value = call(read, wide, number.address)
        with when(found.value == -1):
            # Python's own TypeError or OverflowError stands if the conversion raised one.
            require(call("PyErr_Occurred", i64) == 0, f"{label} must be {expected}", TypeError)
    value = found.value
    result = cast(value, type)
    if type.kind in "iu":
        fits = (cast(result, i64) == value) & ((result < 0) == (value < 0))
        require(fits, f"{label} is out of range for {type}", OverflowError)
    return result


class PlannedArguments:
    """Declares the arguments of a kernel that only a table of steps calls.

    Whoever builds the table answers for them. Checks would double the time to compile a small
    kernel. The first argument must be a number.
    """

    def __init__(self) -> None:
        first = pointer_from(Pointer(Value(address, "%arguments"), i64).load(), u8)
        require(_field(first, _TYPE) == 0, "only a table of steps can call this kernel", TypeError)

    def array(self, dtype: DTypeLike, ndim: int) -> Array:
        return _array("an array", _next_argument("array")[0], dtype, ndim, cast(ndim, i64), True)

    def integer(self) -> Value:
        return _field(_next_argument("integer")[0], _INTEGER)

    def real(self) -> Value:
        return _field(_next_argument("real")[0], _REAL, f64)


def step_arg(name: str) -> Value:
    """Declare the next argument: another kernel's call, for `call_step`. It is 0 for None."""
    record, label = _next_argument(name)
    step = Var(0)
    with when(_field(record, _TYPE) == 0):
        step.value = _field(record, _INTEGER)
    with otherwise():
        is_none = record.as_integer() == symbol("_Py_NoneStruct", u8).as_integer()
        require(is_none, f"{label} must be None", TypeError)
    return step.value


def list_arg(name: str) -> Value:
    """Declare the next argument, a list, for calls of Python's C functions."""
    items, label = _next_argument(name)
    is_list = _field(items, _TYPE) == symbol("PyList_Type", u8).as_integer()
    require(is_list, f"{label} must be a list", TypeError)
    return items.address


def addresses_arg(name: str) -> tuple[Pointer, Value]:
    """Declare the next argument, a list: where its arrays start (else 0), and its length."""
    items = list_arg(name)
    count = call("PyList_Size", i64, items)
    addresses = scratch(i64, count)
    for place in loop(count):
        item = pointer_from(call("PyList_GetItem", i64, items, place), u8)
        addresses[place] = 0
        with when(_field(item, _TYPE) == symbol("opweave_ndarray", u8).as_integer()):
            addresses[place] = _field(item, _DATA)
    return addresses, count


def _to_python(result: Operand | None) -> Value:
    if result is None:
        none = symbol("_Py_NoneStruct", u8)
        call("Py_IncRef", None, none.address)
        return none.as_integer()
    value = as_value(result)
    if value.lanes != 1:
        raise TypeError(f"a kernel can return a scalar, not {value.type}")
    constructor, type = {
        "b": ("PyBool_FromLong", i64),
        "i": ("PyLong_FromLongLong", i64),
        "u": ("PyLong_FromUnsignedLongLong", u64),
        "f": ("PyFloat_FromDouble", f64),
    }[value.type.kind]
    return call(constructor, i64, cast(value, type))


def trace_kernel(title: str, trace: Callable[[], Operand | None]) -> str:
    """The IR of a CPython fast-call function whose body is what `trace` does."""
    module = Module(title)
    body = _Body(module)
    with tracing(body):
        returned = trace()
        result = None if returned is None else as_value(returned)
        if result is not None:
            body.emit(f"store {result.typed}, ptr %result")
        body.finish("ptr %arguments, ptr %result")
    module.globals[f"@{BODY}"] = f"@{BODY} = alias ptr (ptr, ptr), ptr @body"
    with tracing(Function(module, f"@{ENTRY}")) as entry:
        slot = entry.allocate_as("i64" if result is None else result.type.llvm)
        error, answer = Var(0), Var(0)
        with when(Value(i64, "%count") == body.count):
            outcome = call("body", address, Value(address, "%arguments"), Value(address, slot))
            error.value = Pointer(outcome, i64).as_integer()
        with otherwise():
            record = error_record(f"{title} takes {body.count} arguments", TypeError)
            error.value = Pointer(Value(address, record), i64).as_integer()
        with when(error.value == 0):
            if result is not None:
                result = emit(result.type, f"load {result.type.llvm}, ptr {slot}")
            answer.value = _to_python(result)
        with otherwise(), when(call("PyErr_Occurred", i64) == 0):
            details = pointer_from(error.value, i64)
            call("PyErr_SetString", None, pointer_from(details[0], i64).load(), details[1])
        parameters = "ptr %self, ptr %arguments, i64 %count"
        entry.finish(parameters, pointer_from(answer.value, i64).address.ref, exported=True)
    return str(module)
