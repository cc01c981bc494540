"""Rectified Adam (Liu and others, 2020)."""

from __future__ import annotations

from opweave.core.tensor import Tensor
from opweave.optim.optimizer import ParamsT
from opweave.optim.rule import (
    Options,
    Rate,
    State,
    UpdateRule,
    average_square,
    descend,
    options_of,
    zeros,
)


class RAdam(UpdateRule):
    """Adam that leaves the gradient unscaled until it has seen enough to estimate a variance."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        return zeros(param, "exp_avg", "exp_avg_sq")

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        beta1, beta2 = o.betas
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = average_square(state["exp_avg_sq"], grad, beta2)
        rate, bias = o.lr / (1 - beta1**step), 1 - beta2**step
        # The length of the plain moving average that the exponential one resembles.
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / bias
        if length > 5:
            trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
            descend(param, rate * (trust * bias) ** 0.5, mean, square.sqrt() + o.eps)
        else:
            descend(param, rate, mean)
