"""Calls kernels that were written against `include/opweave.h`, whose layouts these mirror."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.tensor import Tensor
from opweave.library.results import from_results, returned_arguments
from opweave.operators.declare.primitive import check_writable

ABI_VERSION = 1
_MAX_DIMENSIONS = 64
_DTYPES = (
    *(dtypes.bool, dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64),
    *(dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64),
    *(dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64),
    *(dtypes.complex64, dtypes.complex128),
)
_RESULT_TYPES = ("Tensor", "int", "SymInt", "bool", "float")
_ARGUMENT_TYPES = (*_RESULT_TYPES, "ScalarType", "str", "int[]", "SymInt[]")


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("dtype", c_int32), ("ndim", c_int32)),
        *(("sizes", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("numel", c_int64)),
    )


class _Value(ctypes.Structure):
    _fields_ = (
        *(("tensor", _Tensor), ("integer", c_int64), ("real", c_double)),
        *(("integers", POINTER(c_int64)), ("text", c_char_p), ("is_none", c_int32)),
    )


_Allocate = ctypes.CFUNCTYPE(c_void_p, c_int32, c_int32, c_int32, POINTER(c_int64))


class _Call(ctypes.Structure):
    _fields_ = (
        ("arguments", POINTER(_Value)),
        ("results", POINTER(_Value)),
        ("allocate", _Allocate),
    )


_Kernel = ctypes.CFUNCTYPE(c_char_p, POINTER(_Call))
AddOperator = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)


class Api(ctypes.Structure):
    _fields_ = (("add_operator", AddOperator),)


def _int64(number: int) -> int:
    if not -(1 << 63) <= number < 1 << 63:
        raise RuntimeError(f"{number} does not fit in the 64 bits that a C kernel gets")
    return number


def _integers(numbers: Sequence[int]) -> Any:
    return (c_int64 * len(numbers))(*map(_int64, numbers))


def _code(dtype: dtypes.dtype) -> int:
    if dtype not in _DTYPES:
        raise NotImplementedError(f"a C kernel can't take {dtype}")
    return _DTYPES.index(dtype)


def _described(tensor: Tensor) -> _Tensor:
    array, shape = tensor._array, tensor._shape
    if not array.flags.aligned:
        raise RuntimeError("a C kernel can't take a tensor on unaligned memory: clone() it first")
    sizes, strides = _integers(shape), _integers(tensor.stride())
    return _Tensor(array.ctypes.data, _code(tensor._dtype), len(shape), sizes, strides, array.size)


def _packed(value: Any) -> _Value:
    if value is None:
        return _Value(is_none=1)
    if isinstance(value, Tensor):
        return _Value(tensor=_described(value))
    if isinstance(value, tuple):
        return _Value(integers=_integers(value), integer=len(value))
    if isinstance(value, str):
        return _Value(text=(text := value.encode()), integer=len(text))
    if isinstance(value, float):
        return _Value(real=value)
    return _Value(integer=_code(value) if isinstance(value, dtypes.dtype) else _int64(value))


class _Results:
    """What one call returns, as its kernel fills it in."""

    def __init__(self, kernel: CKernel) -> None:
        self.kernel = kernel
        self.values = (_Value * len(kernel.kinds))()
        self.tensors: dict[int, Tensor] = {}
        self.failure: Exception | None = None

    def allocate(self, index: int, code: int, ndim: int, sizes: Any) -> int | None:
        # An exception can't cross the kernel, so it waits until that has returned.
        try:
            self.tensors[index] = self._zeros(index, code, ndim, sizes)
            self.values[index].tensor = _described(self.tensors[index])
        except Exception as error:  # noqa: BLE001
            self.failure = self.failure or error
            return None
        return ctypes.addressof(self.values[index])

    def _zeros(self, index: int, code: int, ndim: int, sizes: Any) -> Any:
        name = self.kernel.op.name()
        if index not in self.kernel.new_tensors or index in self.tensors:
            raise RuntimeError(f"{name} allocated result {index}, which is no new tensor, or twice")
        if not (0 <= code < len(_DTYPES) and 0 <= ndim <= _MAX_DIMENSIONS and (sizes or not ndim)):
            raise RuntimeError(f"{name} asked for a bad tensor: dtype {code}, {ndim} dimensions")
        return aten.zeros(sizes[:ndim] if ndim else (), dtype=_DTYPES[code], device="cpu")

    def result(self, index: int) -> Any:
        kind, value = self.kernel.kinds[index], self.values[index]
        if kind != "Tensor":
            return {"float": value.real, "bool": bool(value.integer)}.get(kind, value.integer)
        if index not in self.tensors:
            raise RuntimeError(f"{self.kernel.op.name()} did not allocate its result {index}")
        return self.tensors[index]


class CKernel:
    """The function at `address`, as a kernel of `op`."""

    def __init__(self, op: OpOverload, address: int) -> None:
        self.op, self.function = op, _Kernel(address)
        self.kinds = [str(each.type) for each in op._schema.returns]
        self.owners = returned_arguments(op)
        self.new_tensors = [
            i for i, kind in enumerate(self.kinds) if kind == "Tensor" and self.owners[i] is None
        ]
        taken = [
            f"{each.type.innermost()}{'[]' * str(each.type).count('[')}"
            for each in op._schema.arguments
        ]
        unsupported = {*taken} - {*_ARGUMENT_TYPES} | {*self.kinds} - {*_RESULT_TYPES}
        unsupported |= {str(each.type) for each in op._schema.arguments if "?[" in str(each.type)}
        if unsupported or op._schema.declared.is_view:
            what = ", ".join(sorted(unsupported)) or "views"
            raise NotImplementedError(f"a C kernel can't use {what}, as in {op._schema}")

    def __call__(self, *args: Any) -> Any:
        for index in self.op.written:
            if isinstance(args[index], Tensor):
                check_writable(args[index])
        arguments, results = (_Value * len(args))(*map(_packed, args)), _Results(self)
        message = self.function(_Call(arguments, results.values, _Allocate(results.allocate)))
        if results.failure is not None:
            raise results.failure
        if message is not None:
            raise RuntimeError(f"{self.op.name()}: {message.decode(errors='replace')}")
        return from_results(
            [results.result(i) if own is None else args[own] for i, own in enumerate(self.owners)]
        )
