"""`backward` and `grad`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from math import prod
from typing import Any

from opweave._interrupts import scope
from opweave.autograd import engine
from opweave.autograd.grad_mode import enable_grad, no_grad
from opweave.autograd.nodes import Edge, GradientEdge, edge_of
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable, without_overrides
from opweave.core.tensor import Tensor
from opweave.native.locks import renewed_lock

Tensors = Tensor | GradientEdge | Sequence[Tensor | GradientEdge]
DEEPEST_PASS = 200
_FRAMES_OF_A_PASS = 24
_NO_ROOM = nullcontext()
_recursion_limit = renewed_lock()


def _listed(values: Any) -> list[Any]:
    if isinstance(values, Mapping):
        return list(values.values())
    return [values] if isinstance(values, Tensor | GradientEdge) else list(values)


def _edge(value: Any) -> Edge:
    if not isinstance(value, Tensor | GradientEdge):
        raise RuntimeError(f"expected tensors or gradient edges, not {type(value).__name__}")
    return edge_of(value) if isinstance(value, Tensor) else value


def _seeds(roots: Sequence[Edge], outputs: Sequence[Any], given: Any) -> list[Tensor]:
    grads = [None] * len(roots) if given is None else _listed(given)
    for each in grads:
        if not isinstance(each, Tensor | None):
            raise TypeError(f"gradients must be tensors or None, not {type(each).__name__}")
    if len(grads) != len(roots):
        raise RuntimeError(f"got {len(roots)} tensors and {len(grads)} gradients")
    seeds = []
    for index, ((node, place), output, seed) in enumerate(zip(roots, outputs, grads, strict=True)):
        if node is None or (result := node._results[place]) is None:
            raise RuntimeError(
                f"element {index} of tensors does not require grad and does not have a grad_fn"
            )
        shape, element = (output._shape, output._dtype) if isinstance(output, Tensor) else result
        if seed is None:
            if prod(shape) != 1 or element.is_complex:
                raise RuntimeError(
                    "grad can be implicitly created only for scalar outputs that are real, not "
                    f"for {element} of size {list(shape)}"
                )
            is_tensor = isinstance(output, Tensor)
            seed = aten.ones_like(output) if is_tensor else aten.ones(shape, dtype=element)
        elif seed._shape != shape or seed.is_complex() != element.is_complex:
            raise RuntimeError(
                f"Mismatch in shape or dtype: gradient {index} is {seed.dtype} of "
                f"{list(seed.shape)}, and its output is {element} of {list(shape)}"
            )
        seeds.append(seed)
    return seeds


def _targets(inputs: Sequence[Any]) -> list[Edge]:
    if not inputs:
        raise RuntimeError("`inputs` must not be empty")
    edges = [*map(_edge, inputs)]
    if any(node is None for node, _ in edges):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    return edges


@scope
def _frames_lent() -> Iterator[None]:
    """Have a pass inside another not count against Python's limit on recursion."""
    if engine.depth() >= DEEPEST_PASS:
        raise RecursionError(f"backward passes are nested more than {DEEPEST_PASS} deep")
    with _recursion_limit:
        sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_OF_A_PASS)
    try:
        yield
    finally:
        with _recursion_limit:
            sys.setrecursionlimit(sys.getrecursionlimit() - _FRAMES_OF_A_PASS)


def _run(
    outputs: Tensors,
    grads: Any,
    targets: list[Edge] | None,
    retain: bool | None,
    create: bool,
    accumulates: bool = False,
) -> dict[Edge, Tensor | None]:
    listed = _listed(outputs)
    roots = [*map(_edge, listed)]
    seeds = _seeds(roots, listed, grads)
    room = _frames_lent() if engine.depth() else _NO_ROOM
    with room, enable_grad() if create else no_grad(), without_overrides():
        return engine.run(roots, seeds, targets, create if retain is None else retain, accumulates)


def _run_batched(
    outputs: Tensors, grads: Any, targets: list[Edge], retain: bool | None, create: bool
) -> dict[Edge, Tensor | None]:
    if grads is None or any(each is None for each in _listed(grads)):
        raise RuntimeError("is_grads_batched=True needs a batch of gradients for every output")
    reached: list[Edge] = []

    def run_one(*seeds: Tensor) -> list[Tensor | None]:
        arrived = _run(outputs, seeds, targets, retain, create)
        reached.extend(edge for edge in targets if arrived[edge] is not None)
        return [arrived[edge] for edge in reached]

    # `func` is built on this package, and would add to every program's start-up.
    stacks = import_module("opweave.func").vmap(run_one)(*_listed(grads))
    return dict.fromkeys(targets) | dict(zip(reached, stacks, strict=True))


@overridable
def backward(
    tensors: Tensors,
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | Mapping[Any, Tensor] | None = None,
) -> None:
    """Add the gradients of `tensors` to the `grad` of every leaf, or of `inputs` only."""
    wanted = [] if inputs is None else _listed(inputs)
    targets = None if inputs is None else _targets(wanted)
    for each in wanted:
        if isinstance(each, Tensor):
            each.retain_grad()
    _run(tensors, grad_tensors, targets, retain_graph, create_graph, accumulates=True)


@overridable
def grad(
    outputs: Tensors,
    inputs: Tensors | Mapping[Any, Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,  # noqa: ARG001  # obsolete in PyTorch too
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """The gradients of `outputs` with respect to `inputs`. A dict of inputs gives a dict.

    With `is_grads_batched`, `grad_outputs` and the results have a first dimension more.
    """
    if materialize_grads and allow_unused is False:
        raise ValueError("materialize_grads=True contradicts allow_unused=False")
    wanted = _listed(inputs)
    targets = _targets(wanted)
    if materialize_grads and any(isinstance(each, GradientEdge) for each in wanted):
        raise RuntimeError("materialize_grads=True needs tensors as inputs, not gradient edges")
    run = _run_batched if is_grads_batched else _run
    arrived = run(outputs, grad_outputs, targets, retain_graph, create_graph)
    batch = _listed(grad_outputs)[0].shape[:1] if is_grads_batched else ()
    found = [arrived[edge] for edge in targets]
    for index, tensor in enumerate(wanted):
        if found[index] is None and materialize_grads:
            found[index] = aten.zeros_like(
                tensor.expand((*batch, *tensor.shape)) if batch else tensor
            ).requires_grad_(create_graph)
        elif found[index] is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {index} appears to not have been used in the "
                "graph. Set allow_unused=True if this is the desired behavior."
            )
    return dict(zip(inputs, found, strict=True)) if isinstance(inputs, Mapping) else tuple(found)
