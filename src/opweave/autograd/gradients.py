"""`backward` and `grad`."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from opweave.autograd import engine
from opweave.autograd.grad_mode import set_grad_enabled
from opweave.autograd.nodes import Edge, accumulate, edge_of
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable, without_overrides
from opweave.core.tensor import Tensor

Tensors = Tensor | Sequence[Tensor]


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, Tensor) else list(values)


def _seeds(outputs: Sequence[Tensor], given: Any) -> list[Tensor]:
    grads = [None] * len(outputs) if given is None else _listed(given)
    if len(grads) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(grads)} gradients")
    seeds = []
    for index, (output, seed) in enumerate(zip(outputs, grads, strict=True)):
        if not output.requires_grad:
            raise RuntimeError(
                f"element {index} of tensors does not require grad and does not have a grad_fn"
            )
        if seed is None:
            if output.numel() != 1 or output.is_complex():
                raise RuntimeError(
                    "grad can be implicitly created only for scalar outputs that are real, not "
                    f"for {output.dtype} of size {list(output.shape)}"
                )
            seed = aten.ones_like(output)
        elif seed._shape != output._shape or seed.is_complex() != output.is_complex():
            raise RuntimeError(
                f"Mismatch in shape or dtype: gradient {index} is {seed.dtype} of {seed.shape}, "
                f"and its output is {output.dtype} of {output.shape}"
            )
        seeds.append(seed)
    return seeds


def _targets(inputs: Sequence[Tensor]) -> list[Edge]:
    if not inputs:
        raise RuntimeError("`inputs` must not be empty")
    if not all(each.requires_grad for each in inputs):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    return [edge_of(each) for each in inputs]


def _run(
    outputs: Tensors, grads: Any, targets: list[Edge] | None, retain: bool | None, create: bool
) -> dict[Edge, Tensor | None]:
    tensors = _listed(outputs)
    seeds = _seeds(tensors, grads)
    with set_grad_enabled(create), without_overrides():
        roots = [edge_of(each) for each in tensors]
        return engine.run(roots, seeds, targets, create if retain is None else retain)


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
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `grad` of every leaf, or of `inputs` only."""
    wanted = [] if inputs is None else _listed(inputs)
    targets = None if inputs is None else _targets(wanted)
    arrived = _run(tensors, grad_tensors, targets, retain_graph, create_graph)
    with set_grad_enabled(create_graph):
        for edge, tensor in dict(zip(targets or (), wanted, strict=True)).items():
            if (found := arrived[edge]) is not None:
                accumulate(tensor, found)


@overridable
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `grad` attribute changes.

    With `is_grads_batched`, `grad_outputs` and the results have a first dimension more.
    """
    if materialize_grads and allow_unused is False:
        raise ValueError("materialize_grads=True contradicts allow_unused=False")
    wanted = _listed(inputs)
    targets = _targets(wanted)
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
    return tuple(found)
