"""`opweave export`: a model to a verified ONNX file."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from opweave import onnx
from opweave.cli import models
from opweave.compat.alias import as_torch
from opweave.onnx import extra


def _rows(values: Any) -> Iterator[tuple[str, str, str]]:
    """Names that differ only in a number, as a cache's do, share a row."""
    rows = [(x.name, x.dtype.name.lower(), f"[{', '.join(map(str, x.shape))}]") for x in values]
    keys = [(re.sub(r"\.\d+\.", ".*.", name), *rest) for name, *rest in rows]
    for (name, dtype, shape), count in Counter(keys).items():
        yield (
            f"{name} ({count})" if count > 1 else rows[keys.index((name, dtype, shape))][0],
            dtype,
            shape,
        )


def _report(console: Any, program: onnx.ONNXProgram, path: str) -> None:
    table = extra.load("rich.table").Table("", "Name", "Type", "Shape", box=None)
    graph = program.model.graph
    for role, values in (("input", graph.inputs), ("output", graph.outputs)):
        for row in _rows(values):
            table.add_row(role, *row)
    for column in table.columns:
        column.overflow = "fold"
    console.print(table)
    if runs := program.verification:
        largest = max(error for _, error in runs)
        console.print(f"Largest error in ONNX Runtime: {largest:.2g} (shapes tried: {len(runs)})")
    console.print(
        f"Wrote {path} (opset {graph.opset_imports['']}, {len(graph)} nodes)", soft_wrap=True
    )


def _export(options: argparse.Namespace) -> None:
    if not os.path.isdir(folder := os.path.dirname(options.output) or "."):
        raise ValueError(f"the folder {folder} does not exist")
    console = extra.load("rich.console").Console
    errors, text = console(stderr=True), extra.load("rich.text").Text
    as_torch()
    with errors.status(text(f"Loading {options.model}")) as status:
        job = models.find(options.model)
        status.update("Exporting and verifying" if options.verify else "Exporting")
        program = onnx.export(
            job.model, job.args, opset_version=options.opset, verify=options.verify, **job.options
        )
        status.update("Writing")
        program.save(options.output, external_data=options.external_data)
    _report(console(markup=False, emoji=False, highlight=False), program, options.output)


def export(options: argparse.Namespace) -> None:
    try:
        _export(options)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"opweave export: {error}")
