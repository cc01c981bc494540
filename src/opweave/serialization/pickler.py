"""Writing the pickle of a checkpoint: PyTorch's names, with the storages set aside."""

from __future__ import annotations

import io
import pickle
import types
from typing import Any

import numpy as np

from opweave.core import devices, dtypes
from opweave.core.storage import Array, UntypedStorage
from opweave.core.typed_storage import STORAGE_NAMES, STORAGE_TYPES, TypedStorage
from opweave.operators import pickling
from opweave.serialization import names

# The data of each storage, by its key in the file, with the number of its elements.
Contents = dict[str, tuple[Array, int]]


def _like(native: pickle.Pickler) -> type:
    """A pickler in Python that reduces objects as one in C, such as cloudpickle's, does."""
    table = getattr(native, "dispatch_table", {})
    override = getattr(native, "reducer_override", lambda obj: NotImplemented)

    class Pickler(pickle._Pickler):
        def reducer_override(self, obj: Any) -> Any:
            reduced = override(obj)
            # Asked here, the table comes before what importing dill adds to Python's pickler.
            is_listed = reduced is NotImplemented and type(obj) in table
            return table[type(obj)](obj) if is_listed else reduced

    return Pickler


def _pickler_class(module: Any, protocol: int) -> Any:
    # Only the Python implementation can write a name without importing it.
    base: Any = pickle._Pickler if module is pickle else module.Pickler
    if not issubclass(base, pickle._Pickler):
        base = _like(base(io.BytesIO(), protocol))
    inherited = getattr(base, "reducer_override", None)

    class Pickler(base):
        def save_global(self, obj: Any, name: str | None = None) -> None:
            known = names.name_in_file(obj, name or obj.__qualname__)
            if known is None:
                super().save_global(obj, name)
            else:
                self.write(pickle.GLOBAL + "\n".join([*known, ""]).encode())
                self.memoize(obj)

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, devices.layout):
                return names._get_layout, (str(obj),)
            if type(obj) is np.ndarray:  # Python's pickler can fail on empty buffers in protocol 5
                return obj.__reduce__()
            is_named = isinstance(obj, type | types.FunctionType)
            if is_named and names.name_in_file(obj, obj.__qualname__):
                return obj.__qualname__
            return inherited(self, obj) if inherited else NotImplemented

    return Pickler


def dump(obj: Any, module: Any, protocol: int, *, legacy: bool) -> tuple[bytes, Contents]:
    """The pickle of `obj`, and the storages that it refers to."""
    contents: Contents = {}
    # A storage that is resized meanwhile is saved again, since its earlier tensors may not fit.
    seen: dict[tuple[UntypedStorage, int], tuple[str, TypedStorage]] = {}

    def persistent_id(value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, TypedStorage | UntypedStorage):
            return None
        storage, kind, dtype = value.untyped(), UntypedStorage, dtypes.uint8
        if isinstance(value, TypedStorage):
            if (dtype := value.dtype) not in STORAGE_NAMES:
                raise NotImplementedError(f"save the untyped() form of a storage of {dtype}")
            kind = STORAGE_TYPES[f"{STORAGE_NAMES[dtype]}Storage"]  # type: ignore[assignment]
        data = storage._data()
        if data.size % dtype.itemsize:
            raise RuntimeError(f"a storage of {data.size} bytes is not whole elements of {dtype}")
        count, held = data.size // dtype.itemsize, pickling.saved_form(storage, dtype)
        key, _ = seen.setdefault((storage, data.size), (str(len(seen)), held))
        contents.setdefault(key, (data, count))
        record = ("storage", kind, key, "cpu", count)
        return (*record, None) if legacy else record

    buffer = io.BytesIO()
    methods = {"persistent_id": staticmethod(persistent_id)}
    type("Pickler", (_pickler_class(module, protocol),), methods)(buffer, protocol).dump(obj)
    return buffer.getvalue(), contents
