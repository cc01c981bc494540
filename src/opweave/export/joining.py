"""Joins the paths through a model into one graph, which picks among them with `cond`."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from opweave.control_flow import cond_op
from opweave.core import dtypes, pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.keys import Key
from opweave.core.symbolic import Guard, Symbolic, Term
from opweave.core.symbolic.expr import kind_of
from opweave.core.symbolic.values import term_of
from opweave.core.tensor import Tensor, meta_tensor
from opweave.export import graph_signature as signatures
from opweave.export.dynamic_shapes import Sizes
from opweave.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from opweave.export.tracing import Example, Held, Path, Subject, fake_input, input_key
from opweave.fake import FakeTensorMode
from opweave.fake.tensor import fake_of
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.graph import Graph
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Node

_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_", InputKind.CONSTANT_TENSOR: "c_"}
_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}
_NUMBERS = {int: dtypes.int64, float: dtypes.float64, bool: dtypes.bool}


@dataclass
class Trace:
    """A graph, and what is needed to call it and to trace it again."""

    graph_module: GraphModule
    signature: signatures.ExportGraphSignature
    held: dict[str, Held]
    example: Example
    out_spec: pytree.TreeSpec
    sizes: Sizes
    # What the sizes must meet beyond their declared ranges.
    checks: list[Guard]
    # For each graph that was joined, the sizes that it was traced at.
    cases: list[Sizes]

    def requirements(self) -> list[Guard]:
        """`checks`, after what derived axes must meet."""
        return [*self.sizes.env.guards[: len(self.sizes.declared.conditions)], *self.checks]

    def state(self) -> list[Tensor]:
        """The graph's inputs before the user's."""
        return [self.held[x.target].tensor for x in self.signature.input_specs if x.target]

    def user_outputs(self, results: Sequence[Any]) -> list[Any]:
        return list(results[len(results) - self.out_spec.num_leaves :])


def _value(result: Any) -> Any:
    return result.meta["val"] if isinstance(result, Node) else result


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value._dtype, value.ndim
    return kind_of(term_of(value)) if isinstance(value, Symbolic | int | float) else value


def can_join(first: Path, second: Path) -> bool:
    """Whether the results agree in structure, dtypes and ranks, as those of branches must."""
    kinds = ([_kind(_value(each)) for each in path.results] for path in (first, second))
    return first.out_spec == second.out_spec and next(kinds) == next(kinds)


def _argument(value: Any, name: str = "") -> signatures.Argument:
    if not isinstance(value, Node):
        return signatures.ConstantArgument(name, value)
    if isinstance(described := value.meta["val"], Tensor):
        return signatures.TensorArgument(value.name)
    if isinstance(described, Symbolic):
        return signatures.SymIntArgument(value.name)
    return signatures.ConstantArgument(value.name, described)


class _Joint:
    """Builds graphs that all take `names` and return what is `written`, then the results."""

    def __init__(self, subject: Subject, paths: Sequence[Path], sizes: Sizes) -> None:
        self.subject, self.sizes, self.held = subject, sizes, dict(subject.held)
        self.mode = FakeTensorMode(shape_env=sizes.env, static_shapes=True)
        own = {id(each.tensor) for each in self.held.values()}
        # No later call sees an attribute that is assigned and never read.
        read = {key for path in paths for key, node in path.inputs.items() if node.users}
        unseen = {key for path in paths for key in path.assigned} - read - own
        self.written = [*{key: None for x in paths for key in x.writes if key not in unseen}]
        self.targets: dict[Hashable, str] = {}
        self.names: dict[Hashable, str] = {}
        self.values: dict[Hashable, Any] = {}
        for path in paths:
            for key, tensor in path.tensors.items():
                if key not in self.targets and key not in unseen:
                    self._hold(key, tensor, key in own)
                    self.values[key] = path.inputs[key].meta["val"]
        example = subject.example
        for index, (name, leaf) in enumerate(zip(example.names, example.leaves, strict=True)):
            self.names[input_key(index)] = name
            self.values[input_key(index)] = fake_input(index, leaf, sizes, self.mode)
        self.operands = [key for key, value in self.values.items() if isinstance(value, Tensor)]

    def _hold(self, key: Any, tensor: Tensor, is_own: bool) -> None:
        target = self.subject.paths.get(key)
        if not is_own and (not target or target in self.held or _is_taken(target)):
            free = (f"lifted_tensor_{index}" for index in range(len(self.held) + 1))
            target = next(name for name in free if name not in self.held)
        assert target is not None
        held = self.held.setdefault(target, Held(InputKind.CONSTANT_TENSOR, tensor, False))
        self.targets[key] = target
        self.names[key] = _PREFIXES[held.kind] + re.sub(r"\W", "_", target)

    def copy(self, path: Path, keys: Sequence[Hashable], *, is_branch: bool) -> GraphModule:
        """One path's graph. A branch returns only tensors."""
        graph, nodes = Graph(), {}
        for key in keys:
            node = nodes[key] = graph.placeholder(self.names[key])
            node.target = node.name
            node.meta["val"] = _value(path.inputs.get(key, self.values[key]))
        twins = {node: nodes.get(key) for key, node in path.inputs.items()}
        results, writes = graph.graph_copy(path.graph, twins)
        outputs = [*(writes.get(key, nodes[key]) for key in self.written), *results]
        if is_branch:
            outputs = [self._packed(graph, x) for x in outputs if not _is_fixed(_value(x))]
        graph.output(tuple(outputs))
        if len(writes) > len(self.written):
            graph.owning_module = path.root
            graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
        return GraphModule(path.root, graph)

    def _fake(self, shape: Sequence[Any], dtype: dtypes.dtype) -> Tensor:
        return fake_of(meta_tensor(tuple(shape), dtype, None), self.mode, Key.CPU.bit)

    def _packed(self, graph: Graph, result: Any) -> Any:
        if isinstance(value := _value(result), Tensor):
            return result
        dtype = _NUMBERS[_kind(value)]
        node = graph.call_function(aten.scalar_tensor.default, (result,), {"dtype": dtype})
        node.meta["val"] = self._fake((), dtype)
        return node

    def _either(self, first: Tensor, second: Tensor) -> Tensor:
        env, shape = self.sizes.env, []
        for m, n in zip(map(term_of, first._shape), map(term_of, second._shape), strict=True):
            if m == n and env.hint(m) is not None:
                shape.append(env.wrap(m))
            else:
                shape.append(env.create_unbacked_size(f"size{len(env.symbols)}"))
        return self._fake(shape, first._dtype)

    def choose(
        self, cases: Sequence[tuple[Term, Path]], keys: Sequence[Hashable], *, is_branch: bool
    ) -> GraphModule:
        """The first path whose condition holds, or else the last."""
        (condition, path), *others = cases
        if not others:
            return self.copy(path, keys, is_branch=is_branch)
        branches = [self.choose(x, self.operands, is_branch=True) for x in (cases[:1], others)]
        tracer = PythonKeyTracer(self.mode)
        graph, nodes = (
            tracer.graph,
            {x: tracer.add_input(self.values[x], self.names[x]) for x in keys},
        )
        args = (
            tracer.sizes.of_term(condition, self.sizes.env),
            graph.get_attr(tracer.path_of(branches[0], "true_graph_")),
            graph.get_attr(tracer.path_of(branches[1], "false_graph_")),
            tuple(nodes[key] for key in self.operands),
        )
        node = graph.call_function(cond_op, args, name="cond")
        node.meta["joins_paths"] = True
        pairs = zip(*(map(_value, x.graph.output_node().args[0]) for x in branches), strict=True)
        tracer.track(results := tuple(self._either(*pair) for pair in pairs), node)
        outputs = [tracer.create_arg(each) for each in results]
        for index, value in enumerate(
            map(_value, () if is_branch else path.results), len(self.written)
        ):
            if _is_fixed(value):
                outputs.insert(index, value)
            elif not isinstance(value, Tensor):
                outputs[index] = graph.call_function(
                    aten._local_scalar_dense.default, (outputs[index],)
                )
                tracer.track(self.mode.unknown_number(_NUMBERS[_kind(value)]), outputs[index])
        graph.output(tuple(outputs))
        return GraphModule(tracer.root, graph)


def _is_taken(path: str) -> bool:
    """Whether a `GraphModule` needs the name for itself."""
    return (name := path.partition(".")[0]) in ("meta", "training") or hasattr(GraphModule, name)


def _is_fixed(value: Any) -> bool:
    return value is None or isinstance(value, str)


def join(subject: Subject, cases: Sequence[tuple[Term, Path]], checks: list[Guard]) -> Trace:
    """`cases` has each path with the condition on sizes that picks it."""
    paths = [path for _, path in cases]
    sizes = paths[0].sizes if len(paths) == 1 else Sizes(paths[0].sizes.axes)
    for each in checks:
        sizes.env.assume(sizes.env.simplify(each.expr))
    joint = _Joint(subject, paths, sizes)
    module = joint.choose(cases, list(joint.names), is_branch=False)
    nodes = dict(zip(joint.names, module.graph.find_nodes(op="placeholder"), strict=True))
    specs = {}
    for key, node in nodes.items():
        if target := joint.targets.get(key):
            held = joint.held[target]
            specs[key] = InputSpec(held.kind, _argument(node), target, held.persistent)
        else:
            specs[key] = InputSpec(InputKind.USER_INPUT, _argument(node), None)
    outputs = [_argument(each) for each in module.graph.output_node().args[0]]
    output_specs = [
        OutputSpec(
            _MUTATIONS.get(specs[key].kind, OutputKind.BUFFER_MUTATION),
            output,
            specs[key].target or nodes[key].name,
        )
        for key, output in zip(joint.written, outputs, strict=False)
    ]
    output_specs += [
        OutputSpec(OutputKind.USER_OUTPUT, x, None) for x in outputs[len(output_specs) :]
    ]
    signature = signatures.ExportGraphSignature(list(specs.values()), output_specs)
    traced = [path.sizes for path in paths]
    return Trace(
        module, signature, joint.held, subject.example, paths[0].out_spec, sizes, checks, traced
    )
