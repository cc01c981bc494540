"""Adafactor (Shazeer and Stern, 2018)."""

from __future__ import annotations

from math import sqrt

import opweave
from opweave.core.tensor import Tensor
from opweave.optim.optimizer import ParamsT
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


def _root_mean_square(tensor: Tensor) -> float:
    return tensor.norm().item() / sqrt(tensor.numel() or 1)


class Adafactor(UpdateRule):
    """Keeps a matrix's mean squared gradient as just a row and a column."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        require_option(beta2_decay <= 0, "beta2_decay", beta2_decay, "at most 0")
        require_option((eps[0] or 0) >= 0 and eps[1] >= 0, "eps", eps, "two numbers of at least 0")
        require_option(d >= 1, "d", d, "at least 1")
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        if param.is_complex():
            raise RuntimeError("Adafactor does not support complex parameters")
        if param.ndim < 2:
            return zeros(param, "variance")
        *batch, rows, columns = param.shape
        return {
            "row_var": param.new_zeros((*batch, rows, 1)),
            "col_var": param.new_zeros((*batch, 1, columns)),
        }

    def _decay_and_update(
        self, param: Tensor, grad: Tensor, state: State, step: float, o: Options
    ) -> None:
        # The step is relative to the parameter's size before the decay, so `_update` does both.
        self._update(param, grad, state, step, o)

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        floor = opweave.finfo(param.dtype).eps if o.eps[0] is None else o.eps[0]
        gain, square = step**o.beta2_decay, grad * grad
        if param.ndim < 2:
            variance = state["variance"].lerp_(square, gain)
        else:
            rows = state["row_var"].lerp_(square.mean(-1, keepdim=True), gain)
            columns = state["col_var"].lerp_(square.mean(-2, keepdim=True), gain)
            variance = rows * columns / rows.mean(-2, keepdim=True).clamp_min(floor)
        direction = grad * variance.clamp_min(floor * floor).rsqrt()
        rate = max(o.eps[1], _root_mean_square(param)) * min(o.lr, 1 / sqrt(step))
        param.mul_(1 - o.lr * o.weight_decay)
        descend(param, rate / max(1, _root_mean_square(direction) / o.d), direction)
