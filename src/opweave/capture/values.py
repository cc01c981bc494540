"""The kinds of value that a trace tells apart.

A trace holds ordinary Python objects. Those that it made itself are used directly. One from
outside is only a handle: it is read through guards, and writes to it wait until the graph has run.
Fakes stand for tensors, and symbols for numbers that vary.
"""

from __future__ import annotations

import enum
import operator
import re
import types
from collections import OrderedDict
from typing import Any

import numpy as np

from opweave.capture.bytecode.frames import Marker
from opweave.core import devices, dtypes
from opweave.core.dispatch.namespaces import OpOverloadPacket
from opweave.core.dispatch.overload import OpOverload
from opweave.core.symbolic import SymBool, SymFloat, SymInt
from opweave.core.type_info import finfo, iinfo
from opweave.library.custom import CustomOpDef

SYMBOLIC: dict[type, type] = {SymInt: int, SymFloat: float, SymBool: bool}
NUMBERS = frozenset({int, float, bool, *SYMBOLIC})
# Immutable values of which there is one object each.
SINGLETONS = frozenset(
    {type(None), bool, type(...), type(NotImplemented), Marker, types.CodeType, re.Pattern}
    | {dtypes.dtype, devices.layout, devices.memory_format}
)
# Immutable values that hold nothing else. Python may operate on them while tracing.
ATOMS = SINGLETONS | frozenset(
    {int, float, complex, str, bytes, range, devices.device, finfo, iinfo}
    | {np.dtype(code).type for code in "?bhilBHILefd"}
)
NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
BOUND_NATIVELY = (types.BuiltinMethodType, types.MethodWrapperType)
# Guarded by identity alone.
PINNED = (
    *(type, types.ModuleType, enum.Enum, property, staticmethod, classmethod, np.ufunc),
    *(*NATIVE_METHODS, *NATIVE_FIELDS, types.ClassMethodDescriptorType, types.UnionType),
    *(operator.itemgetter, operator.attrgetter),
)
CONTAINERS = (OrderedDict, dict, list, set, types.MappingProxyType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` that asks the value nothing."""
    return issubclass(type(value), kinds)


def is_builtin(kind: type) -> bool:
    """Whether a class is written in C, so that its attributes never change."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def is_builtin_function(value: Any) -> bool:
    """Whether a value is a function that is written in C, and not a method of an instance."""
    return type(value) is types.BuiltinFunctionType and is_a(
        value.__self__, (types.ModuleType, type, type(None))
    )


def builtin_base(kind: type) -> type:
    return next(filter(is_builtin, kind.__mro__))


def container_base(value: Any) -> Any:
    return next((base for base in CONTAINERS if is_a(value, base)), None)


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    return type(value) in ATOMS or is_a(value, (type, enum.Enum))


def name_of(function: Any) -> str:
    kind = type(function)
    if is_a(function, (OpOverload, OpOverloadPacket, CustomOpDef)):
        return str(function._opoverload if is_a(function, CustomOpDef) else function)
    named = (types.FunctionType, types.BuiltinFunctionType, *NATIVE_METHODS)
    return function.__qualname__ if is_a(function, type) or kind in named else f"a {kind.__name__}"
