"""Limiting the size of gradients. `foreach` never changes a result, so it does nothing."""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterable

import opweave
from opweave.core.tensor import Tensor
from opweave.operators.optimizers import are_plain_floats

Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _grads(parameters: Tensors) -> list[Tensor]:
    return [grad for each in _listed(parameters) if (grad := each.grad) is not None]


@opweave.no_grad()
def get_total_norm(
    tensors: Tensors,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,  # noqa: ARG001  # a hint
) -> Tensor:
    """The norm of all the tensors' elements, taken as one vector."""
    if not (tensors := _listed(tensors)):
        return opweave.tensor(0.0)
    if float(norm_type) == 2 and are_plain_floats(tensors):
        norms = opweave.ops.aten._norm_of_each(tensors)
    else:
        norms = opweave.stack(opweave._foreach_norm(tensors, float(norm_type)))
    total = opweave.ops.aten.linalg_vector_norm(norms, float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"the total norm of order {norm_type} is non-finite ({total.item()}), so the gradients "
            "cannot be clipped"
        )
    return total


@opweave.no_grad()
def clip_grads_with_norm_(
    parameters: Tensors,
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,  # noqa: ARG001
) -> None:
    """Scale down gradients whose norm is `total_norm`, so that it is at most `max_norm`."""
    if grads := _grads(parameters):
        factor = (float(max_norm) / (total_norm + 1e-6)).clamp(max=1.0)
        opweave._foreach_mul_(grads, factor.reshape(()))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,  # noqa: ARG001  # a hint
) -> Tensor:
    """Limit the norm of all the gradients together, and return what it was."""
    listed = _listed(parameters)
    if not listed and isinstance(parameters, types.GeneratorType):
        warnings.warn("`parameters` is an empty generator: nothing is clipped", stacklevel=2)
    total = get_total_norm(_grads(listed), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(listed, max_norm, total)
    return total


@opweave.no_grad()
def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:  # noqa: ARG001
    """Limit the magnitude of each element of each gradient."""
    for grad in _grads(parameters):
        grad.clamp_(-float(clip_value), float(clip_value))
