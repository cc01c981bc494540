"""Traces a graph, and its backward pass if it needs one, into functional graphs of aten operators.

The first trace is of eager behaviour, writes and autograd included. Only if it contains a write
is it traced once more, through `functionalize`.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opweave._interrupts import scope
from opweave.amp.autocast_mode import clear_autocast_cache
from opweave.autograd.gradients import grad
from opweave.compiler.ir import UnsupportedGraphError
from opweave.compiler.recomputing import split_needed
from opweave.compiler.relays import Point, Tier, find_parents, find_tiers
from opweave.compiler.unused import may_raise, unused_checks
from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import AUTOCAST, GRAD_MODE, SIGNS
from opweave.core.state import changed_keys, state
from opweave.core.tensor import Tensor, meta_tensor
from opweave.fake import FakeTensorMode
from opweave.fake.tensor import fake_of
from opweave.func.functionalization import FunctionalizeInterpreter
from opweave.fx import Graph, GraphModule, Node
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.experimental.proxy_mode import ProxyTorchDispatchMode
from opweave.fx.experimental.selections import results_would_show, writes_would_show
from opweave.fx.node import map_arg, written_by
from opweave.native.locks import cached_property
from opweave.operators.declare.primitive import check_writable
from opweave.operators.strided import may_overlap


class Pass:
    """A graph of aten operators with a `val` on each node, and the owner of its attributes."""

    def __init__(self, root: Any, graph: Graph) -> None:
        self.root, self.graph = root, graph
        graph.owning_module = root
        self.weights: Sequence[int] = ()  # the inputs that are unlikely to change between calls
        self.updates: dict[int, int] = {}  # the outputs that may overwrite inputs, and those inputs

    @property
    def has_effects(self) -> bool:
        return any(node.op == "call_function" and node.is_impure() for node in self.graph.nodes)

    @cached_property
    def module(self) -> GraphModule:
        return GraphModule(self.root, self.graph)


class Output(NamedTuple):
    """Where a leaf of the graph's result comes from: an input, or a result of the forward graph.

    With a `window`, which is a fake tensor and that of its source, it is a view of that.
    """

    is_input: bool
    position: int
    window: tuple[Tensor, Tensor] | None = None


@dataclass
class Trace:
    """`forward` gives the results, the new values of the `written` inputs, `check_count` values
    that are made only for their errors, and what is saved.

    `backward` takes what is saved and the gradients of the `differentiable` results. It gives
    those of the `trained` inputs, each of which depends on its set in `sources` of the former.
    """

    original: GraphModule
    inputs: list[Any]
    structure: pytree.TreeSpec
    outputs: list[Output]
    result_count: int
    written: list[int]
    differentiable: list[int]
    trained: list[int]
    grad_mode: bool | None  # as the graph leaves it, if it changes it
    forward: Pass = field(init=False)
    backward: Pass | None = None
    sources: list[frozenset[int]] = field(default_factory=list)
    tiers: list[Tier] = field(default_factory=list)
    parents: dict[int, int] = field(default_factory=dict)
    check_count: int = 0


class _Joint(NamedTuple):
    """Both passes in one graph, whose last placeholders are the gradients of the results."""

    tracer: PythonKeyTracer
    forward: set[Node]
    results: list[Any]
    gradients: list[Any]


def _blank(model: Any, mode: FakeTensorMode) -> Any:
    """A fake that is laid out like a tensor, at the start of a storage of its own."""
    if not isinstance(model, Tensor):
        return model
    fake = fake_of(model, mode, model._keys)
    fake._storage, fake._offset = None, 0
    return fake


@scope
def _recording(mode: FakeTensorMode, inputs: Sequence[Any]) -> Iterator[PythonKeyTracer]:
    # As formulas, its steps join the convolution before it and the activation after it.
    batch_norm = aten._native_batch_norm_legit_no_training.default
    table = {batch_norm: batch_norm.declaration.decomposed}
    tracer, keys = PythonKeyTracer(mode), state.keys
    for position, value in enumerate(inputs):
        tracer.add_input(value, f"input{position}")
    # The caller's hooks are for the real tensors that the compiled node saves.
    hooks = state.saved_tensor_hooks
    try:
        state.saved_tensor_hooks = []
        clear_autocast_cache()  # real and fake casts must not stand in for each other
        with mode, ProxyTorchDispatchMode(tracer, "fake", decomposition_table=table):
            yield tracer
    finally:
        state.keys, state.saved_tensor_hooks = keys, hooks
        tracer.restore_grads()
        clear_autocast_cache()


def _refuse(condition: object, reason: str) -> None:
    if condition:
        raise UnsupportedGraphError(reason)


@contextmanager
def _refusing_errors() -> Iterator[None]:
    """Operators raise these for bad arguments, and for data or rules that a fake tensor lacks.

    Run as it is, the graph then works, or raises where eager mode does.
    """
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        raise UnsupportedGraphError(str(error)) from error


def _overlaps_itself(tensor: Tensor) -> bool:
    """The gradient of a view of it could not tell apart the elements that coincide."""
    return tensor._strides is not None and may_overlap(tensor._shape, tensor._strides)


def _sort_outputs(leaves: Sequence[Any], inputs: Sequence[Any]) -> tuple[list[Output], list[Any]]:
    """Views of inputs, and of what other outputs show too, are made again after each run."""
    owners = {x.untyped_storage(): i for i, x in enumerate(inputs) if isinstance(x, Tensor)}
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    sharing = Counter(leaf.untyped_storage() for leaf in tensors.values())
    outputs: list[Output] = []
    results: list[Any] = []
    positions: dict[int, int] = {}
    for leaf in leaves:
        source, owner = leaf, None
        if isinstance(leaf, Tensor):
            _refuse(leaf._keys & SIGNS, "an output is a conjugate or negative view")
            if (owner := owners.get(leaf.untyped_storage())) is not None:
                source = inputs[owner]
            elif sharing[leaf.untyped_storage()] > 1 and leaf._base is not None:
                source = leaf._base
        if leaf is not source:
            _refuse(leaf._dtype is not source._dtype, "an output is a view with another dtype")
            is_own = leaf.requires_grad and leaf._base is not source
            _refuse(is_own, "an output shows an input's memory but has a history of its own")
            is_shared = leaf.requires_grad and owner is not None and _overlaps_itself(source)
            _refuse(is_shared, "an output is a view of an input that overlaps itself")
        if owner is None and positions.setdefault(id(source), len(results)) == len(results):
            results.append(source)
        position = positions[id(source)] if owner is None else owner
        outputs.append(
            Output(owner is not None, position, None if leaf is source else (leaf, source))
        )
    return outputs, results


def _storages(nodes: Sequence[Node]) -> set[Any]:
    values = (node.meta.get("val") for node in nodes)
    return {each.untyped_storage() for each in values if isinstance(each, Tensor)}


def _written_storages(nodes: Sequence[Node]) -> set[Any]:
    return _storages([each for node in nodes for each in written_by(node)])


def _check_inputs(graph: Graph, inputs: Sequence[Any], returned: Sequence[Any]) -> None:
    """Refuse what a graph did to its inputs, other than to their values."""
    placeholders = graph.find_nodes(op="placeholder")
    for node, fake in zip(placeholders, inputs, strict=True):
        if isinstance(fake, Tensor):
            _refuse(not fake.is_leaf, "autograd records a write to an input")
            before = node.meta["val"]
            changed = any(
                getattr(fake, name) is not getattr(before, name)
                for name in ("_shape", "_strides", "_offset", "_storage", "requires_grad")
            )
            _refuse(changed, "the graph changes an input's shape, storage or requires_grad")
            _refuse(fake.grad is not None, "the graph sets an input's grad")
    given = _storages(placeholders)
    for node in graph.nodes:
        is_strided = getattr(node.target, "_opname", "").startswith("as_strided")
        if is_strided and (node.users or node in returned):
            _refuse(_storages(node.args[:1]) & given, "as_strided sees past an input")


def _trace_eager(gm: GraphModule, inputs: list[Any], mode: FakeTensorMode) -> tuple[Trace, _Joint]:
    with _recording(mode, inputs) as tracer:
        keys, graph = state.keys, tracer.graph
        with _refusing_errors():
            leaves, structure = pytree.tree_flatten(gm.forward(*inputs))
            for written in [each for node in graph.nodes for each in written_by(node)]:
                check_writable(written.meta["val"])  # which only real kernels do
        _refuse((keys ^ state.keys) & ~GRAD_MODE, "the graph leaves a mode switched on or off")
        shown = [tracer.create_arg(each) for each in leaves]
        _check_inputs(graph, inputs, shown)
        traced = list(graph.nodes), [each for each in shown if type(each) is Node]
        _refuse(
            writes_would_show(*traced) or results_would_show(*traced),
            "a view that a tensor selects is returned, or its memory is written to",
        )
        outputs, results = _sort_outputs(leaves, inputs)
        returned, forward = [tracer.create_arg(each) for each in results], list(graph.nodes)
        changed = _written_storages(forward)
        trace = Trace(
            gm,
            inputs,
            structure,
            outputs,
            len(results),
            [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x._storage in changed],
            [i for i, x in enumerate(results) if isinstance(x, Tensor) and x.requires_grad],
            [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad],
            None if keys == state.keys else bool(state.keys & GRAD_MODE),
        )
        captured = graph.find_nodes(op="get_attr")
        _refuse(_storages(captured) & changed, "the graph writes to a tensor that is no input")
        joint = _Joint(tracer, set(forward), returned, [])
        if roots := [results[position] for position in trace.differentiable]:
            learns = any(getattr(x.meta.get("val"), "requires_grad", False) for x in captured)
            _refuse(learns, "a tensor that is no input requires grad")
            _refuse(any(root.is_leaf for root in roots), "an output is a leaf that requires grad")
            _refuse(not keys & GRAD_MODE, "the graph switches autograd on")
            points = {
                Point(False, position): results[position] for position in trace.differentiable
            }
            for position, (output, leaf) in enumerate(zip(outputs, leaves, strict=True)):
                if output.window is not None and leaf.requires_grad:
                    points[Point(True, position)] = leaf
            trace.tiers, trace.parents = find_tiers(points), find_parents(points)
            overlaps = (_overlaps_itself(leaves[each]) for each in trace.parents.values())
            _refuse(any(overlaps), "an output is a view of an output that overlaps itself")
            seeds = [_blank(meta_tensor(x._shape, x._dtype), mode) for x in roots]
            for position, (seed, root) in enumerate(zip(seeds, roots, strict=True)):
                seed._keys = _blank(root, mode)._keys
                tracer.add_input(seed, f"gradient{position}")
            with changed_keys(exclude=AUTOCAST), _refusing_errors():
                found = grad(roots, [inputs[i] for i in trace.trained], seeds, allow_unused=True)
            joint.gradients.extend(tracer.create_arg(each) for each in found)
            second = [node for node in graph.nodes if node not in joint.forward]
            # A checkpoint winds the generator back for them, which no graph records.
            draws = (Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in second)
            _refuse(any(draws), "the backward pass draws random numbers")
            later = _written_storages(second)
            outside = _storages([*graph.find_nodes(op="get_attr"), *forward[: len(inputs)]])
            _refuse(later & outside, "the backward pass writes to an input")
    return trace, joint


def _functionalized(trace: Trace, joint: _Joint, mode: FakeTensorMode) -> _Joint:
    nodes, level = list(joint.tracer.graph.nodes), FunctionalizeInterpreter()
    placeholders = [node for node in nodes if node.op == "placeholder"]
    inputs = [_blank(node.meta["val"], mode) for node in placeholders]
    values = dict(zip(placeholders, level.wrap_tensors(inputs), strict=True))
    updates = [placeholders[position] for position in trace.written]
    owners = {node.meta["val"].untyped_storage(): values[node] for node in updates}

    def run(chosen: Sequence[Node], wanted: Sequence[Any]) -> list[Any]:
        waiting: dict[Any, Tensor] = {}  # inputs that a write to a view has yet to reach
        with level:
            for node in chosen:
                if waiting and may_raise(node):  # an error must find the earlier writes done
                    level.unwrap_tensors(list(waiting.values()))
                    waiting.clear()
                for storage in (x.meta["val"].untyped_storage() for x in written_by(node)):
                    waiting |= {storage: owners[storage]} if storage in owners else {}
                if node.op == "get_attr":
                    values[node] = operator.attrgetter(node.target)(joint.tracer.root)
                elif node.op != "placeholder":
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*args, **kwargs)
            results = level.unwrap_tensors([map_arg(each, values.__getitem__) for each in wanted])
        return [tracer.create_arg(each) for each in results]

    with _recording(mode, inputs) as tracer, changed_keys(drop=GRAD_MODE, exclude=AUTOCAST):
        results = run([node for node in nodes if node in joint.forward], joint.results + updates)
        forward = set(tracer.graph.nodes)
        gradients = run([node for node in nodes if node not in joint.forward], joint.gradients)
    return _Joint(tracer, forward, results, gradients)


def _needed(nodes: Sequence[Node], results: Sequence[Any]) -> set[Node]:
    """Those of `nodes` that act or lead to the results, and the other nodes that they read."""
    needed = {each for each in results if isinstance(each, Node)}
    for node in reversed(nodes):
        if node in needed or node.is_impure():
            needed.update((node, *node.all_input_nodes))
    return needed


def _extracted(
    root: Any, inputs: Sequence[Node], nodes: Sequence[Node], results: Sequence[Any]
) -> Pass:
    graph, copies = Graph(), dict[Node, Node]()
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = node.meta
    needed = _needed(nodes, results)
    for node in nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(tuple(results), copies.__getitem__))
    return Pass(root, graph)


def _split(trace: Trace, joint: _Joint) -> None:
    graph, root = joint.tracer.graph, joint.tracer.root
    graph.owning_module = root  # which tells whether a branch has effects
    checks = unused_checks([node for node in graph.nodes if node in joint.forward], joint.results)
    results, trace.check_count = [*joint.results, *checks], len(checks)
    if not trace.differentiable:
        graph.output(tuple(results))
        trace.forward = Pass(root, graph)
        return
    placeholders = list(graph.find_nodes(op="placeholder"))
    inputs, seeds = placeholders[: len(trace.inputs)], placeholders[len(trace.inputs) :]
    reached = {seed: frozenset([position]) for position, seed in enumerate(seeds)}
    first: list[Node] = []
    second: list[Node] = []
    for node in graph.nodes:
        if node.op != "placeholder":
            (first if node in joint.forward else second).append(node)
            sets = [reached[each] for each in node.all_input_nodes if each in reached]
            reached[node] = frozenset().union(*sets)
    kept, again = split_needed(first, _needed(second, joint.gradients))
    saved = [node for node in (*inputs, *first) if node in kept]
    second = [*(node for node in first if node in again), *second]
    trace.forward = _extracted(root, inputs, first, [*results, *saved])
    trace.backward = _extracted(root, [*saved, *seeds], second, joint.gradients)
    trace.sources = [reached.get(each, frozenset()) for each in joint.gradients]


def trace_graph(gm: GraphModule, models: Sequence[Any], mode: FakeTensorMode) -> Trace:
    """Trace `gm` on inputs like `models`, none of which are taken to share memory."""
    inputs = [_blank(each, mode) for each in models]
    for fake, model in zip(inputs, models, strict=True):
        if isinstance(fake, Tensor) and model.requires_grad:
            fake.requires_grad = True
    trace, joint = _trace_eager(gm, inputs, mode)
    if any(getattr(node.target, "written", ()) for node in joint.tracer.graph.nodes):
        joint = _functionalized(trace, joint, mode)
    _split(trace, joint)
    return trace
