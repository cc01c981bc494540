"""`opweave link` and `unlink`: install opweave in this environment under the name `torch`.

The link is an ordinary distribution, so installers count it as `torch`, and can remove it. It owns
no file that the user might edit.
"""

from __future__ import annotations

import argparse
import base64
import configparser
import csv
import hashlib
import io
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from opweave.cli import pinning
from opweave.cli.stubs import alias_stubs
from opweave.version import __version__

_INSTALLER = "opweave"
_PACKAGES = ("torch", "torchgen")
_MARK = "# Written by `opweave link`, and removed by `opweave unlink`.\n"
_PACKAGE_SOURCE = f"""{_MARK}try:
    from opweave.compat.alias import replace_link
except ModuleNotFoundError as error:
    if error.name != "opweave":
        raise
    raise ModuleNotFoundError(
        "this torch is a link to opweave, which is not installed: "
        "install opweave, or run `pip uninstall torch`",
        name=__name__,
    ) from None

_real = replace_link(__name__)


# A thread that began to import this module meanwhile gets it, and not its replacement.
def __getattr__(name):
    return getattr(_real, name)
"""
# Without a constraint, pip would take the newest torchvision, and the PyTorch that it pins. One in
# pip.conf would outlast `pip uninstall torch`, or else take the user's settings with it.
_PIN = "_torch_link_pin"
_PIN_HOOK = f'{_MARK}import sys; "install" in sys.argv and __import__("{_PIN}")\n'
_PIN_CALL = f'\n\nconstrain_pip(__file__, "torch-{__version__}.dist-info/constraints.txt")\n'
_METADATA = f"""Metadata-Version: 2.1
Name: torch
Version: {__version__}
Summary: opweave, standing in for PyTorch. `opweave unlink` removes it.
"""


class LinkError(Exception):
    pass


def _site_packages() -> Path:
    return Path(sysconfig.get_path("purelib"))


def _links(site: Path) -> list[Path]:
    """The metadata folders of links, made by any release of opweave."""
    return sorted(site.glob(f"torch-*+{_INSTALLER}.*.dist-info"))


def is_linked() -> bool:
    return bool(_links(_site_packages()))


def _is_ours(file: Path) -> bool:
    return file.is_file() and file.read_bytes().startswith(_MARK.encode())


def _find_pytorch() -> str | None:
    """Where something other than a link provides `torch`. Only the current folder is excused."""
    folders = [each for each in sys.path if os.path.abspath(each) != os.getcwd()]
    for folder in dict.fromkeys([str(_site_packages()), *folders]):
        for found in metadata.distributions(name="torch", path=[folder]):
            if f"+{_INSTALLER}." not in (version := str(found.version)):
                return f"{folder} (version {version})"
        for package in _PACKAGES:
            spec = PathFinder.find_spec(package, [folder])
            if spec and spec.origin and not _is_ours(Path(spec.origin)):
                return spec.origin
    return None


def _record(site: Path, files: dict[Path, str], record: Path) -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for file, content in files.items():
        rows.writerow([os.path.relpath(file, site), _digest(content.encode()), ""])
    rows.writerow([os.path.relpath(record, site), "", ""])
    return text.getvalue()


def _digest(content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={digest.decode().rstrip('=')}"


def _recorded_files(site: Path, info: Path) -> Iterator[tuple[Path, str]]:
    if (record := info / "RECORD").is_file():
        for name, digest, _ in csv.reader(record.read_text("utf-8").splitlines()):
            yield Path(os.path.normpath(site / name)), digest


def _forget_constraint(settings_file: Path, constraints: Path) -> None:
    """Take our constraint out of settings that the user has since changed."""
    settings = configparser.RawConfigParser()
    settings.read(settings_file)
    listed = settings.get("install", "constraint", fallback="").split()
    if constraints.as_uri() in listed:
        listed.remove(constraints.as_uri())
        if listed:
            settings.set("install", "constraint", " ".join(listed))
        else:
            settings.remove_option("install", "constraint")
        with settings_file.open("w") as file:
            settings.write(file)


def _remove(site: Path, info: Path) -> None:
    packages = [site / name for name in _PACKAGES]
    for file, digest in _recorded_files(site, info):
        if file == Path(sys.prefix, "pip.conf") and file.is_file():  # in a link made by 0.1
            if _digest(file.read_bytes()) == digest:
                file.unlink()
            else:
                _forget_constraint(file, info / "constraints.txt")
        # An installer that ignored the link may have put PyTorch's files in its place.
        elif (file.stem == _PIN or any(map(file.is_relative_to, packages))) and _is_ours(file):
            file.unlink()
            for compiled in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
                compiled.unlink()
    for package in (*packages, site / "__pycache__"):
        for folder, _, _ in os.walk(package, topdown=False):
            if not os.listdir(folder):
                os.rmdir(folder)
    shutil.rmtree(info)


def _install(site: Path) -> Path:
    """Write the link, and return its file of constraints."""
    info = site / f"torch-{__version__}.dist-info"
    constraints = info / "constraints.txt"
    files = {
        info / "METADATA": _METADATA,
        info / "INSTALLER": f"{_INSTALLER}\n",
        info / "REQUESTED": "",
        info / "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        info / "top_level.txt": "".join(f"{name}\n" for name in _PACKAGES),
        constraints: f"torch=={__version__}\n",
        site / f"{_PIN}.pth": _PIN_HOOK,
        site / f"{_PIN}.py": _MARK + Path(pinning.__file__).read_text("utf-8") + _PIN_CALL,
        site / "torch" / "py.typed": _MARK,
        **{site / name / "__init__.py": _PACKAGE_SOURCE for name in _PACKAGES},
        **{site / name: _MARK + stub for name, stub in alias_stubs()},
    }
    record = info / "RECORD"
    # The record goes first, so that a link that was cut short can be removed.
    try:
        for file, content in {record: _record(site, files, record), **files}.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content, "utf-8")
    except OSError:
        if info.exists():
            _remove(site, info)
        raise
    return constraints


def _link(system: bool) -> None:
    if place := _find_pytorch():
        raise LinkError(
            f"PyTorch is installed in {place}. Uninstall it or use a new virtual environment. "
            "`opweave run` works beside it."
        )
    is_virtual = sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()
    if not is_virtual and not system:
        raise LinkError(
            f"{sys.prefix} is not a virtual environment. Add --system to link it all the same."
        )
    site = _site_packages()
    for info in _links(site):
        _remove(site, info)
    constraints = _install(site)
    print(f"Linked: `import torch` now gives opweave in {sys.prefix}")
    print(f"pip keeps the link. Give other installers, such as uv, `-c {constraints}`.")


def link(options: argparse.Namespace) -> None:
    try:
        _link(options.system)
    except (LinkError, OSError) as error:
        sys.exit(f"opweave link: {error}")


def unlink(options: argparse.Namespace) -> None:
    site = _site_packages()
    links = _links(site)
    try:
        for info in links:
            _remove(site, info)
    except (OSError, configparser.Error) as error:
        sys.exit(f"opweave unlink: {error}")
    print(f"Unlinked {sys.prefix}" if links else f"{sys.prefix} is not linked")
