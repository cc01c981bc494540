"""The operators of other projects' extension libraries, which are built for libtorch."""

from __future__ import annotations

import importlib
from pathlib import Path

# By the package's folder and the library's name, the modules that define its operators.
_PORTS = {
    ("torchvision", "_C"): ("boxes", "regions", "deformable"),
    ("torchvision", "image"): ("images",),
}


def load_port(path: str) -> bool:
    """Define the operators that a library would, and say whether there is a port of it."""
    file = Path(path)
    name = file.name.partition(".")[0].removesuffix("_stable")
    modules = _PORTS.get((file.parent.name, name), ())
    for module in modules:
        importlib.import_module(f"{__name__}.{module}")
    return bool(modules)
