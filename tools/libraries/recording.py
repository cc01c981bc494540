"""Runs one library's cases with whatever `torch` is, and saves their results."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import pickle
import random
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch


def arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from arrays(f"{name}.{key}", item)
    elif isinstance(value, torch.Tensor):
        yield f"{name}.type", np.array(f"{type(value).__name__} of {value.dtype}")
        yield (
            name,
            (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).copy(),
        )
    else:
        yield name, np.array(str(value) if value is None else value)


def allow_torchvision_without_operators() -> None:
    """The usual wheel's extension needs a CUDA build of PyTorch, and its import two schemas."""
    if (spec := importlib.util.find_spec("torchvision")) is None:
        return
    folder = Path(str(spec.origin)).parent
    try:
        torch.ops.load_library(str(next(folder.glob("_C*.so"))))
    except OSError:
        for name in "nms", "qnms":
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def run(case: Any) -> dict[str, np.ndarray] | str:
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            return dict(each for name, value in case() for each in arrays(name, value))
    except Exception:
        return traceback.format_exc(-6)


def main(library: str, file: str, *only: str) -> None:
    allow_torchvision_without_operators()
    module = importlib.import_module(f"tools.libraries.cases.with_{library}")
    results = {
        name: run(case)
        for name, case in vars(module).copy().items()
        if inspect.isgeneratorfunction(case) and name in (only or [name]) and name[0] != "_"
    }
    Path(file).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
