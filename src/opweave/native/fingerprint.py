"""A digest of everything that decides a kernel's code, equal from one process to the next."""

from __future__ import annotations

import dis
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DIGESTED_PACKAGES = ("native", "kernels")
_TRUSTED_MODULES = tuple(f"opweave.{package}." for package in _DIGESTED_PACKAGES)
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_WRAPPERS = (staticmethod, classmethod)
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice)


class _OpaqueError(Exception):
    """An object's state cannot be read, so equal digests would not mean equal kernels."""


def digest(data: bytes) -> bytes:
    import hashlib

    return hashlib.sha256(data).digest()


@cache
def _package_digest() -> bytes:
    root, contents = os.path.dirname(os.path.dirname(__file__)), []
    for package in _DIGESTED_PACKAGES:
        for folder, _, names in sorted(os.walk(os.path.join(root, package))):
            for name in sorted(name for name in names if name.endswith(".py")):
                with open(os.path.join(folder, name), "rb") as file:
                    contents.append(file.read())
    if not contents:
        raise _OpaqueError
    return digest(b"\0".join(contents))


def _is_trusted(module: str | None) -> bool:
    """Whether the module's definitions are covered by the package digest or a version number."""
    name = f"{module}."
    top = name.partition(".")[0]
    return (
        name.startswith(_TRUSTED_MODULES)
        or top in sys.stdlib_module_names
        or top in ("numpy", "ml_dtypes")
    )


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code names, and the code inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _globals_read(code: CodeType) -> Iterator[str]:
    """Unlike `co_names`, these leave out attributes: `math.sqrt` does not read a global `sqrt`."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _GLOBAL_LOADS:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


class _Describer:
    def __init__(self) -> None:
        # Holding each object keeps its id from being reused.
        self._seen: dict[tuple[int, tuple[str, ...]], tuple[int, object]] = {}

    def describe(self, item: Any, names: tuple[str, ...] = ()) -> object:
        """Nested tuples of plain data. Of a module, only the attributes in `names` count."""
        if type(item) in _PLAIN or isinstance(item, np.dtype | np.generic | np.ufunc):
            return repr(item)
        if isinstance(item, tuple):
            return (self.describe(type(item)), *(self.describe(part, names) for part in item))
        if isinstance(item, set | frozenset):
            return ("set", *sorted(repr(_Describer().describe(part)) for part in item))
        identity = (id(item), names if isinstance(item, ModuleType) else ())
        if identity in self._seen:
            return self._seen[identity][0]
        self._seen[identity] = (len(self._seen), item)
        return (type(item).__name__, self.describe(self._parts(item, names), self._asked(item)))

    @staticmethod
    def _asked(item: Any) -> tuple[str, ...]:
        if isinstance(item, FunctionType):
            return tuple(dict.fromkeys(names_in(item.__code__)))
        return ()

    def _parts(self, item: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
        if isinstance(item, CodeType):
            counts = (item.co_argcount, item.co_kwonlyargcount, item.co_flags)
            variables = (item.co_names, item.co_varnames, item.co_freevars)
            return (item.co_code, item.co_exceptiontable, item.co_consts, variables, counts)
        if isinstance(item, FunctionType):
            return self._function_parts(item)
        if isinstance(item, ModuleType):
            if _is_trusted(item.__name__):
                return (item.__name__,)
            used = [(name, vars(item)[name]) for name in names if name in vars(item)]
            if not used:  # it is passed on, so any of its attributes might matter
                raise _OpaqueError
            return (item.__name__, self.describe(tuple(used), names))
        if isinstance(item, type):
            if _is_trusted(item.__module__):
                return (item.__module__, item.__qualname__)
            members = {
                name: member
                for name, member in vars(item).items()
                if callable(member) or not name.startswith(("__", "_abc_"))
            }
            return (item.__qualname__, item.__bases__, members)
        if isinstance(item, BuiltinFunctionType):
            return (item.__qualname__, item.__self__)
        if isinstance(item, MethodType):
            return (item.__func__, item.__self__)
        if isinstance(item, partial):
            return (item.func, item.args, item.keywords)
        if isinstance(item, property):
            return (item.fget,)
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return (item.dtype, item.shape, digest(item.tobytes()))
        if isinstance(item, list | dict):
            return tuple(item.items() if isinstance(item, dict) else item)
        if hasattr(type(item), "__objclass__"):  # the descriptor of a slot
            return (item.__name__,)
        if "__wrapped__" in getattr(item, "__dict__", ()) or isinstance(item, _WRAPPERS):
            return (item.__wrapped__,)
        return self._pickled_parts(item)

    def _function_parts(self, function: FunctionType) -> tuple[Any, ...]:
        try:
            closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError as error:
            raise _OpaqueError from error
        scope = function.__globals__
        own = (function.__code__, function.__defaults__, function.__kwdefaults__, closure)
        if _is_trusted(scope.get("__name__")):
            return (scope["__name__"], function.__qualname__, *own)
        read = dict.fromkeys(_globals_read(function.__code__))
        used = tuple((name, scope[name]) for name in read if name in scope)
        return (function.__name__, *own, used, vars(function))

    @staticmethod
    def _pickled_parts(item: Any) -> tuple[Any, ...]:
        try:
            reduced = item.__reduce_ex__(4)
        except Exception as error:
            raise _OpaqueError from error
        if isinstance(reduced, str):
            return (type(item), reduced)
        return (type(item), *reduced[:3], *(tuple(rest or ()) for rest in reduced[3:5]))


def fingerprint(*items: object) -> str | None:
    """A hexadecimal digest of `items` and all that they refer to; None if some of it is opaque."""
    try:
        description = (_package_digest(), sys.version, _Describer().describe(items))
    except (_OpaqueError, RecursionError, OSError):
        return None
    return digest(repr(description).encode()).hex()
