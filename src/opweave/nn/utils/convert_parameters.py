"""A model's parameters as one flat vector."""

from __future__ import annotations

from collections.abc import Iterable

import opweave
from opweave.core.tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return opweave.cat([each.reshape(-1) for each in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Make the parameters show consecutive parts of `vec`, whose memory they then share."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"expected a Tensor, not {type(vec).__name__}")
    parameters = list(parameters)
    sizes = [each.numel() for each in parameters]
    if len(vec) < sum(sizes):
        raise RuntimeError(f"the parameters have {sum(sizes)} elements, the vector only {len(vec)}")
    for parameter, part in zip(parameters, vec[: sum(sizes)].split(sizes), strict=False):
        parameter.data = part.view_as(parameter).data
