"""`save` and `load`."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from opweave.serialization import archive, files, pickler, reading, stream, tar, unpicklers
from opweave.serialization.reading import DamagedError
from opweave.serialization.storages import MapLocation, Storages

File = str | os.PathLike[str] | IO[bytes]


def _path_of(f: Any, needed: str) -> str | None:
    if isinstance(f, str | bytes | os.PathLike):
        return os.fsdecode(f)
    if not hasattr(f, needed):
        raise AttributeError(f"expected a path or a file with {needed}(), not {type(f).__name__}")
    return None


def save(
    obj: Any,
    f: File,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
) -> None:
    """Write `obj` to a file or a path. An old file at the path stays whole until that succeeds."""
    path = _path_of(f, "write")
    legacy = not _use_new_zipfile_serialization
    parts = pickler.dump(obj, pickle_module, pickle_protocol, legacy=legacy)
    write = stream.write if legacy else archive.write
    if path is None:
        write(files.Sink(f), *parts)  # type: ignore[arg-type]
    else:
        with files.replacing(path) as file:
            write(files.Sink(file), *parts)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def _load_safely(file: IO[bytes], storages: Storages, **options: Any) -> Any:
    return unpicklers.SafeUnpickler(file, storages, **options).load()


def _read(
    file: IO[bytes], map_location: MapLocation, is_mapped: bool, unpickle: Callable[..., Any]
) -> Any:
    if not hasattr(file, "seek") or not getattr(file, "seekable", lambda: True)():
        file = io.BytesIO(file.read())
    start, head = file.tell(), file.read(reading.HEAD)
    if not isinstance(head, bytes):
        raise DamagedError("it is open as text: open it with 'rb'")
    if not head:
        raise EOFError("can't load the checkpoint: it is empty, or has been read to its end")
    file.seek(start)
    if archive.SIGNATURE.startswith(head[:4]):
        return archive.Archive(file, map_location, is_mapped).load_with(unpickle)
    if not (stream.is_start(head) or tar.is_start(head)):
        raise DamagedError(f"it is {reading.identify(head)}")
    if is_mapped:
        raise DamagedError("mmap needs the zip format: load it without mmap, and save it again")
    reader = stream.Stream if stream.is_start(head) else tar.Tar
    return reader(file, map_location).load_with(unpickle)


def load(
    f: File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Read what `save`, here or in PyTorch, wrote.

    Unless `weights_only` is false, no code that the file names is run. With `mmap`, tensors are
    read from the disk as they are used. Tensors that were on an accelerator come to the CPU.
    """
    path = _path_of(f, "read")
    if mmap and path is None:
        raise ValueError("mmap needs a path, not a file object")
    if _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
        weights_only = True
    elif weights_only is None:
        weights_only = pickle_module is None and not _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    if weights_only and pickle_module is not None:
        raise RuntimeError("a pickle_module could run code, so it needs weights_only=False")
    trusting = partial(unpicklers.load_trusted, module=pickle_module or pickle)
    unpickle = partial(
        _load_safely if weights_only else trusting, **{"encoding": "utf-8", **pickle_load_args}
    )
    try:
        if path is None:
            return _read(f, map_location, False, unpickle)  # type: ignore[arg-type]
        with open(path, "rb") as file:
            return _read(file, map_location, bool(mmap), unpickle)
    except DamagedError as error:
        error.args = (f"can't load {path or 'the checkpoint'}: {error}",)
        raise
