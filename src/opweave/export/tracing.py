"""Turns a model and example inputs into the parts of an exported program."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from opweave.core import pytree
from opweave.core.symbolic import Guard, Symbolic
from opweave.core.tensor import Tensor, meta_tensor
from opweave.export import dynamic_shapes, trees
from opweave.export import graph_signature as signatures
from opweave.export.decompositions import Expansion
from opweave.export.dynamic_shapes import ConstraintViolationError, Sizes
from opweave.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from opweave.export.recording import Recording
from opweave.fake import FakeTensorMode
from opweave.fake.tensor import fake_of
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Node
from opweave.nn.modules.module import Module
from opweave.nn.parameter import is_lazy
from opweave.operators.predicates import _check

_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_", InputKind.CONSTANT_TENSOR: "c_"}
_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}


@dataclass
class Example:
    """The inputs that a model is traced with, flattened."""

    leaves: list[Any]
    spec: pytree.TreeSpec
    names: list[str]

    @classmethod
    def of(cls, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Example:
        leaves, spec = trees.flatten((tuple(args), dict(kwargs)))
        return cls(leaves, spec, trees.input_names(model, spec))


@dataclass
class Held:
    """A tensor of the model."""

    kind: InputKind
    tensor: Tensor
    persistent: bool = True


@dataclass
class Trace:
    """A graph, and what is needed to call it and to trace it again."""

    graph_module: GraphModule
    signature: signatures.ExportGraphSignature
    held: dict[str, Held]
    example: Example
    out_spec: pytree.TreeSpec
    sizes: Sizes
    # What was assumed about sizes, and found not to matter.
    harmless: list[Guard] = field(default_factory=list)
    # What was found to matter, with sizes that show it.
    violations: list[tuple[Guard, Any]] = field(default_factory=list)

    def guards(self) -> list[Guard]:
        return [each for each in self.sizes.env.guards if each not in self.harmless]

    def state(self) -> list[Tensor]:
        """The graph's inputs before the user's."""
        return [self.held[x.target].tensor for x in self.signature.input_specs if x.target]

    def user_outputs(self, results: Sequence[Any]) -> list[Any]:
        return list(results[len(results) - self.out_spec.num_leaves :])


def held_by(model: Any) -> dict[str, Held]:
    if not isinstance(model, Module):
        return {}
    parameters = model.named_parameters(remove_duplicate=False)
    held = {path: Held(InputKind.PARAMETER, tensor) for path, tensor in parameters}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in module._buffers.items():
            if tensor is not None:
                is_saved = name not in module._non_persistent_buffers_set
                held[f"{prefix}.{name}".lstrip(".")] = Held(InputKind.BUFFER, tensor, is_saved)
    return held


@contextmanager
def attributes_kept(model: Any) -> Iterator[None]:
    """Undo what the code inside assigns to the attributes of a model's modules."""
    modules = list(model.modules()) if isinstance(model, Module) else []
    tables = [table for x in modules for table in (vars(x), x._buffers, x._parameters)]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)


def _fake_input(index: int, leaf: Any, sizes: Sizes, mode: FakeTensorMode) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    shape = sizes.shape(index, leaf)
    strides = None if any(isinstance(size, Symbolic) for size in shape) else leaf._strides
    return fake_of(meta_tensor(shape, leaf._dtype, strides), mode, leaf._keys)


def _argument(value: Any, name: str = "") -> signatures.Argument:
    if not isinstance(value, Node):
        return signatures.ConstantArgument(name, value)
    if isinstance(described := value.meta["val"], Tensor):
        return signatures.TensorArgument(value.name)
    if isinstance(described, Symbolic):
        return signatures.SymIntArgument(value.name)
    return signatures.ConstantArgument(value.name, described)


def _check_output(value: Any) -> None:
    if not (value is None or isinstance(value, Tensor | Symbolic | int | float | str)):
        raise RuntimeError(
            f"the model returns a {type(value).__name__}, which a graph can't hold: "
            "register it with register_dataclass or utils._pytree.register_pytree_node"
        )


def _lift_constants(recording: Recording, model: Any, held: dict[str, Held]) -> dict[Node, str]:
    """Give a path to each input that is not the user's, with the graph's literals among them."""
    tracer, modules = recording.tracer, model.named_modules() if isinstance(model, Module) else ()
    for node in tracer.graph.find_nodes(op="get_attr"):
        if isinstance(literal := getattr(tracer.root, node.target), Tensor):
            node.replace_all_uses_with(recording.add_state(literal, "c_lifted_tensor"))
            tracer.graph.erase_node(node)
    paths = {id(v): f"{p}.{k}".lstrip(".") for p, x in modules for k, v in vars(x).items()}
    paths |= {id(each.tensor): path for path, each in reversed(held.items())}
    targets = {}
    for key, (tensor, node, _) in recording.lifted.items():
        free = (n for i in range(len(held) + 1) if (n := f"lifted_tensor_{i}") not in held)
        targets[node] = path = paths.get(key) or next(free)
        held.setdefault(path, Held(InputKind.CONSTANT_TENSOR, tensor, False))
    return targets


def _add_checks(recording: Recording, sizes: Sizes) -> None:
    """Have the graph check what `_check` and the operators assumed about data."""
    for each in sizes.env.runtime_asserts:
        with suppress(RuntimeError):  # its symbols belong to a branch
            condition = recording.tracer.sizes._term(each.expr, sizes.env)
            recording.tracer.graph.call_function(_check, (condition,))


def record(
    model: Any,
    function: Callable[[list[Any]], tuple[list[Any], pytree.TreeSpec]],
    held: dict[str, Held],
    example: Example,
    sizes: Sizes,
    expansion: Expansion,
) -> Trace:
    """Trace `function`, which takes the example's leaves and returns flattened results."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=sizes.env, static_shapes=True)
    recording, held = Recording(model, mode, expansion), dict(held)
    graph, level = recording.tracer.graph, recording.level
    for path, each in held.items():
        if is_lazy(each.tensor):
            raise RuntimeError(f"{path} has no size yet: call the model once before exporting it")
        recording.add_state(each.tensor, _PREFIXES[each.kind] + re.sub(r"\W", "_", path))
    inputs = [
        recording.add_input(_fake_input(index, leaf, sizes, mode), name)
        for index, (leaf, name) in enumerate(zip(example.leaves, example.names, strict=True))
    ]
    with attributes_kept(model), recording.running():
        results, out_spec = function([value for _, value in inputs])
        for result in results:
            _check_output(result)
        outputs = recording.nodes_for(results)
        sources = [*(row[1:] for row in recording.lifted.values()), *inputs]
        written = {node: value for node, value in sources if level.was_written(value)}
        for path, now in held_by(model).items():
            if path in held and now.tensor is not held[path].tensor:
                written[recording.lifted[id(held[path].tensor)][1]] = now.tensor
        updates = recording.nodes_for(list(written.values()))
    _add_checks(recording, sizes)
    targets = _lift_constants(recording, model, held)
    if inputs:
        for node in targets:
            inputs[0][0].prepend(node)
    graph.output((*updates, *outputs))
    input_specs = [
        *(InputSpec(held[p].kind, _argument(n), p, held[p].persistent) for n, p in targets.items()),
        *(InputSpec(InputKind.USER_INPUT, _argument(node), None) for node, _ in inputs),
    ]
    output_specs = []
    for node, update in zip(written, updates, strict=True):
        source = held[targets[node]].kind if node in targets else InputKind.USER_INPUT
        kind = _MUTATIONS.get(source, OutputKind.BUFFER_MUTATION)
        output_specs.append(OutputSpec(kind, _argument(update), targets.get(node, node.name)))
    output_specs += [OutputSpec(OutputKind.USER_OUTPUT, _argument(x), None) for x in outputs]
    graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    signature = signatures.ExportGraphSignature(input_specs, output_specs)
    return Trace(
        GraphModule(recording.tracer.root, graph), signature, held, example, out_spec, sizes
    )


def flat_caller(model: Any, example: Example) -> Callable[[list[Any]], Any]:
    def call(leaves: list[Any]) -> tuple[list[Any], pytree.TreeSpec]:
        args, kwargs = example.spec.unflatten(leaves)
        return trees.flatten(model(*args, **kwargs))

    return call


def trace_model(
    model: Any, example: Example, entries: Sequence[Any], expansion: Expansion
) -> Trace:
    """Trace with the axes dynamic that `entries` names for each leaf."""
    axes = dynamic_shapes.dynamic_axes(example.leaves, example.names, entries)

    def attempt(grown: bool) -> Trace:
        sizes = Sizes(axes, grown)
        trace = record(
            model, flat_caller(model, example), held_by(model), example, sizes, expansion
        )
        sizes.check_dynamic()
        return trace

    try:
        return attempt(grown=False)
    except ConstraintViolationError as error:
        # Code often treats a size of 1 apart. The general path may serve it too.
        if any(axis.example < 2 for axis in axes):
            with suppress(RuntimeError, IndexError, ValueError):
                return attempt(grown=True)
        raise error from None
