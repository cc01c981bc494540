"""The storages of a checkpoint that is being loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import IO, Any

from opweave.core import devices, dtypes
from opweave.core.storage import Array, UntypedStorage
from opweave.core.typed_storage import StorageType, TypedStorage, is_storage
from opweave.serialization.reading import DamagedError, read_into

MapLocation = Callable[[Any, str], Any] | Mapping[str, Any] | devices.device | str | None


def swap_bytes(data: Array, dtype: dtypes.dtype) -> None:
    width = dtype.to_real().itemsize
    data[: data.size // width * width].view(f"u{width}").byteswap(inplace=True)


def part_of(storage: Any, offset: Any, count: Any) -> TypedStorage:
    """The older formats can hold a storage that is a run of another's elements."""
    dtype = getattr(storage, "dtype", dtypes.uint8)
    if not (type(offset) is type(count) is int and 0 <= offset <= offset + count <= len(storage)):
        raise DamagedError("a view lies outside its storage")
    start, nbytes = offset * dtype.itemsize, count * dtype.itemsize
    if storage.device == devices.META:
        return TypedStorage(count, dtype=dtype, device=devices.META)
    return TypedStorage(wrap_storage=storage.untyped()[start : start + nbytes], dtype=dtype)


def read_little_endian(file: IO[bytes], nbytes: int, dtype: dtypes.dtype | None) -> UntypedStorage:
    storage = UntypedStorage(nbytes)
    read_into(file, storage._data())
    if dtype is not None and sys.byteorder != "little":
        swap_bytes(storage._data(), dtype)
    return storage


class Storages:
    """Turns a pickle's references to storages into storages. Each format supplies `read`."""

    def __init__(self, map_location: MapLocation = None) -> None:
        if isinstance(map_location, str | int):
            map_location = devices.device(map_location)
        is_rule = callable(map_location) or isinstance(map_location, Mapping | devices.device)
        if not (is_rule or map_location is None):
            raise TypeError(f"map_location is a device, a dict or a function: {map_location!r}")
        self.map_location = map_location
        self.loaded: dict[str, UntypedStorage] = {}

    def read(self, key: str, nbytes: int, dtype: dtypes.dtype | None) -> UntypedStorage:
        """The storage called `key`, after checking that the file can hold `nbytes` for it."""
        raise DamagedError("it refers to a storage in its header")

    def adapt(self, value: Any) -> Any:
        """A format's own version of a function that the pickle names."""
        return value

    def _placed(self, key: str, nbytes: int, dtype: Any, location: str) -> UntypedStorage:
        target = self.map_location
        if callable(target):
            storage = self.read(key, nbytes, dtype)
            if (moved := target(storage, location)) is None:
                return storage
            if not is_storage(moved):
                raise TypeError(f"map_location must return a storage, not {type(moved).__name__}")
            return moved.untyped()
        place = target.get(location) if isinstance(target, Mapping) else target
        # Where nothing says otherwise, an accelerator's data comes to the CPU.
        if place is None or devices.device(place).type == "cpu":
            return self.read(key, nbytes, dtype)
        return UntypedStorage(nbytes, device=place)

    def load(self, record: Any) -> Any:
        match record:
            case ("storage", kind, str(key), str(location), int(count)) if count >= 0:
                if not (isinstance(kind, StorageType) or kind is UntypedStorage):
                    raise DamagedError(f"storage {key!r} has no known type")
            case _:
                raise DamagedError("a reference to a storage is malformed")
        dtype = getattr(kind, "dtype", None)
        if key not in self.loaded:
            nbytes = count * (dtype or dtypes.uint8).itemsize
            self.loaded[key] = self._placed(key, nbytes, dtype, location)
        storage = self.loaded[key]
        return storage if dtype is None else TypedStorage(wrap_storage=storage, dtype=dtype)
