"""Compares an exported model with the original, and finds where they part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opweave.autograd import no_grad
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.symbolic import evaluate
from opweave.core.symbolic.regions import Point
from opweave.core.tensor import Tensor
from opweave.export.graph_signature import OutputKind
from opweave.export.joining import Trace
from opweave.export.snapshots import Snapshot
from opweave.export.tracing import flat_caller
from opweave.fx.graph_module import GraphModule
from opweave.fx.interpreter import Interpreter
from opweave.fx.node import Node, fetch
from opweave.onnx import files
from opweave.onnx.builder import Scope
from opweave.onnx.errors import VerificationError
from opweave.onnx.program import ONNXProgram
from opweave.onnx.runtime import Session
from opweave.onnx.translation import Translation
from opweave.onnx.values import Value

# A graph for sizes beyond this is not run, since it could take any time.
_LARGEST_SIZE = 4096
_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError)


class Difference(NamedTuple):
    largest: float
    is_acceptable: bool


def difference(actual: Any, expected: Any, *, shapes_only: bool = False) -> Difference:
    """How far apart two results are, and whether rounding explains that."""
    if not isinstance(expected, Tensor):
        value = actual.item() if isinstance(actual, Tensor) else actual
        is_same = value == expected or (type(expected) is float and np.isclose(value, expected))
        return Difference(0 if is_same else np.inf, bool(is_same))
    if not isinstance(actual, Tensor) or actual._shape != expected._shape:
        return Difference(np.inf, False)
    if shapes_only or not expected.numel():
        return Difference(0, True)
    wide = np.complex128 if expected.is_complex() else np.float64
    got, want = actual._array.astype(wide), expected._array.astype(wide)
    with np.errstate(all="ignore"):
        errors = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, abs(got - want))
    largest = float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())
    if expected._dtype.kind not in "fc":
        return Difference(largest, largest == 0)
    tolerance = 3e-2 if expected._dtype.itemsize < 4 else 1e-3
    # Masks put huge numbers among ordinary ones, so the scale is the typical size.
    size = np.nan_to_num(np.abs(want), nan=0, posinf=0)
    allowed = tolerance * (size + np.median(size[size > 0] if size.any() else size) + 1e-3)
    return Difference(largest, bool(np.all(errors <= allowed)))


def _resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The example cut or repeated, so that its values stay valid, such as token numbers."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for dim, size in enumerate(shape):
        if size != tensor._shape[dim]:
            tensor = tensor.index_select(dim, aten.arange(size) % tensor._shape[dim])
    return tensor.detach().clone()


def _inputs_at(trace: Trace, bindings: Point) -> list[Any]:
    return [
        _resized(leaf, trace.sizes.shape_at(i, leaf, bindings))
        if isinstance(leaf, Tensor)
        else leaf
        for i, leaf in enumerate(trace.example.leaves)
    ]


def _other_inputs(trace: Trace) -> Iterator[list[Any]]:
    """With the dynamic axes all 1, larger than in the example, and as each graph was traced."""
    sizes, example = trace.sizes, trace.sizes.bindings(trace.example.leaves)
    ranges = sizes.declared.ranges
    free = [each for each in sizes.sources if sizes.env.simplify(each) is each]
    larger = {}
    for index, symbol in enumerate(free, 1):
        step = getattr(sizes.sources[symbol].request, "factor", 1)
        larger[symbol] = int(min(example[symbol] + index * step, ranges[symbol][1]))
    smallest = {symbol: int(max(ranges[symbol][0], 1)) for symbol in free}
    doubled = {symbol: 2 * example[symbol] for symbol in free}
    points = [
        {each: evaluate(sizes.env.simplify(each), changes) for each in example}
        for changes in (smallest, larger, doubled)
    ]
    points += [x.point for x in trace.cases if max(x.point.values(), default=0) <= _LARGEST_SIZE]
    accepted = sizes.declared.where(*(each.expr for each in trace.checks))
    for index, point in enumerate(points):
        if point not in (example, *points[:index]) and point in accepted:
            yield _inputs_at(trace, point)


def _expected(model: Any, trace: Trace, leaves: list[Any]) -> list[Any]:
    """The model's flat results, then its writes. It and the inputs are left as they were."""
    specs = [each for each in trace.signature.output_specs if each.target is not None]
    copies = [each.clone() if isinstance(each, Tensor) else each for each in leaves]
    given = trace.signature.input_specs[len(trace.state()) :]
    inputs = {spec.arg.name: leaf for spec, leaf in zip(given, copies, strict=True)}
    written = [
        inputs[x.target]
        if x.kind is OutputKind.USER_INPUT_MUTATION
        else trace.held[x.target].tensor
        for x in specs
        if x.target is not None
    ]
    kept = [*written, *(model.buffers() if getattr(model, "training", False) else ())]
    snapshot, saved = Snapshot(model, leaves, watches=written), [each.clone() for each in kept]
    try:
        results = flat_caller(model, trace.example)(copies)[0]
        assigned = {id(each.old): each.new for each in snapshot.changes()}
        assigned |= dict(zip(map(id, inputs.values()), copies, strict=True))
        results += [assigned.get(id(each), each) for each in written]
        return [each.clone() if isinstance(each, Tensor) else each for each in results]
    finally:
        snapshot.restore()
        for tensor, before in zip(kept, saved, strict=True):
            tensor.copy_(before)


def _draws(node: Node, module: GraphModule) -> bool:
    if node.op == "get_attr":
        found = fetch(module, node.target)
        return isinstance(found, GraphModule) and bool(_random_nodes(found))
    if Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = [each.name for each in node.target._schema.arguments]
    given = {"dropout_p": 0} if "dropout_p" in names else {}
    given |= dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return all(given.get(name, True) for name in ("train", "training", "dropout_p"))


def _random_nodes(module: GraphModule) -> set[Node]:
    """The nodes whose values depend on a random draw."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        if not found.isdisjoint(node.all_input_nodes) or _draws(node, module):
            found.add(node)
    return found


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
    random = _random_nodes(trace.graph_module)
    for (node, value), result in zip(calls.items(), actual, strict=True):
        error, is_acceptable = difference(result, interpreter.env[node])
        if not is_acceptable and node not in random:
            call = node if "location" in node.meta else node.args[0]
            place = "{}:{}".format(*call.meta.get("location", ("<unknown>", 0)))
            label = f"{value.node.owner}/{value.node.op_type}".lstrip("/")
            return f"The first node to diverge is {label}, by {error:.3g}: {call.target} at {place}"
    return (
        "Each node agrees with the trace, so either the model does something that tracing can't "
        "see, such as reading data with NumPy, or the runtime's optimizations are at fault"
    )


def verify(program: ONNXProgram, translation: Translation, model: Any) -> None:
    """Results that depend on a random draw are compared by their shapes alone."""
    trace = translation.trace
    nodes, random = (
        trace.graph_module.graph.output_node().args[0],
        _random_nodes(trace.graph_module),
    )
    own = trace.user_outputs(nodes)
    are_random = [each in random for each in (*own, *nodes[: len(nodes) - len(own)])]
    for leaves in (trace.example.leaves, *_other_inputs(trace)):
        try:
            expected = _expected(model, trace, leaves)
        except _REFUSALS:  # such as for a token that the repeated example makes invalid
            if leaves is trace.example.leaves:
                raise
            continue
        shapes = [tuple(each.shape) for each in leaves if isinstance(each, Tensor)]
        rows = zip(program._results(leaves, {}), expected, are_random, strict=True)
        differences = [difference(x, y, shapes_only=is_random) for x, y, is_random in rows]
        for index, (error, is_acceptable) in enumerate(differences):
            if not is_acceptable:
                raise VerificationError(
                    f"for inputs of {shapes}, result {index} is off by {error:.3g}. "
                    + _first_divergence(translation, leaves)
                )
        program.verification.append((shapes, max(each.largest for each in differences)))
