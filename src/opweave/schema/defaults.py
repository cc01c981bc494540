"""The Python values of the defaults written in schemas."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

from opweave.schema.errors import SchemaError
from opweave.schema.types import BaseType, OptionalType, Type

STRING_PATTERN = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}

# The words that stand for enum members, with the numbers that PyTorch prints for them.
ENUM_CODES = {
    "ScalarType": {
        **{"uint8": 0, "int8": 1, "int16": 2, "short": 2, "int32": 3, "int": 3},
        **{"int64": 4, "long": 4, "float16": 5, "half": 5, "float32": 6, "float": 6},
        **{"float64": 7, "double": 7, "complex32": 8, "chalf": 8},
        **{"complex64": 9, "cfloat": 9, "complex": 9, "complex128": 10, "cdouble": 10},
        **{"bool": 11, "bfloat16": 15},
    },
    "Layout": {"strided": 0},
    "MemoryFormat": {
        "contiguous_format": 0,
        "preserve_format": 1,
        "channels_last": 2,
        "channels_last_3d": 3,
    },
}
_CONSTANTS = {"True": True, "False": False, "Mean": 1}
_NUMBER_PATTERN = r"-?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?j?"
_NUMERIC_TYPES = frozenset(
    {"Scalar", "int", "float", "bool", "complex", "SymInt", "SymFloat", "SymBool", "DeviceIndex"}
)


@functools.lru_cache(maxsize=1024)
def evaluate_default(text: str, type_: Type) -> Any:
    """The value of the default `text` for `type_`. A list is a tuple, as results are shared."""
    if text == "None":
        return None
    list_type = type_.is_list_like()
    if list_type is None:
        return _single_value(text, type_)
    if text.startswith("[") and text.endswith("]"):
        return tuple(_single_value(item, list_type.elem) for item in _split_items(text[1:-1]))
    if list_type.size is None:
        raise SchemaError(f"expected a list as the default of {type_}, found {text!r}")
    return (_single_value(text, list_type.elem),) * list_type.size


def _split_items(text: str) -> list[str]:
    pieces = re.findall(rf"{STRING_PATTERN}|,|[^,\s]+", text, re.DOTALL)
    items, commas = pieces[::2], pieces[1::2]
    if pieces and commas != [","] * (len(items) - 1):
        raise SchemaError(f"expected values separated by commas, found {text!r}")
    return items


def _single_value(text: str, type_: Type) -> Any:
    if text == "None":
        return None
    required = type_.elem if isinstance(type_, OptionalType) else type_
    name = required.name if isinstance(required, BaseType) else ""
    if name in ("str", "Device", "Any") and re.fullmatch(STRING_PATTERN, text, re.DOTALL):
        return re.sub(r"\\([0-7]{3}|.)", _unescape, text[1:-1], flags=re.DOTALL)
    if text in ENUM_CODES.get(name, ()):
        return text
    if name in _NUMERIC_TYPES or name in ENUM_CODES or name == "Any":
        if text in _CONSTANTS:
            return _CONSTANTS[text]
        if re.fullmatch(_NUMBER_PATTERN, text):
            return _number(text, name)
    raise SchemaError(f"expected a default of type {type_}, found {text!r}")


def _unescape(match: re.Match[str]) -> str:
    escaped = match[1]
    return chr(int(escaped, 8)) if len(escaped) == 3 else ESCAPES.get(escaped, escaped)


def _number(text: str, type_name: str) -> int | float | complex:
    value = float(text.removesuffix("j"))
    if not math.isfinite(value):
        raise SchemaError(f"expected a finite default, found {text!r}")
    if text.endswith("j"):
        return complex(0, value)
    if type_name in ("float", "SymFloat") or not text.removeprefix("-").isdigit():
        return value
    if len(text) > len(str(-(2**63))) or not -(2**63) <= int(text) < 2**63:
        raise SchemaError(f"expected a default that fits in 64 bits, found {text!r}")
    return int(text)
