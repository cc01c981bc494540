"""Loads a module of ours together with one of Python's that would slow the start."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Companion:
    """Finds one top-level module as Python would, and stands in as its loader."""

    def __init__(self, name: str, companion: str) -> None:
        self._name, self._companion = name, companion

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or (spec := PathFinder.find_spec(name)) is None:
            return None
        self._loader: Any = spec.loader
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        importlib.import_module(self._companion)


def import_with(name: str, companion: str) -> None:
    """Import `companion` as soon as the module `name` is imported, or now if it has been."""
    if name in sys.modules:
        importlib.import_module(companion)
    else:
        sys.meta_path.insert(0, _Companion(name, companion))
