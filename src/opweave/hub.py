"""Downloads of pretrained weights, in the folder where PyTorch keeps them, and `hubconf.py`."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urldefrag, urlparse
from urllib.request import Request, urlopen

from opweave import serialization
from opweave.serialization.files import replacing

__all__ = [
    "download_url_to_file",
    "get_dir",
    "load",
    "load_state_dict_from_url",
    "set_dir",
]

# The start of a file's SHA-256, as in `resnet18-f37072fd.pth`.
HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")
_TRUSTED_DIGITS = 8  # Fewer can be a version number, and match by chance.
_CHUNK = 1 << 17
_folder: str | None = None


class _Counter:
    """The part of tqdm's interface that downloads use."""

    def __init__(self, total: int | None = None, disable: bool = False, **style: Any) -> None:
        self.total, self.disable, self.n = total, disable or not sys.stderr.isatty(), 0

    def update(self, n: int) -> None:
        self.n += n
        if not self.disable:
            of_total = f" of {self.total / 1e6:.1f}" if self.total else ""
            print(f"\r{self.n / 1e6:.1f}{of_total} MB", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if not self.disable:
            print(file=sys.stderr)

    def __enter__(self) -> _Counter:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


tqdm = importlib.import_module("tqdm").tqdm if importlib.util.find_spec("tqdm") else _Counter


def _get_torch_home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(os.environ.get("TORCH_HOME") or os.path.join(cache, "torch"))


def get_dir() -> str:
    """Where downloads go: the folder given to `set_dir`, or else `$TORCH_HOME/hub`."""
    return _folder or os.path.join(_get_torch_home(), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    """Choose where downloads go."""
    global _folder
    _folder = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str, hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Download to `dst`, which appears only if the whole file came and its SHA-256 fits."""
    request, digest, received = Request(url, headers={"User-Agent": "opweave"}), hashlib.sha256(), 0
    with urlopen(request) as response, replacing(os.path.expanduser(dst)) as file:
        size = int(response.headers.get("Content-Length") or 0)
        with tqdm(total=size or None, disable=not progress, unit="B", unit_scale=True) as bar:
            while chunk := response.read(_CHUNK):
                received += file.write(chunk)
                digest.update(chunk)
                bar.update(len(chunk))
        if received < size:
            raise OSError(f"the download of {url} ended after {received} of {size} bytes")
        if hash_prefix is not None and not digest.hexdigest().startswith(hash_prefix):
            raise RuntimeError(
                f'invalid hash value (expected "{hash_prefix}", got "{digest.hexdigest()}")'
            )


def _has_hash(path: str, prefix: str) -> bool:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(prefix)


def _fetched(url: str, folder: str, name: str, hash_prefix: str | None, progress: bool) -> str:
    """The path of the download.

    The first URL to ask for a name gets it, as a hidden note beside the file records, and others
    get a folder each. A file without a note was put there for any URL of its name.
    """
    source = hashlib.sha256(urldefrag(url).url.encode()).hexdigest()[:16]
    usual, own = Path(folder, name), Path(folder, source, name)
    note = usual.with_name(f".{usual.name}.source")
    is_taken = note.exists() and note.read_text() != source
    for path in (own,) if is_taken and not _identifies(hash_prefix) else (own, usual):
        if path.exists() and (hash_prefix is None or _has_hash(str(path), hash_prefix)):
            return str(path)
    usual.parent.mkdir(parents=True, exist_ok=True)
    is_claimed = False
    if not usual.exists():
        with suppress(FileExistsError), open(note, "x") as file:
            is_claimed = bool(file.write(source))
    path = usual if note.exists() and note.read_text() == source else own
    path.parent.mkdir(parents=True, exist_ok=True)
    print(f'Downloading: "{url}" to {path}', file=sys.stderr)
    try:
        download_url_to_file(url, str(path), hash_prefix, progress)
    finally:
        if is_claimed and not usual.exists():
            note.unlink(missing_ok=True)
    return str(path)


def _identifies(hash_prefix: str | None) -> bool:
    return len(hash_prefix or "") >= _TRUSTED_DIGITS


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool | None = None,
) -> Any:
    """Load the checkpoint at `url`, which is downloaded once. It may be zipped.

    With `check_hash`, the file must have the SHA-256 whose start is in its name, `name-HASH.pth`.
    Only a file that passes that with 8 digits or more may run code, unless `weights_only` is given.
    """
    folder = os.path.expanduser(model_dir or os.path.join(get_dir(), "checkpoints"))
    published = os.path.basename(urlparse(url).path)
    if not (name := file_name or published):
        raise ValueError(f"{url} does not end in the name of a file: pass file_name")
    hashes = HASH_REGEX.findall(name) or HASH_REGEX.findall(published)
    hash_prefix = (max(hashes, key=len, default="") or None) if check_hash else None
    if check_hash and hash_prefix is None:
        warnings.warn(f"{name} has no hash in its name to check", stacklevel=2)
    path = _fetched(url, folder, name, hash_prefix, progress)
    if weights_only is None and _identifies(hash_prefix):
        weights_only = False
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if len(members := archive.infolist()) == 1:  # A checkpoint itself has several.
                with archive.open(members[0]) as file:
                    return serialization.load(file, map_location, weights_only=weights_only)
    return serialization.load(path, map_location, weights_only=weights_only)


@contextmanager
def _hubconf(folder: str | os.PathLike[str], source: str) -> Iterator[ModuleType]:
    if source.lower() != "local":
        raise NotImplementedError(
            f"opweave's hub does not fetch code from {source}: clone {folder}, "
            'and pass its folder with source="local"'
        )
    folder = os.path.expanduser(folder)
    spec: Any = importlib.util.spec_from_file_location("hubconf", f"{folder}/hubconf.py")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder)
    try:
        spec.loader.exec_module(module)
        needed = getattr(module, "dependencies", ())
        if absent := [name for name in needed if not importlib.util.find_spec(name)]:
            raise RuntimeError(f"Missing dependencies: {', '.join(absent)}")
        yield module
    finally:
        sys.path.remove(folder)


def load(
    repo_or_dir: str,
    model: str,
    *args: Any,
    source: str = "github",
    trust_repo: Any = "check",  # noqa: ARG001  # for GitHub only
    force_reload: bool = False,  # noqa: ARG001  # for GitHub only
    verbose: bool = True,  # noqa: ARG001  # for GitHub only
    skip_validation: bool = False,  # noqa: ARG001  # for GitHub only
    **kwargs: Any,
) -> Any:
    """Call the function `model` of a folder's `hubconf.py`. `source` must be "local"."""
    with _hubconf(repo_or_dir, source) as hubconf:
        if not callable(entry := getattr(hubconf, model, None)):
            raise RuntimeError(f"Cannot find callable {model} in hubconf")
        return entry(*args, **kwargs)
