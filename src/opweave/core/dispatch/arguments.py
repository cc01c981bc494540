"""Which Python values fit each type of a schema, and the form in which kernels get them.

Sizes and other integer lists reach kernels as tuples, NumPy scalars as Python numbers, and
devices as `device`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opweave.core import devices, dtypes, pytree
from opweave.core.dispatch.script_objects import FakeScriptObject
from opweave.core.generator import Generator
from opweave.core.symbolic import SymBool, SymFloat, SymInt
from opweave.core.tensor import Tensor
from opweave.core.typed_storage import is_storage
from opweave.schema import BaseType, ClassType, ListType, OptionalType, Parameter, Signature, Type

UNFIT: Any = object()
Converter = Callable[[Any], Any]
_PYTHON_TYPES = {
    bool: dtypes.bool,
    int: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
}


def as_number(value: Any) -> Any:
    if type(value) in _PYTHON_TYPES or isinstance(value, SymInt | SymFloat | SymBool):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    return next((kind(value) for kind in _PYTHON_TYPES if isinstance(value, kind)), UNFIT)


def as_scalar(value: Any) -> Any:
    if isinstance(value, Tensor):
        return UNFIT if value._shape or value.requires_grad else value.item()
    return as_number(value)


def as_int(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, Tensor):
        return value.item() if value._dtype.kind in "iu" and value.numel() == 1 else UNFIT
    number = as_number(value)
    return number if type(number) is int or isinstance(number, SymInt) else UNFIT


def as_float(value: Any) -> Any:
    number = as_scalar(value)
    if isinstance(number, int | float):
        return float(number)
    return number if isinstance(number, SymInt | SymFloat) else UNFIT


def as_bool(value: Any) -> Any:
    return bool(value) if isinstance(value, bool | np.bool_ | SymBool) else UNFIT


def as_dtype(value: Any) -> Any:
    if isinstance(value, type):
        return _PYTHON_TYPES.get(value, UNFIT)
    return value if isinstance(value, dtypes.dtype) else UNFIT


def as_device(value: Any) -> Any:
    if isinstance(value, devices.device):
        return value
    return devices.device(value) if type(value) in (str, int) else UNFIT


def as_storage(value: Any) -> Any:
    return value.untyped() if is_storage(value) else UNFIT


def _instance(kind: type, value: Any) -> Any:
    return value if isinstance(value, kind) else UNFIT


def _optional(convert: Converter, value: Any) -> Any:
    return None if value is None else convert(value)


def _integers(size: int | None, value: Any) -> Any:
    if type(value) is tuple:
        for item in value:
            if type(item) is not int:
                break
        else:
            return value
    return _sequence(as_int, tuple, size, value)


def _sequence(convert: Converter, container: type, size: int | None, value: Any) -> Any:
    if not isinstance(value, list | tuple):
        item = UNFIT if size is None else convert(value)
        return UNFIT if item is UNFIT else container([item] * (size or 1))
    items = []
    for item in value:
        items.append(converted := convert(item))
        if converted is UNFIT:
            return UNFIT
    return container(items)


_CONVERTERS: dict[str, Converter] = {
    "Tensor": partial(_instance, Tensor),
    "int": as_int,
    "SymInt": as_int,
    "float": as_float,
    "SymFloat": as_float,
    "bool": as_bool,
    "SymBool": as_bool,
    "Scalar": as_scalar,
    "complex": as_scalar,
    "str": partial(_instance, str),
    "ScalarType": as_dtype,
    "Device": as_device,
    "Layout": partial(_instance, devices.layout),
    "MemoryFormat": partial(_instance, devices.memory_format),
    "Generator": partial(_instance, Generator),
    "Storage": as_storage,
}
_ENUM_WORDS = {"ScalarType": dtypes.BY_NAME, "Layout": vars(devices), "MemoryFormat": vars(devices)}


@cache
def converter(kind: Type) -> Converter:
    """A function from a caller's value to the kernel's, or to `UNFIT`."""
    if isinstance(kind, OptionalType):
        return partial(_optional, converter(kind.elem))
    if isinstance(kind, ListType) and converter(kind.elem) is as_int:
        return partial(_integers, kind.size)
    if isinstance(kind, ListType):
        container = list if kind.is_tensor_like() else tuple
        return partial(_sequence, converter(kind.elem), container, kind.size)
    if isinstance(kind, BaseType) and kind.name in _CONVERTERS:
        return _CONVERTERS[kind.name]
    if isinstance(kind, ClassType):
        return lambda value: value if getattr(value, "_script_name", None) == kind.name else UNFIT
    return lambda value: value


def default_of(parameter: Parameter) -> Any:
    value = parameter.default_value
    if isinstance(value, str) and (words := _ENUM_WORDS.get(str(parameter.type.innermost()))):
        return words[value]
    return converter(parameter.type)(value)


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among a kernel's arguments or results, those in lists included."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is list:
            found += tensors_in(value)
    return found


def tensors_in_tree(tree: Any) -> list[Tensor]:
    """The tensors in containers of any kind, as users pass them."""
    return [each for each in pytree.tree_iter(tree) if isinstance(each, Tensor)]


def is_inexact(value: Any) -> bool:
    """Whether `value` is a tensor of a kind that has derivatives."""
    return isinstance(value, Tensor) and value._dtype.kind in "fc"


def keys_of(values: Sequence[Any]) -> int:
    keys = 0
    for value in values:
        if isinstance(value, Tensor):
            keys |= value._keys
        elif type(value) is list:
            keys |= keys_of(value)
    return keys


def object_keys(values: Sequence[Any]) -> int:
    """The keys that the fake script objects among a kernel's arguments bring."""
    flat = (each for value in values for each in (value if type(value) is tuple else (value,)))
    return FakeScriptObject._keys if any(isinstance(x, FakeScriptObject) for x in flat) else 0


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A kernel's arguments or results with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is not tuple and type(value) is not list:
        return value
    items = []
    for item in value:
        if isinstance(item, Tensor):
            item = function(item)
        elif type(item) is list or type(item) is tuple:
            item = map_tensors(function, item)
        items.append(item)
    return items if type(value) is list else tuple(items)


def split_arguments(
    schema: Signature, args: Sequence[Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A kernel's arguments as a caller would write them, without the defaults that may go."""

    def is_default(parameter: Parameter, value: Any) -> bool:
        if not parameter.has_default_value():
            return False
        default = default_of(parameter)
        return type(value) is type(default) and value == default

    positional, keywords, needed = [], {}, 0
    for parameter, value in zip(schema.arguments, args, strict=True):
        written = list(value) if type(value) is tuple and parameter.type.is_list_like() else value
        if not parameter.kwarg_only:
            positional.append(written)
            needed = needed if is_default(parameter, value) else len(positional)
        elif not is_default(parameter, value):
            keywords[parameter.name] = written
    return tuple(positional[:needed]), keywords
