"""`ExportedProgram`: a functional graph with the model's tensors and the sizes it holds for."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opweave.autograd import no_grad
from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic.regions import holds
from opweave.core.tensor import Tensor
from opweave.export import trees
from opweave.export.decompositions import Expansion, Table, default_decompositions
from opweave.export.dynamic_shapes import Axis, is_unnamed
from opweave.export.exploring import explore
from opweave.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from opweave.export.joining import Trace
from opweave.export.tracing import Subject
from opweave.fx.graph import Graph
from opweave.fx.graph_module import GraphModule, _place
from opweave.fx.interpreter import Interpreter
from opweave.fx.node import Node, has_side_effect
from opweave.nn.modules.module import Module


class CallSpec(NamedTuple):
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec


class ValueRange(NamedTuple):
    lower: float
    upper: float


def check_inputs(trace: Trace, leaves: Sequence[Any]) -> None:
    """Refuse inputs that the graph does not hold for."""
    example, sizes = trace.example, trace.sizes
    rows = list(zip(example.names, leaves, example.leaves, strict=True))
    for name, given, traced in rows:
        if not isinstance(traced, Tensor):
            if isinstance(given, Tensor) or given != traced:
                raise RuntimeError(f"{name} was exported as {traced!r}, but is {given!r}")
        elif not isinstance(given, Tensor) or (given.ndim, given.dtype) != (
            traced.ndim,
            traced.dtype,
        ):
            found = (
                f"{given.dtype} {list(given.shape)}" if isinstance(given, Tensor) else repr(given)
            )
            raise RuntimeError(
                f"{name} must be a {traced.ndim}D {traced.dtype} tensor, not {found}"
            )
    bindings = sizes.bindings(leaves)
    for index, (name, given, traced) in enumerate(rows):
        if isinstance(traced, Tensor) and list(given.shape) != sizes.shape_at(
            index, traced, bindings
        ):
            expected = sizes.shape_at(index, traced, bindings)
            raise RuntimeError(f"{name} must have size {expected}, not {list(given.shape)}")
    for symbol, size in bindings.items():
        low, high = sizes.env.declared_ranges[symbol]
        if not low <= size <= high:
            raise RuntimeError(f"{symbol} must be from {low} to {high}, not {size}")
    for guard in trace.requirements():
        if not holds(guard.expr, bindings):
            raise RuntimeError(f"the graph assumes {guard}, but the sizes are {bindings}")


@has_side_effect
def _write_back(target: Tensor, value: Tensor) -> None:
    with no_grad():
        aten.copy_.default(target, value)


def _viewed(value: Any) -> Node | None:
    """The node whose memory a result may share."""
    while isinstance(value, Node) and (
        value.target is operator.getitem or getattr(value.target, "is_view", False)
    ):
        value = value.args[0]
    return value if isinstance(value, Node) else None


def _stateful_graph(trace: Trace) -> Graph:
    """The graph with the model's tensors as attributes, and with its writes back in."""
    graph = copy.deepcopy(trace.graph_module.graph)
    inputs, sources = graph.find_nodes(op="placeholder"), dict[tuple[bool, str | None], Node]()
    with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
        for node, spec in zip(inputs, trace.signature.input_specs, strict=True):
            if spec.target is None:
                sources[True, spec.arg.name] = node
                continue
            sources[False, spec.target] = attribute = graph.get_attr(spec.target)
            attribute.meta.update(node.meta)
            node.replace_all_uses_with(attribute)
    for node in inputs[: len(trace.state())]:
        graph.erase_node(node)
    output = graph.output_node()
    mutations = [each for each in trace.signature.output_specs if each.target is not None]
    written = [sources[x.kind is OutputKind.USER_INPUT_MUTATION, x.target] for x in mutations]
    with graph.inserting_before(output):
        # An old value that is returned, or moves to another tensor, must outlast the writes.
        values = [
            graph.call_function(aten.clone.default, (x,)) if _viewed(x) in written else x
            for x in output.args[0]
        ]
        for pair in zip(written, values, strict=False):
            graph.call_function(_write_back, pair)
    output.args = (tuple(trace.user_outputs(values)),)
    return graph


def flat_module(trace: Trace) -> GraphModule:
    """A module that takes and returns leaves, and checks nothing."""
    tensors = {path: each.tensor for path, each in trace.held.items()}
    module = GraphModule(
        tensors | dict(trace.graph_module.named_children()), _stateful_graph(trace)
    )
    for path, each in trace.held.items():
        owner, _, name = path.rpartition(".")
        _place(module, path, each.tensor)
        if not each.persistent:
            module.get_submodule(owner)._non_persistent_buffers_set.add(name)
    return module


class _PathTaker(Interpreter):
    """Takes the branches that stand for the model's own, so that each is traced by itself again."""

    def run_node(self, n: Node) -> Any:
        if "joins_paths" not in n.meta:
            return super().run_node(n)
        condition, then, otherwise, operands = self.fetch_args_kwargs_from_env(n)[0]
        return _PathTaker(then if condition else otherwise).run(*operands)


def retrace(trace: Trace, expansion: Expansion, may_narrow: Callable[[Axis], bool]) -> Trace:
    interpreter = _PathTaker(flat_module(trace))

    def run(leaves: list[Any]) -> Any:
        return list(interpreter.run(*leaves)), trace.out_spec

    subject = Subject(None, run, trace.held, trace.example, expansion)
    return explore(subject, trace.sizes.axes, may_narrow, trace.checks)


class ExportedProgram:
    """What `export` returns. `module()` gives something to call."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @property
    def graph_module(self) -> GraphModule:
        return self._trace.graph_module

    @property
    def graph(self) -> Graph:
        return self.graph_module.graph

    @property
    def graph_signature(self) -> ExportGraphSignature:
        return self._trace.signature

    @property
    def call_spec(self) -> CallSpec:
        return CallSpec(self._trace.example.spec, self._trace.out_spec)

    @property
    def example_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self._trace.example.spec.unflatten(self._trace.example.leaves)
        return args, kwargs

    @property
    def state_dict(self) -> dict[str, Tensor]:
        return {path: each.tensor for path, each in self._trace.held.items() if each.persistent}

    @property
    def constants(self) -> dict[str, Tensor]:
        """The tensors that are in no `state_dict`."""
        return {path: x.tensor for path, x in self._trace.held.items() if not x.persistent}

    @property
    def range_constraints(self) -> dict[Any, ValueRange]:
        """The declared range of each size that is free."""
        sizes = self._trace.sizes
        free = (each for each in sizes.sources if sizes.env.simplify(each) is each)
        return {symbol: ValueRange(*sizes.env.declared_ranges[symbol]) for symbol in free}

    def _named(self, kind: InputKind) -> Iterator[tuple[str, Tensor]]:
        specs = self.graph_signature.input_specs
        paths = (each.target for each in specs if each.kind is kind)
        return ((path, self._trace.held[path].tensor) for path in paths if path)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return self._named(InputKind.PARAMETER)

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self._named(InputKind.BUFFER)

    def parameters(self) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_parameters())

    def buffers(self) -> Iterator[Tensor]:
        return (tensor for _, tensor in self.named_buffers())

    def module(self) -> GraphModule:
        """A module that is called as the model was, shares its tensors, and checks its inputs."""
        trace, module = self._trace, flat_module(self._trace)
        written = set(trace.signature.user_inputs_to_mutate.values())
        # The graph's views were chosen for contiguous inputs, unless the example was not.
        packed = [
            isinstance(value := node.meta["val"], Tensor)
            and value._strides is None
            and node.name not in written
            for node in module.graph.find_nodes(op="placeholder")
        ]

        def flatten(_: Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            check_inputs(trace, leaves := trees.flatten_call(trace.example.spec, args, kwargs))
            pairs = zip(leaves, packed, strict=True)
            return tuple(leaf.contiguous() if packs else leaf for leaf, packs in pairs), {}

        module.register_forward_pre_hook(flatten, with_kwargs=True)
        module.register_forward_hook(lambda _, args, results: trace.out_spec.unflatten(results))
        return module

    def run_decompositions(self, decomp_table: Table | None = None) -> ExportedProgram:
        """The program with the table's operators replaced. By default, with every composite."""
        table = default_decompositions() if decomp_table is None else decomp_table
        return ExportedProgram(retrace(self._trace, Expansion(table), is_unnamed))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("an ExportedProgram can't be called: call its module()")

    def __str__(self) -> str:
        code = self.graph_module.print_readable(print_output=False)
        return f"{code}\n{self.graph_signature}\n\n# ranges\n{self.range_constraints}"
