"""Reading the pickle in a checkpoint, with or without trust in it."""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import numpy as np

from opweave.core.tensor import Tensor
from opweave.operators import pickling
from opweave.serialization import allowed, names
from opweave.serialization.reading import DamagedError
from opweave.serialization.storages import Storages

# Hashing a tuple recurses without a limit, and visits a shared part each time that it appears.
MAX_TUPLE_DEPTH, MAX_TUPLE_ITEMS = 500, 100_000_000
_Python: Any = pickle._Unpickler
_TRUNCATED = "it is truncated in the middle of its pickle"
# How a malformed pickle makes the unpickler, or what it calls, fail.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, MemoryError)


def load_trusted(file: IO[bytes], storages: Storages, module: Any, **options: Any) -> Any:
    class Unpickler(module.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if names.is_in("torch", module):
                return storages.adapt(names.resolve(module, name))
            return super().find_class(module, name)

        def persistent_load(self, record: Any) -> Any:
            return storages.load(record)

    try:
        return Unpickler(file, **options).load()
    except EOFError as error:
        raise DamagedError(_TRUNCATED) from error


def plain_value(file: IO[bytes]) -> Any:
    """The next pickle, which is part of a format's own structure."""
    return SafeUnpickler(file, Storages(), encoding="utf-8").load()


def _whole_line(file: IO[bytes]) -> bytes:
    if not (line := file.readline()).endswith(b"\n"):
        raise EOFError
    return line


class SafeUnpickler(_Python):
    """Builds data, and runs only what `allowed` lists.

    Limiting the names is not enough: a pickle can also set attributes and items of whatever it
    holds. So this extends the Python implementation, whose instructions can be checked one by one.
    """

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_Python.dispatch)

    def __init__(self, file: IO[bytes], storages: Storages, **options: Any) -> None:
        reader = SimpleNamespace(read=file.read, readline=partial(_whole_line, file))
        super().__init__(reader, **options)
        self.storages, self.persistent_load = storages, storages.load
        # Both by `id`, since hashing an object from the file may be what it wants.
        self.callees: dict[int, tuple[Any, Callable[..., Any]]] = {}
        self.nested: dict[int, tuple[Any, int, int]] = {}
        self.trusted_types: set[type] = set()

    def load(self) -> Any:
        try:
            return super().load()
        except (EOFError, struct.error) as error:
            raise DamagedError(_TRUNCATED) from error
        except MALFORMED as error:
            raise DamagedError(f"its pickle is truncated or malformed: {error!r}") from error

    def find_class(self, module: str, name: str) -> Any:
        written, (module, name) = (module, name), allowed.modern_name(module, name)
        if (found := allowed.BUILT_IN.get((module, name))) is not None:
            callee = allowed.STAND_INS.get(found)
            if (module, name) in names.REBUILDERS:
                found = callee = self.storages.adapt(found)
            elif found is pickling._rebuild_from_type_v2:
                callee = self._rebuild_from_type
            elif found is pickling._rebuild_wrapper_subclass:
                callee = self._rebuild_wrapper
        elif found := allowed.find_trusted(module, name) or allowed.find_trusted(*written):
            callee = found
            if isinstance(found, type):
                self.trusted_types.add(found)
        elif module == "torch._utils":
            raise NotImplementedError(f"the checkpoint needs {module}.{name}, which opweave lacks")
        else:
            raise UnpicklingError(
                f"Weights only load failed: the checkpoint uses {module}.{name}, which could run "
                "code. If you trust the file, allow that with "
                f"torch.serialization.add_safe_globals([{name}]), or pass weights_only=False."
            )
        if callee is not None:
            self.callees[id(found)] = found, callee
        return found

    def _call(self, function: Any, args: Any) -> Any:
        if id(function) not in self.callees or type(args) is not tuple:
            raise UnpicklingError(f"Weights only load failed: it calls {_describe(function)}")
        return self.callees[id(function)][1](*args)

    def _rebuild_from_type(self, function: Any, kind: Any, args: Any, state: Any) -> Tensor:
        return pickling._rebuild_from_type_v2(self._call, kind, (function, args), state)

    def _rebuild_wrapper(self, kind: Any, *args: Any) -> Tensor:
        if not (isinstance(kind, type) and kind in self.trusted_types):
            raise UnpicklingError(f"Weights only load failed: it makes an empty {_describe(kind)}")
        return pickling._rebuild_wrapper_subclass(kind, *args)

    def _instantiate(self, kind: Any, args: list[Any]) -> None:
        self.append(self._call(kind, tuple(args)))

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], args)

    def _new(self, inherited: Callable[[Any], None], position: int) -> None:
        kind, args = self.stack[position], self.stack[position + 1]
        if isinstance(kind, type) and kind in self.trusted_types:
            inherited(self)
        else:
            self.stack[position:] = [self._call(kind, args)]

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):
            allowed.set_numpy_dtype(target, state)
        elif type(target) is np.ndarray:
            allowed.set_numpy_array(target, state)
        elif type(target) is OrderedDict and type(state) is dict:
            if any(type(key) is not str or hasattr(OrderedDict, key) for key in state):
                raise UnpicklingError("Weights only load failed: it replaces a method of a dict")
            vars(target).update(state)
        elif isinstance(target, Tensor) and pickling.is_old_state(state):
            target.__setstate__(state)
        elif type(target) not in self.trusted_types:
            raise UnpicklingError(f"Weights only load failed: it changes {_describe(target)}")
        else:
            _Python.load_build(self)
            return
        self.stack.pop()

    def _add_items(self, inherited: Callable[[Any], None], kind: type, position: int) -> None:
        target = self.stack[position] if position else self.metastack[-1][-1]
        if not (isinstance(target, kind) or type(target) in self.trusted_types):
            raise UnpicklingError(f"Weights only load failed: it adds to {_describe(target)}")
        inherited(self)

    def _tuple(self, inherited: Callable[[Any], None]) -> None:
        inherited(self)
        made = self.stack[-1]
        if inner := [each for each in made if type(each) is tuple]:
            measures = [self.nested.get(id(each), (each, 1, len(each))) for each in inner]
            depth = 1 + max(measure[1] for measure in measures)
            items = len(made) + sum(measure[2] for measure in measures)
            if depth > MAX_TUPLE_DEPTH or items > MAX_TUPLE_ITEMS:
                raise UnpicklingError(
                    f"tuples nest at most {MAX_TUPLE_DEPTH} deep and hold {MAX_TUPLE_ITEMS} items"
                )
            self.nested[id(made)] = made, depth, items

    def _bytearray(self) -> None:
        # The inherited instruction allocates the claimed length before it reads.
        _Python.load_binbytes8(self)
        self.stack[-1] = bytearray(self.stack[-1])

    def get_extension(self, code: int) -> None:
        raise UnpicklingError("Weights only load failed: it names an object by an extension code")


class Skimmer(SafeUnpickler):
    """Passes over a pickle and runs nothing, so that `storages` sees its references."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_Python.dispatch)

    def find_class(self, module: str, name: str) -> Any:
        return names.STANDARD.get((module, name), object())

    def _call(self, function: Any, args: Any) -> Any:
        return object()

    def _build(self) -> None:
        self.stack.pop()

    def _add_items(self, inherited: Callable[[Any], None], kind: type, position: int) -> None:
        if position:
            del self.stack[position + 1 :]
        else:
            self.pop_mark()

    def get_extension(self, code: int) -> None:
        self.append(object())


def _describe(value: Any) -> str:
    return value.__name__ if isinstance(value, type) else f"a {type(value).__name__}"


def _handle(opcode: bytes, method: str, **options: Any) -> None:
    for kind in (SafeUnpickler, Skimmer):
        kind.dispatch[opcode[0]] = partial(getattr(kind, method), **options)


def _guard(opcode: bytes, method: str, **options: Any) -> None:
    _handle(opcode, method, inherited=_Python.dispatch[opcode[0]], **options)


_handle(pickle.REDUCE, "_reduce")
_handle(pickle.BUILD, "_build")
_handle(pickle.BYTEARRAY8, "_bytearray")
_guard(pickle.NEWOBJ, "_new", position=-2)
_guard(pickle.NEWOBJ_EX, "_new", position=-3)
_guard(pickle.APPEND, "_add_items", kind=list, position=-2)
_guard(pickle.APPENDS, "_add_items", kind=list, position=0)
_guard(pickle.SETITEM, "_add_items", kind=dict, position=-3)
_guard(pickle.SETITEMS, "_add_items", kind=dict, position=0)
_guard(pickle.ADDITEMS, "_add_items", kind=set, position=0)
for _opcode in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
    _guard(_opcode, "_tuple")
