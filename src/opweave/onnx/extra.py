"""The packages of the `onnx` extra, which load on first use."""

import importlib
from typing import Any


def load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"ONNX export needs {error.name}: pip install onnx onnx-ir onnxruntime", name=error.name
        ) from error
