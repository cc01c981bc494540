"""Finds and parses a project's Python files and notebooks."""

from __future__ import annotations

import ast
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from opweave.cli.check.magics import as_python

Skip = Callable[[Path | str, object], None]
ERRORS = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)
_SUFFIXES = (".py", ".ipynb")
_FOREIGN_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Source(NamedTuple):
    tree: ast.Module
    # In a notebook, lines are numbered through all its cells. Each cell follows this many.
    cell_offsets: list[int]

    def place(self, line: int) -> str:
        before = [offset for offset in self.cell_offsets if offset < line]
        return f"cell {len(before)}:{line - before[-1]}" if before else str(line)


def describe(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.msg} (line {error.lineno})" if error.lineno else error.msg
    if isinstance(error, RecursionError | MemoryError):
        return "it is nested too deeply"
    return getattr(error, "strerror", None) or str(error)


def _is_foreign(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _FOREIGN_FOLDERS:
        return True
    return any(os.path.exists(folder / mark) for mark in _ENVIRONMENT_MARKS)


def find_files(paths: Iterable[Path], skip: Skip) -> Iterator[Path]:
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        for parent, folders, names in os.walk(path, onerror=lambda e: skip(e.filename, e.strerror)):
            folders[:] = sorted(name for name in folders if not _is_foreign(Path(parent, name)))
            files = (
                Path(parent, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES)
            )
            yield from filter(os.path.isfile, files)


def _parse(text: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _parse_cell(text: str) -> ast.Module:
    try:
        return _parse(text)
    except SyntaxError:
        return _parse(as_python(text))


def _cells(path: Path) -> list[str]:
    """The text of each cell, which is empty unless it is code."""
    notebook = json.loads(path.read_bytes())
    try:
        sheets = notebook.get("worksheets", [notebook])  # Before version 4, cells had sheets.
        return [
            "".join(cell.get("source", cell.get("input"))) if cell["cell_type"] == "code" else ""
            for sheet in sheets
            for cell in sheet["cells"]
        ]
    except (AttributeError, KeyError, TypeError):
        raise ValueError("it is not a Jupyter notebook") from None


def read(path: Path, skip: Skip) -> Source:
    if path.suffix.lower() != ".ipynb":
        return Source(_parse(path.read_bytes()), [])
    source, offset = Source(_parse(""), []), 0
    for number, text in enumerate(_cells(path), start=1):
        source.cell_offsets.append(offset)
        try:
            source.tree.body.extend(ast.increment_lineno(_parse_cell(text), offset).body)
        except ERRORS as error:
            skip(f"{path}:cell {number}", describe(error))
        offset += len(text.splitlines()) + 1
    return source
