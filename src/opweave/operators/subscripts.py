"""`tensor[key]` and `tensor[key] = value`, as calls to operators.

Integers, slices and `None` make views. The tensors that remain go to `index` or `index_put_`.
Unlike in NumPy, an integer never counts as one of those, so it never reorders dimensions.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.arguments import UNFIT, as_number
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.interpreters import Wrapper
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import OVERRIDES, handle_torch_function, has_torch_function
from opweave.core.dispatch.public import tensor_method
from opweave.core.state import state
from opweave.core.symbolic import SymBool, SymFloat, SymInt
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.creation import tensor
from opweave.operators.declare.spec import quiet_context
from opweave.operators.factories import element
from opweave.operators.indexing import is_mask

_BASIC = frozenset({int, slice, NoneType, EllipsisType})
_PLAIN = _BASIC | {Tensor}
_BOUNDS = frozenset({int, NoneType})
# A shorter list that holds more than numbers stands for a tuple, as it once did in NumPy.
_LONGEST_TUPLE_LIKE = 31


def _items(key: Any) -> tuple[Any, ...]:
    if isinstance(key, tuple):
        return tuple(key)
    if isinstance(key, list) and len(key) <= _LONGEST_TUPLE_LIKE:
        parts = (Tensor, Sequence, np.ndarray, slice, NoneType, EllipsisType)
        if any(type(item) is not int and isinstance(item, parts) for item in key):
            warnings.warn(
                "a list that holds sequences, tensors or slices indexes as a tuple does, which "
                "is deprecated: write x[tuple(items)]",
                stacklevel=3,
            )
            return tuple(key)
    return (key,)


def _from_sequence(item: Any) -> Tensor:
    if isinstance(item, range):
        item = np.arange(item.start, item.stop, item.step)
    positions = tensor(item, device="cpu")
    return positions if is_mask(positions) else positions.to(dtypes.int64)


def _normalized(item: Any) -> Any:
    """An item as an integer, a slice, `None`, an ellipsis, a bool or a tensor."""
    if type(item) in _BASIC or isinstance(item, Tensor | bool | SymInt):
        return item
    if isinstance(item, np.bool_ | SymBool):
        return bool(item)
    if isinstance(item, Sequence | np.ndarray):
        return _from_sequence(item)
    if hasattr(type(item), "__index__"):
        return operator.index(item)
    raise IndexError(
        "only integers, slices (`:`), ellipsis (`...`), None, bools and integer or boolean "
        f"tensors are valid indices, not {type(item).__name__}"
    )


def _has_value(index: Tensor) -> bool:
    """Whether `item()` gives one number for it, which in an export is a symbol."""
    while isinstance(index, Wrapper):
        if index._interpreter.transform is TransformType.Vmap:
            return False
        index = index._inner
    return index._array is not None or (state.exporting and not index.is_meta)


def _resolved(items: tuple[Any, ...]) -> tuple[list[Any], int]:
    """The normalized items, and the number of dimensions that they index."""
    found = [_normalized(item) for item in items]
    has_arrays = any(
        type(item) is bool or (isinstance(item, Tensor) and (item._shape or is_mask(item)))
        for item in found
    )
    count = 0
    for place, item in enumerate(found):
        if not isinstance(item, Tensor):
            count += not (item is None or item is ... or type(item) is bool)
        elif is_mask(item):
            count += item.ndim
        else:
            count += 1
            # Alone, an index that stays a tensor selects the same elements, but as a copy.
            if not item._shape and item._dtype.kind in "iu" and (has_arrays or _has_value(item)):
                found[place] = item.item()
    return found, count


def _bound(value: Any) -> Any:
    if value is None or isinstance(value, SymInt):
        return value
    if isinstance(value, Tensor) and value._dtype.kind in "iu" and value.numel() == 1:
        return value.item()  # which is symbolic under a tracer
    if not hasattr(type(value), "__index__"):
        raise TypeError(f"slice indices must be integers or None, not {type(value).__name__}")
    return operator.index(value)


def _sliced(view: Tensor, dim: int, item: slice) -> Any:
    start, stop, step = item.start, item.stop, item.step
    if type(start) not in _BOUNDS or type(stop) not in _BOUNDS:
        start, stop = _bound(start), _bound(stop)
    if step is None:
        if start is None and stop is None:
            return view
        step = 1
    elif (step := _bound(step)) <= 0:
        raise ValueError(f"a slice's step must be greater than zero, not {step}: use flip()")
    return aten.slice.Tensor.routes[state.keys | view._keys](view, dim, start, stop, step)


def _apply(self: Tensor, items: Sequence[Any], is_basic: bool) -> tuple[Any, list[Tensor | None]]:
    """The view that the basic items select, and the tensors that index it further."""
    if is_basic:
        count = len(items) - items.count(None) - items.count(...)
    else:
        items, count = _resolved(tuple(items))
    if (spare := len(self._shape) - count) < 0:
        hint = "" if self._shape else ": use item() for the value"
        raise IndexError(f"too many indices for tensor of dimension {len(self._shape)}{hint}")
    view, dim, covered = self, 0, 0
    indices: list[Tensor | None] = []
    for item in items:
        kind = type(item)
        if kind is slice:
            view = _sliced(view, dim, item)
            dim += 1
        elif kind is int or kind is SymInt:
            size = view._shape[dim]
            if type(size) is kind is int and not -size <= item < size:
                own = len(self._shape) - len(view._shape) + dim  # as the caller counts
                raise IndexError(
                    f"index {item} is out of bounds for dimension {own} with size {size}"
                )
            view = aten.select.int.routes[state.keys | view._keys](view, dim, item)
        elif item is None:
            view = aten.unsqueeze.default.routes[state.keys | view._keys](view, dim)
            dim += 1
        elif item is ...:
            dim, spare = dim + spare, 0
        else:
            if kind is bool or (is_mask(item) and not item._shape):
                # A lone truth value adds a dimension, and keeps or drops its one element.
                view = aten.unsqueeze.default.call((view, dim))
                if kind is bool:
                    item = aten.zeros([int(item)], dtype=dtypes.int64, device=self.device)
                else:
                    item = item.to(dtypes.bool).reshape(1)
            indices += [*[None] * (dim - covered), item]
            covered = dim = dim + (item.ndim if is_mask(item) else 1)
    return view, indices


# These two look for overrides themselves: `overridable` would search every slice of every key.
@tensor_method
def __getitem__(self: Tensor, key: Any) -> Tensor:
    keys, kind = state.keys | self._keys, type(key)
    view: Tensor
    if kind is int and not keys & OVERRIDES:
        view = aten.select.int.routes[keys](self, 0, key)
        return view
    items = key if kind is tuple else (key,) if kind in _PLAIN else _items(key)
    is_basic = _BASIC.issuperset(map(type, items))
    may_override = keys & OVERRIDES or not (is_basic or _PLAIN.issuperset(map(type, items)))
    if may_override and has_torch_function((self, key)):
        view = handle_torch_function(__getitem__, (self, key), self, key)
        return view
    view, indices = _apply(self, items, is_basic)
    if indices:
        view = aten.index.Tensor.call((view, indices))
    elif view is self:
        view = aten.alias.default.routes[keys](self)
    return view


def _assigned_number(value: Any, target: Tensor) -> Any:
    dtype = target._dtype
    if (number := as_number(value)) is UNFIT:
        raise TypeError(f"can't assign a {type(value).__name__} to a tensor of {dtype}")
    if dtype.kind == "f" and dtype.itemsize < 4:
        # Masks such as -1e9 are assigned to narrow floats, and become infinite.
        if type(number) in (int, float):
            return float(quiet_context().run(element(number, dtypes.float64).astype, dtype.numpy))
        if type(number) in (SymInt, SymFloat):
            return aten.scalar_tensor(number, dtype=dtypes.float64, device=target.device).to(dtype)
    return number


def _without_leading_ones(value: Tensor, ndim: int) -> Tensor:
    dropped = 0
    while value.ndim - dropped > ndim and known(value._shape[dropped] == 1):
        dropped += 1
    return value.view(value._shape[dropped:]) if dropped else value


@tensor_method
def __setitem__(self: Tensor, key: Any, value: Any) -> None:
    kind, is_tensor = type(key), isinstance(value, Tensor)
    keys = state.keys | self._keys | (value._keys if is_tensor else 0)
    items = key if kind is tuple else (key,) if kind in _PLAIN else _items(key)
    is_basic = _BASIC.issuperset(map(type, items))
    is_plain = is_basic and (is_tensor or type(value) in (int, float, bool))
    if (keys & OVERRIDES or not is_plain) and has_torch_function((self, key, value)):
        handle_torch_function(__setitem__, (self, key, value), self, key, value)
        return
    if not is_tensor:
        value = _assigned_number(value, self)
        is_tensor = isinstance(value, Tensor)
    if key is False:
        return
    view, indices = _apply(self, items, is_basic)
    if indices:
        value = _without_leading_ones(value, 0) if is_tensor else view.new_full((), value)
        aten.index_put_.default.call((view, indices, value, False))
    elif is_tensor:
        aten.copy_.default.call((view, _without_leading_ones(value, len(view._shape)), False))
    else:
        aten.fill_.Scalar.routes[state.keys | view._keys](view, value)


@tensor_method
def __delitem__(self: Tensor, key: Any) -> None:
    raise TypeError("a tensor's items can't be deleted")
