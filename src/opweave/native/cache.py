"""Object code on disk. Whatever goes wrong here costs only a recompile."""

from __future__ import annotations

import os
import re
import stat
import time
from contextlib import suppress

from opweave.native.fingerprint import digest

_SUFFIX = ".kernel"
# Entries, and the files that they are written to first. Nothing else is ever removed.
_OWN_NAME = r"[0-9a-f]{64}\.kernel(\.[0-9a-f.]+)?"
_CHECKSUM_BYTES = 32
_DEFAULT_MEGABYTES = 256
_HOUR = 3600

# For each folder, how much this process may write before it looks at the total again.
_allowances: dict[str, int] = {}


def folder() -> str:
    if chosen := os.environ.get("OPWEAVE_CACHE_DIR"):
        return chosen
    import platformdirs

    with suppress(RuntimeError):
        default = os.path.join(platformdirs.user_cache_dir("opweave"), "kernels")
        if os.path.isabs(default):
            return default
    return os.devnull  # for a user without a home, as in many containers


def limit() -> int:
    """The most bytes that the entries may take."""
    text = os.environ.get("OPWEAVE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"OPWEAVE_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def _is_trustworthy(status: os.stat_result) -> bool:
    """An entry is machine code, so one that another user could have written is not run."""
    is_private = status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022
    return is_private and stat.S_ISREG(status.st_mode)


def read(key: str) -> bytes | None:
    path = os.path.join(folder(), key + _SUFFIX)
    try:
        # Opening a named pipe would otherwise wait for a writer.
        with open(path, "rb", opener=lambda *_: os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not _is_trustworthy(status):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            code = file.read(min(status.st_size, _DEFAULT_MEGABYTES << 20))
    except OSError:
        return None
    if checksum != digest(key.encode() + code):
        return None
    if time.time() - status.st_mtime > _HOUR:
        with suppress(OSError):
            os.utime(path)  # the oldest entries are the first to go
    return code


def write(key: str, code: bytes) -> None:
    place, contents, most = folder(), digest(key.encode() + code) + code, limit()
    if len(contents) > most // 2:
        return
    path = os.path.join(place, key + _SUFFIX)
    temporary = f"{path}.{os.urandom(8).hex()}"
    try:
        os.makedirs(place, mode=0o700, exist_ok=True)
        if _allowances.get(place, 0) < len(contents):
            _allowances[place] = max(most // 16, len(contents))
            _trim(most - _allowances[place])
        _allowances[place] -= len(contents)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            os.remove(temporary)


def _files() -> list[tuple[float, int, str]]:
    """When each of the cache's files was last used, its size and its path."""
    found, is_own = [], re.compile(_OWN_NAME).fullmatch
    with suppress(OSError), os.scandir(folder()) as entries:
        for entry in filter(lambda each: is_own(each.name), entries):
            with suppress(OSError):  # another process may have removed it
                status = entry.stat(follow_symlinks=False)
                found.append((status.st_mtime, status.st_size, entry.path))
    return found


def _trim(most: int) -> None:
    total = 0
    for used, size, path in sorted(_files(), reverse=True):
        total += size
        is_abandoned = not path.endswith(_SUFFIX) and time.time() - used > _HOUR
        if total > most or is_abandoned:
            with suppress(OSError):
                os.remove(path)


def entry_sizes() -> list[int]:
    return [size for _, size, path in _files() if path.endswith(_SUFFIX)]
