"""The import hook that answers for `torch` and `torchgen` with opweave's own modules.

Child interpreters load this file by its path as they start. It must not import opweave, or
anything else slow, until someone asks for `torch`.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

TYPE_CHECKING = False  # `typing` takes longer to import than the interpreter takes to start.
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.metadata import Distribution, DistributionFinder
    from types import CodeType, ModuleType
    from typing import Any

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_COMPAT = "opweave.compat."


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.startswith("__")


def _real_names(alias: str) -> list[str]:
    """The modules that an alias may stand for, best first."""
    top, dot, rest = alias.partition(".")
    if top == "torchgen":
        return [_COMPAT + alias]
    adapters = [_COMPAT + rest] if _is_private(rest) else []
    # `from torch import _C` asks for `opweave._C`, because it goes by the package's `__name__`.
    return adapters if top == "opweave" else [*adapters, f"opweave{dot}{rest}"]


def _publish(name: str, module: ModuleType) -> None:
    """Enter one of opweave's modules in `sys.modules` under its PyTorch name."""
    adapter = name.removeprefix(_COMPAT)
    if adapter.partition(".")[0] == "torchgen" and adapter != name:
        sys.modules.setdefault(adapter, module)
    elif _is_private(adapter):
        sys.modules.setdefault(f"torch.{adapter}", module)
        if "." not in adapter:
            vars(sys.modules["opweave"]).setdefault(adapter, module)
    else:
        sys.modules.setdefault("torch" + name.removeprefix("opweave"), module)


def publish_loaded_modules() -> None:
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "opweave" and module is not None:
            _publish(name, module)


def _publish_once_loaded(name: str, loader: SourceFileLoader) -> None:
    """Libraries search `sys.modules` for PyTorch's names."""
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        execute(module)
        if name in sys.modules:
            _publish(name, sys.modules[name])
            import_module("opweave.core.names").adopt(sys.modules[name])

    loader.exec_module = exec_module  # type: ignore[method-assign]


class _AliasLoader:
    """Hands over an existing module in place of a new one."""

    def __init__(self, real_spec: Any) -> None:
        self._real_spec = real_spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = import_module(self._real_spec.name)
        self._real_spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._real_spec  # The import system has just overwritten it.
        publish_loaded_modules()

    def get_code(self, name: str) -> CodeType:
        """The module's code, for `python -m torch.something`."""
        return self._real_spec.loader.get_code(self._real_spec.name)


def _alias_spec(alias: str) -> ModuleSpec | None:
    from importlib.util import find_spec

    for name in _real_names(alias):
        try:
            real = find_spec(name)
        except ModuleNotFoundError as error:
            if not name.startswith(f"{error.name}."):
                raise
            continue
        if real is not None:
            loader: Any = _AliasLoader(real)
            spec = ModuleSpec(alias, loader, origin=real.origin)
            spec.submodule_search_locations = real.submodule_search_locations
            return spec
    return None


def _torch_distribution() -> Distribution:
    from importlib.metadata import Distribution
    from pathlib import Path

    versions: dict[str, Any] = {}
    exec(Path(_PACKAGE_FOLDER, "version.py").read_bytes(), versions)
    files = {
        "METADATA": (
            f"Metadata-Version: 2.1\nName: torch\nVersion: {versions['__version__']}\n"
            "Summary: opweave, standing in for PyTorch\n"
        ),
        "top_level.txt": "torch\ntorchgen\n",
    }

    class TorchDistribution(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(_PACKAGE_FOLDER).parent / path

    return TorchDistribution()


class TorchAliasFinder:
    """Finds the aliases and their distribution metadata. It must be first in `sys.meta_path`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top in ("torch", "torchgen"):
            return _alias_spec(name)
        if top != "opweave":
            return None
        spec = self._find_real_spec(name, path, target)
        if spec is None:
            return _alias_spec(name)
        if isinstance(spec.loader, SourceFileLoader):
            _publish_once_loaded(name, spec.loader)
        return spec

    def _find_real_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                # A folder that happens to be named opweave would be found as a namespace package.
                if spec is not None and (spec.origin is not None or name != "opweave"):
                    return spec
        if name == "opweave":  # The parent process found it on a path that this one lacks.
            return PathFinder.find_spec(name, [os.path.dirname(_PACKAGE_FOLDER)])
        return None

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        # Installers search particular folders, and must see only what is really in them.
        if (context.name or "torch").lower() == "torch" and context.path == sys.path:
            ours = _torch_distribution()
            named = type(context)(name="torch")
            first = next(iter(PathFinder.find_distributions(named)), None)
            if first is None or first.version != ours.version:  # Or else a link says the same.
                yield ours


def install() -> None:
    """Put the finder first in line. One loaded at start-up is another class of the same name."""
    name = TorchAliasFinder.__name__
    others = [finder for finder in sys.meta_path if type(finder).__name__ != name]
    sys.meta_path[:] = [TorchAliasFinder(), *others]
