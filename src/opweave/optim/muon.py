"""Muon (Jordan and others, 2024)."""

from __future__ import annotations

from collections.abc import Callable
from math import sqrt

import opweave
from opweave.core.tensor import Tensor
from opweave.optim.optimizer import Group, ParamsT
from opweave.optim.rule import (
    Options,
    Rate,
    State,
    UpdateRule,
    descend,
    options_of,
    require_option,
    zeros,
)

# What multiplies the learning rate, given a matrix's rows and columns.
_GAINS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * sqrt(max(rows, columns)),
}


def _orthogonalized(matrix: Tensor, o: Options) -> Tensor:
    """Push the singular values towards 1, by Newton-Schulz steps in bfloat16."""
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix should be the smaller one
        return _orthogonalized(matrix.T, o).T
    linear, cubic, quintic = o.ns_coefficients
    x = matrix.bfloat16()
    x = x / x.norm().clamp(min=o.eps)
    for _ in range(o.ns_steps):
        gram = x @ x.T
        factor = opweave.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = opweave.addmm(x, factor, x, beta=linear)
    return x


class Muon(UpdateRule):
    """Momentum for matrices, made nearly orthogonal before each step."""

    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        require_option(
            adjust_lr_fn in (None, *_GAINS), "adjust_lr_fn", adjust_lr_fn, str([*_GAINS])
        )
        require_option(len(ns_coefficients) == 3, "ns_coefficients", ns_coefficients, "3 numbers")
        require_option(0 <= ns_steps < 100, "ns_steps", ns_steps, "from 0 to 99")
        super().__init__(params, options_of(locals()))
        for group in self.param_groups:
            for param in group["params"]:
                require_option(param.ndim == 2, "parameter for Muon", param.shape, "2 dimensions")

    def _options(self, group: Group) -> Options:
        return super()._options(group | {"maximize": False, "decoupled_weight_decay": True})

    def _initial_state(self, param: Tensor, o: Options) -> State:
        if param.is_complex():
            raise RuntimeError("Muon does not support complex parameters")
        require_option(param.ndim == 2, "parameter for Muon", param.shape, "2 dimensions")
        return zeros(param, "momentum_buffer")

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        average = state["momentum_buffer"].lerp_(grad, 1 - o.momentum)
        direction = grad.lerp(average, o.momentum) if o.nesterov else average
        gain = _GAINS[o.adjust_lr_fn or "original"](*param.shape)
        descend(param, o.lr * gain, _orthogonalized(direction, o))
