"""Type stubs that tell editors what the names under `torch` are, for `opweave link`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_INTERNAL = {"capture", "cli", "core", "fake", "kernels", "native", "operators", "schema"}
_PRIVATE_DEFINITION = re.compile(r"^(?:class|def) (_[^\W_]\w*)", re.MULTILINE)


def _modules() -> Iterator[tuple[Path, Path]]:
    """Each source file, and its place under `torch`."""
    for file in sorted(_PACKAGE.rglob("*.py")):
        place = file.relative_to(_PACKAGE)
        top = place.parts[0]
        if top == "compat":
            if re.match(r"_[^_]", place.parts[1]):
                yield file, place.relative_to(top)
        elif top not in _INTERNAL and (top == "__init__.py" or not top.startswith("_")):
            yield file, place


def _dotted(file: Path) -> str:
    parts = file.relative_to(_PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def _stub(file: Path) -> str:
    # A star leaves out private names, and libraries use some, such as `_BatchNorm`.
    described = typed if (typed := file.with_suffix(".pyi")).exists() else file
    private = dict.fromkeys(_PRIVATE_DEFINITION.findall(described.read_text("utf-8")))
    names = ["*", *(f"{name} as {name}" for name in private)]
    if file == _PACKAGE / "__init__.py":
        names.append("__version__ as __version__")
    return "".join(f"from {_dotted(file)} import {name}\n" for name in names)


def alias_stubs() -> Iterator[tuple[Path, str]]:
    """The path and the text of a stub for each module of `torch`."""
    for file, place in _modules():
        # They never run, but editors warn of a `.pyi` that has no source beside it.
        is_top = place == Path("__init__.py")
        yield "torch" / (place.with_suffix(".pyi") if is_top else place), _stub(file)
