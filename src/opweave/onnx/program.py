"""`ONNXProgram`: an exported model that can be saved and called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.export import trees
from opweave.export.program import ExportedProgram
from opweave.export.tracing import Trace
from opweave.onnx import extra, files
from opweave.onnx.runtime import Session


class ONNXProgram:
    """`model` is an `onnx_ir.Model`. It shares memory with the weights of the exported module."""

    def __init__(self, model: Any, trace: Trace) -> None:
        self.model, self.exported_program, self._trace = model, ExportedProgram(trace), trace
        # After `verify=True`: the inputs' shapes and the largest error, for each run.
        self.verification: list[tuple[list[tuple[int, ...]], float]] = []
        self._session: Session | None = None

    @property
    def model_proto(self) -> Any:
        return extra.load("onnx_ir").to_proto(self.model)

    def save(self, destination: Any, *, external_data: bool | None = None) -> None:
        """Write to a path or a binary file. Weights over 2 GB always go to `destination.data`."""
        files.write(self.model, destination, bool(external_data))

    def optimize(self) -> None:
        """Nothing is left to do: constants were folded and dead nodes dropped on the way here."""

    def release(self) -> None:
        """Free the runtime's session. The next call makes one from `model` as it is then."""
        self._session = None

    def _run(self, leaves: Sequence[Any]) -> list[Tensor]:
        self._session = self._session or Session(self.model)
        return self._session.run([each for each in leaves if isinstance(each, Tensor)])

    def _results(self, leaves: Sequence[Any]) -> list[Any]:
        """The model's flat results, with those that the file leaves out."""
        outputs, results = iter(self._run(leaves)), []
        for each in self._trace.user_outputs(self._trace.graph_module.graph.output_node().args[0]):
            result = each if each is None or isinstance(each, str) else next(outputs)
            fake = getattr(each, "meta", {}).get("val")
            is_complex = isinstance(fake, Tensor) and fake.is_complex()
            results.append(aten.view_as_complex(result) if is_complex else result)
        return results

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Run in ONNX Runtime, with the model's arguments. The results are flat."""
        example = self._trace.example
        leaves = trees.flatten_call(example.spec, args, kwargs)
        for name, given, traced in zip(example.names, leaves, example.leaves, strict=True):
            if not isinstance(traced, Tensor) and (isinstance(given, Tensor) or given != traced):
                raise RuntimeError(f"{name} was exported as {traced!r}, but is {given!r}")
        return [each for each in self._results(leaves) if isinstance(each, Tensor)]

    def __repr__(self) -> str:
        return f"ONNXProgram(\n{self.model}\n)"
