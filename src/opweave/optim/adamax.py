"""Adamax (Kingma and Ba, 2015)."""

from __future__ import annotations

from opweave.core.tensor import Tensor
from opweave.optim.optimizer import ParamsT
from opweave.optim.rule import (
    Options,
    Rate,
    State,
    UpdateRule,
    descend,
    options_of,
    zeros,
)


class Adamax(UpdateRule):
    """Adam with a decaying maximum in place of the root mean square."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 2e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        return zeros(param, "exp_avg", "exp_inf")

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        beta1, beta2 = o.betas
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        peak = state["exp_inf"].mul_(beta2).clamp_min_(grad.abs() + o.eps)
        descend(param, o.lr / (1 - beta1**step), mean, peak)
