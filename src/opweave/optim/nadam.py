"""NAdam (Dozat, 2016)."""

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
    scalar,
    zeros,
)


class NAdam(UpdateRule):
    """Adam with Nesterov's momentum, which warms up at the pace of `momentum_decay`."""

    _scalar_state = ("step", "mu_product")

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 2e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        return {"mu_product": scalar(1)} | zeros(param, "exp_avg", "exp_avg_sq")

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        beta1, beta2 = o.betas
        now, ahead = (beta1 * (1 - 0.96 ** (t * o.momentum_decay) / 2) for t in (step, step + 1))
        product = state["mu_product"].mul_(now).item()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = average_square(state["exp_avg_sq"], grad, beta2)
        scale = (square / (1 - beta2**step)).sqrt() + o.eps
        descend(param, o.lr * (1 - now) / (1 - product), grad, scale)
        descend(param, o.lr * ahead / (1 - product * ahead), mean, scale)
