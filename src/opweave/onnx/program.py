"""`ONNXProgram`: an exported model that can be saved and called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.export import trees
from opweave.export.graph_signature import OutputKind
from opweave.export.joining import Trace
from opweave.export.program import ExportedProgram, check_inputs
from opweave.onnx import extra, files
from opweave.onnx.runtime import Session


class ONNXProgram:
    """`model` is an `onnx_ir.Model`. It shares memory with the weights of the exported module."""

    def __init__(self, model: Any, trace: Trace) -> None:
        self.model, self.exported_program, self._trace = model, ExportedProgram(trace), trace
        # After `verify=True`: the inputs' shapes and the largest error, for each run.
        self.verification: list[tuple[list[tuple[int, ...]], float]] = []
        self._session: Session | None = None
        # What the last call left in the model's tensors, by path.
        self._state: dict[str, Tensor] = {}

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

    def _results(self, leaves: Sequence[Any], state: Mapping[str, Tensor]) -> list[Any]:
        """The model's flat results, with those that the file leaves out, and then its writes."""
        self._session = self._session or Session(self.model)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        outputs, results = iter(self._session.run(tensors, state)), []
        nodes = self._trace.graph_module.graph.output_node().args[0]
        own = self._trace.user_outputs(nodes)
        for each in (*own, *nodes[: len(nodes) - len(own)]):
            result = each if each is None or isinstance(each, str) else next(outputs)
            fake = getattr(each, "meta", {}).get("val")
            is_complex = isinstance(fake, Tensor) and fake.is_complex()
            results.append(aten.view_as_complex(result) if is_complex else result)
        return results

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """Run in ONNX Runtime, with the model's arguments. The results are the file's outputs.

        The program carries its own copy of the model's state from one call to the next.
        """
        trace = self._trace
        check_inputs(trace, leaves := trees.flatten_call(trace.example.spec, args, kwargs))
        results = self._results(leaves, self._state)
        names = {each.name for each in self.model.graph.inputs}
        writes = results[trace.out_spec.num_leaves :]
        for spec, value in zip(trace.signature.output_specs, writes, strict=False):
            if (
                spec.target
                and spec.target in names
                and spec.kind is not OutputKind.USER_INPUT_MUTATION
            ):
                self._state[spec.target] = value.clone()
        return [each for each in results if isinstance(each, Tensor)]

    def __repr__(self) -> str:
        return f"ONNXProgram(\n{self.model}\n)"
