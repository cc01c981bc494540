"""Object code on disk. Whatever goes wrong here costs only a recompile."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from opweave.native.fingerprint import digest

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32


def folder() -> str:
    if chosen := os.environ.get("OPWEAVE_CACHE_DIR"):
        return chosen
    import platformdirs

    return os.path.join(platformdirs.user_cache_dir("opweave"), "kernels")


def read(key: str) -> bytes | None:
    try:
        with open(os.path.join(folder(), key + _SUFFIX), "rb") as file:
            # An entry is machine code, so one that another user could have written is not run.
            if os.fstat(file.fileno()).st_uid not in (os.geteuid(), 0):
                return None
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return code if checksum == digest(key.encode() + code) else None


def write(key: str, code: bytes) -> None:
    path = os.path.join(folder(), key + _SUFFIX)
    temporary = f"{path}.{os.getpid()}.{threading.get_ident()}"
    try:
        os.makedirs(folder(), mode=0o700, exist_ok=True)
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        with open(descriptor, "wb") as file:
            file.write(digest(key.encode() + code) + code)
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            os.remove(temporary)


def entry_sizes() -> list[int]:
    sizes: list[int] = []
    with suppress(OSError), os.scandir(folder()) as entries:
        sizes.extend(entry.stat().st_size for entry in entries if entry.name.endswith(_SUFFIX))
    return sizes
