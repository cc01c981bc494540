"""Turning a list of samples into a batch of tensors with the samples' structure."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

import opweave
from opweave.core.tensor import Tensor

Collators = Mapping[Any, Callable[..., Any]]
_NOT_NUMERIC = "SUO"


def _like(model: Any, contents: Any) -> Any:
    """A dict or list of `contents` as a container of the model's class, where that can be made."""
    if isinstance(model, tuple):
        return type(model)(*contents) if hasattr(model, "_fields") else contents
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(contents)
        twin: Any = copy.copy(model)  # keeps whatever else the container holds
        for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
            twin[key] = value
        return twin
    except TypeError:
        return contents


def _refuse(kind: Any) -> TypeError:
    return TypeError(
        "default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; "
        f"found {kind}"
    )


def collate(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Any:
    """Walk the samples' dicts and sequences, and join the leaves as `collate_fn_map` says."""
    first, table = batch[0], collate_fn_map or {}
    for kind in (type(first), *table):
        if kind in table and isinstance(first, kind):
            return table[kind](batch, collate_fn_map=collate_fn_map)
    if isinstance(first, Mapping):
        columns = {key: [sample[key] for sample in batch] for key in first}
        return _like(first, {k: collate(v, collate_fn_map=table) for k, v in columns.items()})
    if not isinstance(first, Sequence) or isinstance(first, str):
        raise _refuse(type(first))
    if len(lengths := {len(sample) for sample in batch}) > 1:
        raise RuntimeError(
            f"each element in list of batch should be of equal size, but got {sorted(lengths)}"
        )
    return _like(first, [collate(each, collate_fn_map=table) for each in zip(*batch, strict=True)])


def _stack_arrays(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Any:
    if batch[0].dtype.kind in _NOT_NUMERIC:
        raise _refuse(batch[0].dtype)
    return collate([opweave.as_tensor(each) for each in batch], collate_fn_map=collate_fn_map)


def _stack_tensors(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Tensor:  # noqa: ARG001
    return opweave.stack(batch)


# The first entry that a leaf is an instance of applies. Programs may add their own.
default_collate_fn_map: dict[Any, Callable[..., Any]] = {
    Tensor: _stack_tensors,
    np.ndarray: _stack_arrays,
    (np.bool_, np.number, np.object_): lambda batch, **_: opweave.as_tensor(batch),
    float: lambda batch, **_: opweave.tensor(batch, dtype=opweave.float64),
    int: lambda batch, **_: opweave.tensor(batch),
    str: lambda batch, **_: batch,
    bytes: lambda batch, **_: batch,
}


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the samples' tensors, arrays and numbers along a new first dimension."""
    return collate(batch, collate_fn_map=default_collate_fn_map)


def only_stacks_tensors(collate_fn: Callable[..., Any]) -> bool:
    """Whether a function is known to turn tuples of tensors into a list of their stacks."""
    table = default_collate_fn_map
    is_untouched = table.get(Tensor) is _stack_tensors and not any(
        issubclass(tuple, k) for k in table
    )
    return collate_fn is default_collate and is_untouched


def default_convert(data: Any) -> Any:
    """Replace the numeric NumPy values in one sample with tensors."""
    if isinstance(data, np.ndarray | np.generic):
        return data if data.dtype.kind in _NOT_NUMERIC else opweave.as_tensor(data)
    if isinstance(data, Mapping):
        return _like(data, {key: default_convert(data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _like(data, [default_convert(each) for each in data])
    return data
