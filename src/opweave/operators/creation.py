"""Tensors made from Python numbers, nested sequences and arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opweave.core import devices, dtypes, geometry, promotion
from opweave.core.dispatch.arguments import UNFIT, as_dtype
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.state import state
from opweave.core.storage import Array, UntypedStorage
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor, on_storage
from opweave.kernels import elementwise
from opweave.operators import views
from opweave.operators.declare import Expose, Spec, view
from opweave.operators.declare.batching import along
from opweave.operators.declare.spec import quiet_context
from opweave.operators.dlpack import from_dlpack, is_producer
from opweave.operators.numpy_exchange import from_numpy, frombuffer

Device = devices.device | str | None
_NUMBERS = frozenset({bool, int, float, complex})

# Shows modes and tracers a tensor that no operator made.
lift_fresh = view("lift_fresh(Tensor(a) self) -> Tensor(a)", expose=Expose.NOWHERE)(
    views.alias.rule
)
lift_fresh.detaches = True
lift_fresh.derivatives()
lift_fresh.batching(along())


class _Scan:
    """Walks nested data once, noting its dtypes and replacing tensors with their arrays."""

    def __init__(self) -> None:
        self.dtypes: set[dtypes.dtype] = set()
        self.is_traced = False

    def visit(self, data: Any, depth: int = 0) -> Any:
        if isinstance(data, Symbolic) or (isinstance(data, Tensor) and data._array is None):
            self.is_traced = True
            self.dtypes.add(promotion.result_type(data))
            return data
        if isinstance(data, Tensor):
            self.dtypes.add(data._dtype)
            return data._array.reshape(()) if data._array.size == 1 else data._array
        if isinstance(data, np.ndarray | np.generic):
            self.dtypes.add(dtypes.from_numpy(data.dtype.newbyteorder("=")))
            return data
        if isinstance(data, int | float | complex):
            self.dtypes.add(promotion.number_dtype(data))
            return data
        if isinstance(data, str | bytes):
            raise (ValueError if depth else TypeError)(f"a tensor can't hold {type(data).__name__}")
        if not (isinstance(data, Sequence) or hasattr(data, "__array__")):
            raise RuntimeError(f"Could not infer dtype of {type(data).__name__}")
        if not isinstance(data, Sequence):
            return self.visit(np.asarray(data), depth)
        if depth >= geometry.MAX_DIMS:
            raise ValueError(f"the data is nested more than {geometry.MAX_DIMS} deep")
        if (kinds := set(map(type, data))) <= _NUMBERS:
            self.dtypes.update(promotion.number_dtype(kind()) for kind in kinds)
            return data
        return [self.visit(item, depth + 1) for item in data]

    def dtype(self) -> dtypes.dtype:
        return reduce(promotion.promote_types, self.dtypes or [dtypes.get_default_dtype()])


def _to_array(data: Any, dtype: dtypes.dtype) -> Array:
    if dtype is dtypes.float8_e4m3fn:  # it has no infinity, and a cast saturates where NumPy won't
        return elementwise.converted(_to_array(data, dtypes.float32), dtype.numpy)
    try:
        return np.array(data, dtype.numpy, order="C")
    except OverflowError as error:
        if dtype is dtypes.uint8 and np.abs(wide := np.array(data, float)).max() <= 255:
            return wide.astype(np.int64).astype(dtype.numpy)  # negative numbers wrap, as in `full`
        raise RuntimeError(
            f"a value can't be converted to {dtype} without overflow: {error}"
        ) from None
    except ValueError as error:
        kind = RuntimeError if "NaN" in str(error) else ValueError
        raise kind(f"can't make a tensor of {dtype} from this data: {error}") from None


def _assembled(data: Any, dtype: dtypes.dtype, device: devices.device) -> Any:
    """Data with symbolic numbers or traced tensors in it, built by operators."""
    if isinstance(data, Tensor):
        return (data.reshape(()) if data.numel() == 1 else data).detach().to(device, dtype)
    if isinstance(data, Symbolic):
        # A number that a float can't hold becomes infinite, where a fill would refuse it.
        wide = dtypes.float64 if dtype.kind == "f" else dtype
        return aten.scalar_tensor(data, dtype=wide, device=device).to(dtype)
    if isinstance(data, list):
        return aten.stack([_assembled(item, dtype, device) for item in data])
    return tensor(data, dtype=dtype, device=device)


@overridable
def tensor(
    data: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A new leaf tensor with a copy of `data`."""
    if is_producer(data):
        data, device = from_dlpack(data), device or state.default_device
    if isinstance(data, Tensor):
        return data.detach().to(device, dtype, copy=True).requires_grad_(requires_grad)
    place = devices.get_default_device() if device is None else devices.device(device)
    scan = _Scan()
    values = scan.visit(data)
    element = scan.dtype() if dtype is None else checked_dtype(dtype)
    if scan.is_traced:
        made = _assembled(values, element, place)
    else:
        array = quiet_context().run(_to_array, values, element)
        made = aten.lift_fresh(Spec(array.shape, element).realize(array))
    return (made if place == devices.CPU else made.to(place)).requires_grad_(requires_grad)


def checked_dtype(dtype: Any) -> dtypes.dtype:
    if (element := as_dtype(dtype)) is UNFIT:
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    return element


def _is_shareable(data: Any) -> bool:
    if not (isinstance(data, np.ndarray) and data.dtype.isnative and data.itemsize):
        return False
    return all(step >= 0 and step % data.itemsize == 0 for step in data.strides)


@overridable
def as_tensor(data: Any, dtype: dtypes.dtype | None = None, device: Device = None) -> Tensor:
    """`data` as a tensor, on the same memory and in the same graph where that is possible."""
    if _is_shareable(data):
        data = from_numpy(data)
    elif is_producer(data):
        data = from_dlpack(data)
    if isinstance(data, Tensor):
        return data.to(device or state.default_device, dtype)
    return tensor(data, dtype=dtype, device=device)


def _on_memory_of(obj: Any, dtype: dtypes.dtype) -> Tensor | None:
    """A tensor that shares the memory of `obj`, if it has any. Raw bytes are read as `dtype`."""
    if isinstance(obj, Tensor):
        return obj
    if isinstance(obj, np.ndarray | np.generic):
        return from_numpy(np.asarray(obj)) if _is_shareable(obj) else None
    if is_producer(obj):
        return from_dlpack(obj)
    if isinstance(obj, UntypedStorage):
        count, rest = divmod(obj._nbytes, dtype.itemsize)
        if rest:
            raise ValueError(f"a storage of {obj._nbytes} bytes holds no whole number of {dtype}")
        return on_storage(obj, dtype, (count,), None, 0)
    try:
        buffer = memoryview(obj)
    except TypeError:
        return None
    if not buffer.nbytes:
        return from_numpy(np.empty(0, dtype.numpy))
    return frombuffer(buffer, dtype=dtype)


@overridable
def asarray(
    obj: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: Device = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """`obj` as a tensor. Memory is shared if possible, unless `copy` demands or forbids that."""
    shared = _on_memory_of(obj, checked_dtype(dtype or dtypes.get_default_dtype()))
    if shared is None:
        if copy is False:
            raise ValueError(f"a tensor can't share the memory of this {type(obj).__name__}")
        return tensor(obj, dtype=dtype, device=device, requires_grad=bool(requires_grad))
    result = shared.to(device or state.default_device, dtype, copy=bool(copy))
    if copy is False and result is not shared:
        raise ValueError(
            f"{shared.dtype} on {shared.device} can't become {result.dtype} on {result.device} "
            "without a copy"
        )
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.detach().requires_grad_(requires_grad)
