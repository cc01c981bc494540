"""Opening, replacing and recognising files."""

from __future__ import annotations

import contextlib
import os
import pickle
import stat
from collections.abc import Iterator
from typing import IO, Any

from opweave.core.storage import Array

CHUNK = 1 << 22


class DamagedError(RuntimeError, pickle.UnpicklingError):
    """The file is not a whole checkpoint. PyTorch raises either class, depending on the fault."""


def read_into(file: IO[bytes], data: Array) -> None:
    view, done = data.data, 0
    while done < data.size:
        if hasattr(file, "readinto"):
            count = file.readinto(view[done : done + CHUNK])
        else:
            part = file.read(min(CHUNK, data.size - done))
            view[done : done + (count := len(part))] = part
        if not count:
            raise DamagedError("it is truncated in the middle of a tensor")
        done += count


class Sink:
    """A file that is only written forwards, with positions counted from the checkpoint's start."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._position = file, 0

    def write(self, data: Any) -> int:
        view, done = memoryview(data), 0
        while done < len(view):
            part = view[done : done + CHUNK]
            count = self._file.write(part)
            done += len(part) if count is None else count
        self._position += done
        return done

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


@contextlib.contextmanager
def replacing(path: str, *, is_precious: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is completely on the disk.

    One that can be made again does not wait for the disk, unless it replaces another.
    """
    old = os.stat(path) if os.path.exists(path) else None
    if old is not None and not stat.S_ISREG(old.st_mode):
        with open(path, "wb") as file:  # a pipe or a device, which can't be replaced
            yield file
        return
    target = os.path.realpath(path)
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise RuntimeError(f"Parent directory {folder} does not exist.")
    if old is not None:
        os.close(os.open(target, os.O_WRONLY))  # a write-protected file stays protected
    draft = os.path.join(folder, f".{os.path.basename(target)[:40]}.{os.urandom(6).hex()}.partial")
    try:
        with open(draft, "xb") as file:
            if old is not None:
                os.chmod(draft, stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            if is_precious or old is not None:
                os.fsync(file.fileno())
        os.replace(draft, target)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        raise


HEAD = 512
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"\x93NUMPY": "a NumPy array: use numpy.load",
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
}


def identify(head: bytes) -> str:
    """What a file that is no checkpoint seems to be, going by its first `HEAD` bytes."""
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature):
            return kind
    if head[8:9] == b"{" and not any(head[4:8]):
        return "a safetensors file: use safetensors.torch.load_file"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "an HTML or XML page: the download probably saved an error or a sign-in page"
    if head[257:262] == b"ustar":
        return "a tar archive: unpack it first"
    if head.startswith(b"\x80"):
        return "a plain pickle, not the output of torch.save: use pickle.load if you trust it"
    return f"in no known format: it starts with {head[:16]!r}"
