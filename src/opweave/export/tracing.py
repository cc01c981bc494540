"""Traces one call of a model, along the path that some sizes take through its code."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import Symbolic
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor, meta_tensor
from opweave.export import trees
from opweave.export.decompositions import Expansion
from opweave.export.dynamic_shapes import Sizes
from opweave.export.equivalence import Numbering, constant_key
from opweave.export.graph_signature import InputKind
from opweave.export.recording import Recording
from opweave.export.snapshots import Change, Snapshot
from opweave.fake import FakeTensorMode
from opweave.fake.tensor import fake_of
from opweave.fx.graph import Graph
from opweave.fx.node import Node
from opweave.nn.modules.module import Module
from opweave.nn.parameter import is_lazy
from opweave.operators.predicates import _check

# Takes the example's leaves, and returns flattened results.
FlatCall = Callable[[list[Any]], tuple[list[Any], pytree.TreeSpec]]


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


def flat_caller(model: Any, example: Example) -> FlatCall:
    """What the model assigns to the entries of its arguments, the call assigns to the leaves."""

    def call(leaves: list[Any]) -> tuple[list[Any], pytree.TreeSpec]:
        args, kwargs = example.spec.unflatten(leaves)
        results = trees.flatten(model(*args, **kwargs))
        after = Example.of(model, args, kwargs)
        if after.spec == example.spec:
            leaves[:] = after.leaves
        else:
            named = dict(zip(after.names, after.leaves, strict=True))
            leaves[:] = map(named.get, example.names, leaves)
        return results

    return call


@dataclass
class Subject:
    """What is being exported."""

    model: Any
    call: FlatCall
    held: dict[str, Held]
    example: Example
    expansion: Expansion
    # By identity, the model's tensors that a call writes to.
    thawed: set[int] = field(default_factory=set)
    # The states that a call may leave without harm to one at other sizes.
    harmless: set[Hashable] = field(default_factory=set)

    def __post_init__(self) -> None:
        for path, each in self.held.items():
            if is_lazy(each.tensor):
                raise RuntimeError(
                    f"{path} has no size yet: call the model once before exporting it"
                )
        self.snapshot = Snapshot(self.model, self.example.leaves)
        self.paths = self.snapshot.paths | {id(x.tensor): p for p, x in reversed(self.held.items())}

    @classmethod
    def of(cls, model: Any, example: Example, expansion: Expansion) -> Subject:
        return cls(model, flat_caller(model, example), held_by(model), example, expansion)

    def on(self, example: Example) -> Subject:
        """The same model, for an example of the same structure."""
        other = copy.copy(self)
        other.example = example
        return other


@dataclass(eq=False)
class Path:
    """A graph that returns the model's flat results, and a dict of what it wrote by key.

    An input's key is the same on every path: its position as text for the user's, the
    identity for the model's tensors, and the values for other constants.
    """

    root: Module
    graph: Graph
    inputs: dict[Hashable, Node]
    tensors: dict[Hashable, Tensor]
    out_spec: pytree.TreeSpec
    sizes: Sizes
    # The keys of attributes that were only assigned to, and of tensors both read and written.
    assigned: set[Hashable]
    stale: set[int]
    # The attributes that changed in some way that the graph does not show.
    unrecorded: list[str]
    # By place, an outline of what the model's own attributes hold then, and the numbers among them.
    left: dict[Hashable, Hashable]
    numbers: dict[Hashable, Any]

    @property
    def results(self) -> Sequence[Any]:
        return self.graph.output_node().args[0][0]

    @property
    def writes(self) -> Mapping[Hashable, Node]:
        return self.graph.output_node().args[0][1]

    def numbered(self, numbering: Numbering) -> Hashable:
        keys = {node: key for key, node in self.inputs.items()}
        return numbering.of(self.root, self.graph, keys)


def input_key(position: int) -> Hashable:
    return str(position)


def fake_input(index: int, leaf: Any, sizes: Sizes, mode: FakeTensorMode) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    shape = sizes.shape(index, leaf)
    strides = None if any(isinstance(size, Symbolic) for size in shape) else leaf._strides
    return fake_of(meta_tensor(shape, leaf._dtype, strides), mode, leaf._keys)


def _check_output(value: Any) -> None:
    if not (value is None or isinstance(value, Tensor | Symbolic | int | float | str)):
        raise RuntimeError(
            f"the model returns a {type(value).__name__}, which a graph can't hold: "
            "register it with register_dataclass or utils._pytree.register_pytree_node"
        )


def _add_checks(recording: Recording) -> None:
    """Have the graph check what `_check` and the operators assumed about data."""
    for each in recording.env.runtime_asserts:
        with suppress(RuntimeError):  # its symbols belong to a branch
            condition = recording.tracer.sizes.of_term(each.expr, recording.env)
            check = recording.tracer.graph.call_function(_check, (condition,))
            check.meta.update(guard=each, env=recording.env)


def _is_update(change: Change, subject: Subject) -> bool:
    """Whether an assignment does what a write to the old tensor would."""
    old, new = change.old, change.new
    return (
        subject.snapshot.places[id(old)] == 1
        and isinstance(new, Tensor)
        and (old._dtype, old.ndim) == (new._dtype, new.ndim)
        and all(known(m == n) for m, n in zip(old._shape, new._shape, strict=True))
    )


def call_earlier(subject: Subject, recording: Recording, leaves: list[Any]) -> None:
    """Call the model on other data, and keep only the changes that a graph would not show."""
    subject.call([aten.empty_like(x) if isinstance(x, Tensor) else x for x in leaves])
    for change in subject.snapshot.changes():
        if _is_update(change, subject):
            change.undo()
    recording.forget_writes()


def _replaced_inputs(
    subject: Subject, before: Sequence[Any], after: Sequence[Any], results: Sequence[Any]
) -> dict[Hashable, Tensor]:
    """The tensors that took the place of inputs in their containers, and that aren't returned."""
    replaced, returned = {}, {id(each) for each in results}
    for index, (old, new) in enumerate(zip(before, after, strict=True)):
        if (
            isinstance(old, Tensor)
            and isinstance(new, Tensor)
            and id(new) not in {id(old), *returned}
        ):
            if not subject.expansion.has_only_outputs or (old.dtype, old.ndim) != (
                new.dtype,
                new.ndim,
            ):
                raise NotImplementedError(
                    f"the model replaces its input {subject.example.names[index]}, which the "
                    "caller would not see: return the new tensor, or write to the old one"
                )
            replaced[input_key(index)] = new
    return replaced


def _outline(value: Any, depth: int = 4) -> Hashable:
    """What tells states apart, but for the values of tensors."""
    if isinstance(value, Tensor):
        return value._dtype, _outline(value._shape)
    if isinstance(value, Symbolic):
        return value.node.original
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, list | tuple | set | deque | dict):
        parts = value.values() if isinstance(value, dict) else value
    else:
        parts = getattr(value, "__dict__", {}).values()
    return type(value).__qualname__, tuple(_outline(each, depth - 1) for each in parts if depth)


def _check_unshared(subject: Subject, tensors: Mapping[Any, Tensor], written: Set[Any]) -> None:
    """Each input of a graph stands alone, so a write to one would not reach another."""
    arrays = {key: x._array for key, x in tensors.items() if x._array is not None}
    for key in written & arrays.keys():
        for other, array in arrays.items():
            if other != key and np.shares_memory(arrays[key], array):
                first, second = (subject.paths.get(x, "a tensor") for x in (key, other))
                raise NotImplementedError(
                    f"the model writes to {first}, which shares memory with {second}: "
                    "keep one tensor, and take the view in forward"
                )


def record(
    subject: Subject,
    sizes: Sizes,
    *,
    is_second_call: bool = False,
    prelude: Callable[[Recording, list[Any]], None] | None = None,
) -> Path:
    """Trace the subject, and leave it as it was. `prelude` may first change its state."""
    recording = Recording(subject.model, sizes.env, subject.expansion, subject.thawed)
    tracer, level, example = recording.tracer, recording.level, subject.example
    for each in subject.held.values():
        recording.add_state(each.tensor, "state")
    given = {
        input_key(index): recording.add_input(fake_input(index, x, sizes, recording.fake_mode), "x")
        for index, x in enumerate(example.leaves)
    }
    leaves = [value for _, value in given.values()]
    try:
        with recording.running():
            if is_second_call:
                call_earlier(subject, recording, leaves)
            if prelude:
                prelude(recording, leaves)
            results, out_spec = subject.call(after := list(leaves))
            sizes.env.ask_about_text()
            for result in results:
                _check_output(result)
            if any(map(level.was_written, recording.stand_ins)):
                raise NotImplementedError("can't export a write to a quantized weight")
            sizes.env.needs_copies = level.wrote_to_a_copy()
            sources: dict[Hashable, Any] = {key: x[2] for key, x in recording.lifted.items()}
            sources |= {key: value for key, (_, value) in given.items()}
            written = {key: value for key, value in sources.items() if level.was_written(value)}
            written |= _replaced_inputs(subject, leaves, after, results)
            changes = subject.snapshot.changes()
            changes = [x for x in changes if sources.get(id(x.old), x.old) is not x.new]
            updates = [each for each in changes if _is_update(each, subject)]
            for update in updates:
                recording.add_state(update.old, "state")
            unrecorded = [each for each in changes if not _is_update(each, subject)]
            left = {each.place: _outline(each.new) for each in unrecorded}
            elsewhere = subject.snapshot.other_changes()
            assigned: dict[Hashable, Any] = {id(each.old): each.new for each in updates}
            tracer.graph.output(recording.nodes_for((tuple(results), written | assigned)))
    finally:
        subject.snapshot.restore()
    output = tracer.graph.output_node()
    with tracer.graph.inserting_before(output):
        _add_checks(recording)
    for node in tracer.graph.find_nodes(op="get_attr"):
        if isinstance(literal := getattr(tracer.root, node.target), Tensor):
            node.replace_all_uses_with(recording.add_state(literal, "state"))
    inputs, tensors, writes = {key: x[0] for key, x in given.items()}, {}, output.args[0][1]
    for identity, (tensor, node, _) in recording.lifted.items():
        key = identity if identity in subject.paths or identity in writes else constant_key(tensor)
        if inputs.setdefault(key, node) is not node:
            node.replace_all_uses_with(inputs[key])
            tracer.graph.erase_node(node)
        tensors[key] = tensor
    tracer.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    used = {k: x for k, x in tensors.items() if inputs[k].users or k in written}
    _check_unshared(subject, used, written.keys())
    return Path(
        tracer.root,
        tracer.graph,
        inputs,
        tensors,
        out_spec,
        sizes,
        assigned=assigned.keys() - written.keys(),
        stale=recording.frozen & writes.keys(),
        unrecorded=[*dict.fromkeys([*(each.path for each in unrecorded), *elsewhere])],
        left=left,
        numbers={x.place: x.new for x in unrecorded if isinstance(x.new, int | Symbolic)},
    )
