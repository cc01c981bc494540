"""Runs a model in ONNX Runtime, on tensors."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.signs import resolved
from opweave.core.tensor import Tensor
from opweave.native.llvm import keep_forever
from opweave.native.threads import get_num_threads
from opweave.onnx import extra, files
from opweave.onnx.errors import OnnxExporterError
from opweave.operators.numpy_exchange import from_numpy

# To free a session is to wait for its threads, which a forked child lacks. So a child keeps all,
# even those that were garbage at the fork.
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()
_at_fork: list[Any] = []
os.register_at_fork(
    before=lambda: _at_fork.extend(_sessions),
    after_in_parent=_at_fork.clear,
    after_in_child=lambda: keep_forever(_at_fork.copy()),
)


class Session:
    """With `optimized` off, the runtime runs the nodes as they are in the file."""

    def __init__(self, model: Any, *, optimized: bool = True) -> None:
        runtime = extra.load("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = get_num_threads(), 4
        if not optimized:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.onnx")
            files.write(model, path, True)
            try:
                self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
            except Exception as error:  # its errors have no common base
                raise OnnxExporterError(f"ONNX Runtime can't load the model: {error}") from error
        _sessions.add(self._session)

    def run(
        self, tensors: Sequence[Tensor], optional: Mapping[str, Tensor] | None = None
    ) -> list[Tensor]:
        """Complex tensors go in as they are, and come out with a last dimension of 2."""
        inputs = self._session.get_inputs()
        arrays = (
            aten.view_as_real(x.detach())._array if x.is_complex() else x._array
            for x in map(resolved, tensors)
        )
        feed = {each.name: np.asarray(x, order="C") for each, x in zip(inputs, arrays, strict=True)}
        feed |= {name: each._array for name, each in (optional or {}).items()}
        try:
            results = self._session.run(None, feed)
        except Exception as error:
            raise OnnxExporterError(f"ONNX Runtime failed: {error}") from error
        return [from_numpy(np.asarray(each)) for each in results]
