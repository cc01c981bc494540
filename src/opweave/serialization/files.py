"""Writing files so that a failure loses nothing, and a success changes only their contents."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from opweave.native.locks import renewed_lock
from opweave.serialization import mappings

CHUNK = 1 << 22
# How a rename fails over a mounted file, out of another disk, or in a folder that forbids it.
_CANNOT_RENAME = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)
_overwriting = renewed_lock()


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


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _extended_attributes(file: str | int) -> dict[str, bytes]:
    """These include the access control list."""
    try:
        names = os.listxattr(file) if hasattr(os, "listxattr") else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = []
    return {name: os.getxattr(file, name) for name in names}


def _copy_attributes(source: str, descriptor: int) -> bool:
    """Give an open file the owner and permissions of another. False if that is not allowed."""
    try:
        wanted, own = os.stat(source), os.fstat(descriptor)
        if (wanted.st_uid, wanted.st_gid) != (own.st_uid, own.st_gid):
            os.chown(descriptor, wanted.st_uid, wanted.st_gid)
        attributes, inherited = _extended_attributes(source), _extended_attributes(descriptor)
        for name in inherited.keys() - attributes.keys():
            os.removexattr(descriptor, name)
        for name, value in attributes.items() - inherited.items():
            os.setxattr(descriptor, name, value)
        os.chmod(descriptor, stat.S_IMODE(wanted.st_mode))
    except OSError:
        return False
    return True


def _is_held_for_writing(file: os.stat_result) -> bool:
    """Whether this process or its parent has such a handle, as `NamedTemporaryFile` gives."""
    for folder in ("/dev/fd", f"/proc/{os.getppid()}/fd"):
        for number in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            with contextlib.suppress(OSError):  # closed meanwhile
                handle = f"{folder}/{number}"
                # An entry's own permissions show how it was opened.
                is_writable = os.lstat(handle).st_mode & stat.S_IWUSR
                if is_writable and os.path.samestat(os.stat(handle), file):
                    return True
    return False


def _is_known_by_name_only(path: str) -> bool:
    """Whether nobody would be left with the old file if another took its place."""
    # While it is open, no other writer's draft can get its inode number.
    pin = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        file = os.fstat(pin)
        # An empty file has nothing to lose, and whoever made it may be waiting on a handle.
        if file.st_nlink == 1 and file.st_size > 0 and not _is_held_for_writing(file):
            return True
        return not os.path.samestat(file, os.stat(path))  # Another writer has just replaced it.
    finally:
        os.close(pin)


def _fill(target: IO[bytes], source: IO[bytes]) -> None:
    source.seek(0)
    target.seek(0)
    shutil.copyfileobj(source, Sink(target), CHUNK)
    target.truncate()


def _overwrite(path: str, draft: str) -> None:
    """Copy the draft into the file itself. After an error, the file has its old contents again."""
    folder = os.path.dirname(draft)
    with (
        _overwriting,
        open(path, "r+b", buffering=0) as target,
        open(draft, "rb") as new,
        tempfile.TemporaryFile(dir=folder) as old,
    ):
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.lockf(target, fcntl.LOCK_EX)
        mappings.detach(os.fstat(target.fileno()), folder)
        _fill(old, target)
        try:
            _fill(target, new)
            os.fsync(target.fileno())
        except BaseException:
            _fill(target, old)
            raise


def _renamed(draft: str, target: str) -> bool:
    try:
        os.replace(draft, target)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        return False
    return True


@contextlib.contextmanager
def replacing(
    path: str, *, is_precious: bool = True, like: str | None = None
) -> Iterator[IO[bytes]]:
    """A draft, which becomes the contents of `path` if the block ends well.

    It takes the path's place in one step, unless someone could tell that from a write to the old
    file: then it is copied into that. A file that is not precious waits for the disk only if it
    replaces another. A new file gets the owner and permissions of `like`, if that exists.
    """
    old = _status(path)
    if old is None and os.path.basename(path) in ("", ".", ".."):
        raise RuntimeError(f"{path!r} does not end in a file's name")
    if old is not None and not stat.S_ISREG(old.st_mode):
        with open(path, "wb") as file:  # a pipe or a device, which has nothing to keep
            yield file
        return
    folder, name = os.path.split(target := os.path.realpath(path))
    if old is None and not os.path.isdir(folder):
        raise RuntimeError(f"Parent directory {folder} does not exist.")
    if old is not None and not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, "the file is write-protected", path)
    is_beside = os.path.exists(target) and os.access(folder, os.W_OK, effective_ids=True)
    if old is not None and not is_beside:
        folder = tempfile.gettempdir()
    model = path if old is not None else like if like and os.path.isfile(like) else None
    draft = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.partial")
    mode = 0o666 if model is None else 0o600
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            is_alike = model is None or _copy_attributes(model, file.fileno())
            if is_precious or old is not None:
                os.fsync(file.fileno())
        if old is None or not os.path.exists(path):
            os.replace(draft, target)
        elif not (is_alike and _is_known_by_name_only(path) and _renamed(draft, target)):
            _overwrite(path, draft)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
