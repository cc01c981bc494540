"""Downloads of pretrained weights, in the folder where PyTorch keeps them, and `hubconf.py`."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from urllib.parse import urlparse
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


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = False,
) -> Any:
    """Load the checkpoint at `url`, which is downloaded once. It may be zipped.

    With `check_hash`, the file's name must hold the start of its SHA-256, as `name-HASH.pth`.
    Unless `weights_only` is true, loading runs any code that the file names.
    """
    folder = os.path.expanduser(model_dir or os.path.join(get_dir(), "checkpoints"))
    if not (name := file_name or os.path.basename(urlparse(url).path)):
        raise ValueError(f"{url} does not end in the name of a file: pass file_name")
    if not os.path.exists(path := os.path.join(folder, name)):
        os.makedirs(folder, exist_ok=True)
        print(f'Downloading: "{url}" to {path}', file=sys.stderr)
        found = HASH_REGEX.search(name) if check_hash else None
        download_url_to_file(url, path, found[1] if found else None, progress)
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
    trust_repo: Any = "check",
    force_reload: bool = False,
    verbose: bool = True,
    skip_validation: bool = False,
    **kwargs: Any,
) -> Any:
    """Call the function `model` of a folder's `hubconf.py`. `source` must be "local"."""
    with _hubconf(repo_or_dir, source) as hubconf:
        if not callable(entry := getattr(hubconf, model, None)):
            raise RuntimeError(f"Cannot find callable {model} in hubconf")
        return entry(*args, **kwargs)
