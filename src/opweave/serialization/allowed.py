"""What a checkpoint may name when it is loaded with `weights_only`.

Python's and NumPy's own constructors would allocate without limit or read pointers from the file,
so stand-ins that accept only what pickling produces are called in their place.
"""

from __future__ import annotations

import _compat_pickle
import codecs
import contextlib
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod
from pickle import UnpicklingError
from typing import Any

import numpy as np

from opweave.core.devices import device
from opweave.core.geometry import Size
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.nn.parameter import Parameter
from opweave.operators.legacy import TENSOR_TYPES
from opweave.serialization import names
from opweave.serialization.names import Name
from opweave.torch_version import TorchVersion

# A class or function, alone or with the dotted name that files use for it.
SafeGlobal = Callable[..., Any] | tuple[Callable[..., Any], str]
_trusted: list[SafeGlobal] = []


def add_safe_globals(safe_globals: Iterable[SafeGlobal]) -> None:
    """Let checkpoints call these functions, and make instances of these classes."""
    _trusted.extend([each for each in safe_globals if each not in _trusted])


def get_safe_globals() -> list[SafeGlobal]:
    """What `add_safe_globals` has added."""
    return list(_trusted)


def clear_safe_globals() -> None:
    """Forget what `add_safe_globals` has added."""
    _trusted.clear()


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[SafeGlobal]) -> Iterator[None]:
    """`add_safe_globals` for the length of a `with` block."""
    added = list(safe_globals)
    _trusted.extend(added)
    try:
        yield
    finally:
        for each in added:
            if each in _trusted:
                _trusted.remove(each)


def find_trusted(module: str, name: str) -> Any:
    """The object that the user has allowed under this name, if any."""
    for entry in get_safe_globals():
        value, known_as = entry if isinstance(entry, tuple) else (entry, None)
        if f"{module}.{name}" == (known_as or f"{value.__module__}.{value.__qualname__}"):
            return value
        if names.is_in("torch", module) and names.is_known_as(value, module, name):
            return value
    return None


def modern_name(module: str, name: str) -> Name:
    """Protocol 2 has Python 2's names, such as `__builtin__.xrange`."""
    renamed = _compat_pickle.NAME_MAPPING.get((module, name))
    return renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)


def _checked(make: Callable[..., Any], kinds: tuple[type, ...], *args: Any) -> Any:
    for each in args:
        if type(each) not in kinds:
            raise UnpicklingError(f"a {make.__name__} can't be made from a {type(each).__name__}")
    return make(*args)


def _size(sizes: tuple[int, ...]) -> Size:
    if type(sizes) not in (tuple, list) or any(type(each) is not int for each in sizes):
        raise UnpicklingError("a Size holds only integers")
    return Size(sizes)


def _bytes(data: bytes | str = b"", encoding: str = "latin1") -> bytes:
    if type(data) is bytes or type(data) is bytearray:
        return bytes(data)
    if type(data) is not str or encoding not in ("latin1", "latin-1"):
        raise UnpicklingError("bytes are saved as they are, or as Latin-1 text")
    return data.encode("latin1")


def _numpy_dtype(code: str, align: Any = False, copy: Any = True) -> np.dtype[Any]:  # noqa: ARG001
    if type(code) is not str or not re.fullmatch(r"[biufcSU]\d{1,7}", code):
        raise UnpicklingError(
            "only NumPy's numbers, booleans and strings load with weights_only, not objects, "
            "records or dates"
        )
    return np.dtype(code, False, True)  # a copy, since its byte order is set afterwards


def set_numpy_dtype(dtype: np.dtype[Any], state: tuple[Any, ...]) -> None:
    dtype.__setstate__(np.dtype(dtype.str).newbyteorder(state[1]).__reduce__()[2])  # type: ignore[attr-defined]


def _numpy_array(data: Any, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any) -> Array:
    data = _bytes(data)
    if not isinstance(dtype, np.dtype) or prod(_size(shape)) * dtype.itemsize != len(data):
        raise UnpicklingError(f"a NumPy array's shape and dtype don't fit its {len(data)} bytes")
    return np.ndarray(shape, dtype, data, order=order).copy("K")


def _stored_numpy_array(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Array:
    if axes is None:
        return _numpy_array(data, dtype, shape, order)
    return _numpy_array(data, dtype, shape, "C").transpose(axes)


def _numpy_scalar(dtype: np.dtype[Any], data: Any = b"") -> Any:
    return _numpy_array(data, dtype, (), "C")[()]


def _blank_numpy_array(*args: Any) -> Array:
    return np.empty(0)


def set_numpy_array(array: Array, state: tuple[Any, ...]) -> None:
    if array.size:
        raise UnpicklingError("a NumPy array is given its contents twice")
    _, shape, dtype, is_fortran, data = state
    recipe: Any = _numpy_array(data, dtype, shape, "F" if is_fortran else "C").__reduce__()
    array.__setstate__(recipe[2])


_COLLECTIONS = (list, tuple, dict)
# What is called when a file calls each of these.
STAND_INS: dict[Any, Callable[..., Any]] = {
    **{
        kind: partial(_checked, kind, _COLLECTIONS)
        for kind in (OrderedDict, Counter, set, frozenset)
    },
    complex: partial(_checked, complex, (int, float)),
    device: partial(_checked, device, (str, int, type(None))),
    TorchVersion: partial(_checked, TorchVersion, (str,)),
    # The oldest files make a blank tensor, and then set its state.
    **{kind: partial(_checked, kind, (Tensor,)) for kind in (Tensor, *TENSOR_TYPES.values())},
    Parameter: partial(_checked, Parameter, (Tensor, bool)),
    Size: _size,
    bytes: _bytes,
    codecs.encode: _bytes,
    bytearray: lambda *args: bytearray(_bytes(*args)),
    np.dtype: _numpy_dtype,
    **{each: each for each in (_blank_numpy_array, _numpy_scalar, _stored_numpy_array)},
}
BUILT_IN: dict[Name, Any] = {
    **names.STANDARD,
    **{("builtins", kind.__name__): kind for kind in (set, frozenset, complex, bytes, bytearray)},
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "Counter"): Counter,
    ("_codecs", "encode"): codecs.encode,
    ("numpy", "dtype"): np.dtype,
    ("numpy", "ndarray"): np.ndarray,
    **{
        (f"numpy.{core}.{module}", name): stand_in
        for core in ("core", "_core")
        for module, name, stand_in in (
            ("multiarray", "_reconstruct", _blank_numpy_array),
            ("multiarray", "scalar", _numpy_scalar),
            ("numeric", "_frombuffer", _stored_numpy_array),
        )
    },
}
