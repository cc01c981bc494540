"""Make `import torch` give opweave, in this process and in the interpreters that it starts."""

import os
import sys
import warnings
from importlib import import_module
from types import ModuleType

from opweave.compat import finder
from opweave.core import names

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def alias_child_interpreters() -> None:
    """Set the variables that make later interpreters of this environment start with the alias."""
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    others = [entry for entry in entries if entry != _STARTUP_FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *others])
    os.environ["OPWEAVE_ALIAS"] = f"{sys.hexversion}:{os.path.realpath(sys.prefix)}"


def _publish_loaded_modules() -> None:
    finder.publish_loaded_modules()
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "opweave" and module is not None:
            names.adopt(module)


def as_torch() -> None:
    """Make `torch` and its submodules names for opweave's, here and in child interpreters.

    Call it before importing anything that imports `torch`. Calling it again does no harm.

    Raises:
        RuntimeError: if PyTorch is already imported.
    """
    current = sys.modules.get("torch")
    if current is None:
        sys.modules.pop("torch", None)  # None is how a program blocks an import.
        if "transformers" in sys.modules:
            warnings.warn(
                "transformers has already looked for torch and remembers the answer: "
                "call opweave.as_torch() before importing it",
                stacklevel=2,
            )
    elif current is not sys.modules["opweave"]:
        raise RuntimeError(
            f"opweave cannot stand in for torch, because PyTorch is already imported: {current!r}. "
            "Call opweave.as_torch() before anything imports torch, "
            "or start the program with `opweave run`."
        )
    finder.install()
    _publish_loaded_modules()
    alias_child_interpreters()


def replace_link(name: str) -> ModuleType:
    """Put opweave in place of the package that `opweave link` wrote, as that is being imported."""
    finder.install()
    real = import_module("opweave" if name == "torch" else f"opweave.compat.{name}")
    sys.modules[name] = real
    _publish_loaded_modules()
    return real
