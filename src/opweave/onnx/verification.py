"""Compares an exported model with the original, and finds where they part."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opweave.autograd import no_grad
from opweave.core.tensor import Tensor
from opweave.export import probing
from opweave.export.tracing import Trace
from opweave.fx.interpreter import Interpreter
from opweave.onnx import files
from opweave.onnx.builder import Scope
from opweave.onnx.errors import VerificationError
from opweave.onnx.program import ONNXProgram
from opweave.onnx.runtime import Session
from opweave.onnx.translation import Translation
from opweave.onnx.values import Value


def _other_inputs(trace: Trace) -> Iterator[list[Any]]:
    """With the dynamic axes all 1, and then larger than in the example and unlike each other."""
    sizes = trace.sizes
    free = [each for each in sizes.sources if sizes.env.simplify(each) is each]
    larger = {}
    for index, symbol in enumerate(free, 1):
        step = getattr(sizes.sources[symbol].request, "factor", 1)
        larger[symbol] = min(
            sizes.env.hints[symbol] + index * step, sizes.env.declared_ranges[symbol][1]
        )
    smallest = {symbol: max(sizes.env.declared_ranges[symbol][0], 1) for symbol in free}
    doubled = {symbol: 2 * sizes.env.hints[symbol] for symbol in free}
    for changes in (smallest, larger, doubled) if free else ():
        if bindings := probing.with_sizes(trace, changes):  # type: ignore[arg-type]
            yield probing.inputs_at(trace, bindings)


def _first_divergence(translation: Translation, leaves: list[Any]) -> str:
    trace, main = translation.trace, translation.graph.scope
    calls = {n: v for n, v in translation.values.items() if isinstance(v, Value) and v.node}
    calls = {node: value for node, value in calls.items() if value.dtype.kind != "q"}
    names = [f"input{index}" for index in range(len(main.inputs))]
    scope = Scope(main.inputs, main.nodes, list(calls.values()))
    model = files.assemble(scope, translation.graph.opset, names, [f"{x}.value" for x in calls])
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    actual = Session(model, optimized=False).run(tensors) if calls else []
    interpreter = Interpreter(trace.graph_module, garbage_collect_values=False)
    with no_grad():
        interpreter.run(*(each.clone() for each in trace.state()), *leaves)
    for (node, value), result in zip(calls.items(), actual, strict=True):
        error, is_acceptable = probing.difference(result, interpreter.env[node])
        if not is_acceptable:
            call = node if "location" in node.meta else node.args[0]
            place = "{}:{}".format(*call.meta.get("location", ("<unknown>", 0)))
            label = f"{value.node.owner}/{value.node.op_type}".lstrip("/")
            return f"The first node to diverge is {label}, by {error:.3g}: {call.target} at {place}"
    return (
        "Each node agrees with the trace, so either the model does something that tracing can't "
        "see, such as reading data with NumPy, or the runtime's optimizations are at fault"
    )


def verify(program: ONNXProgram, translation: Translation, model: Any) -> None:
    """Random results are compared by their shapes alone."""
    trace = translation.trace
    reference, shapes_only = probing.eager_runner(model, trace), probing.is_random(trace)
    for leaves in (trace.example.leaves, *_other_inputs(trace)):
        try:
            expected = reference(leaves)
        except probing.REFUSALS:
            if leaves is trace.example.leaves:
                raise
            continue
        shapes = [tuple(each.shape) for each in leaves if isinstance(each, Tensor)]
        pairs = zip(program._results(leaves), expected, strict=True)
        differences = [probing.difference(*pair, shapes_only=shapes_only) for pair in pairs]
        for index, (error, is_acceptable) in enumerate(differences):
            if not is_acceptable:
                raise VerificationError(
                    f"for inputs of {shapes}, result {index} is off by {error:.3g}. "
                    + _first_divergence(translation, leaves)
                )
        program.verification.append((shapes, max(each.largest for each in differences)))
