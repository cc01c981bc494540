"""Reading a checkpoint's bytes, and saying what is wrong with them."""

from __future__ import annotations

import io
import pickle
from typing import IO, Any

from opweave.core.storage import Array
from opweave.serialization.files import CHUNK


class DamagedError(RuntimeError, pickle.UnpicklingError):
    """The file is not a whole checkpoint. PyTorch raises either class, depending on the fault."""


def end_of(file: IO[bytes]) -> int:
    """Go to the end. Not every `seek` returns the position: that of `mmap` does not."""
    file.seek(0, io.SEEK_END)
    return file.tell()


class Window(io.BufferedIOBase):
    """A part of a file, as a file of its own. The two have one position."""

    def __init__(self, file: IO[bytes] | Window, start: int, size: int) -> None:
        self._file, self._start, self.size = file, start, size
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.tell(), self.size)[whence]
        if position < 0:
            raise OSError("can't seek before the start of a file")
        self._file.seek(self._start + position)
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self.size - self.tell(), 0)
        return self._file.read(left if size is None or size < 0 else min(size, left))

    def readinto(self, buffer: Any) -> int:
        if not hasattr(self._file, "readinto"):
            return super().readinto(buffer)
        return self._file.readinto(memoryview(buffer)[: max(self.size - self.tell(), 0)])


def read_into(file: IO[bytes] | Window, data: Array) -> None:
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
    if head.startswith(b"\x80"):
        return "a plain pickle, not the output of torch.save: use pickle.load if you trust it"
    return f"in no known format: it starts with {head[:16]!r}"
