"""Adam (Kingma and Ba, 2015)."""

from __future__ import annotations

import opweave
from opweave.core.tensor import Tensor
from opweave.optim.optimizer import ParamsT
from opweave.optim.rule import (
    Options,
    Rate,
    State,
    UpdateRule,
    average_square,
    descend,
    is_fusable,
    options_of,
    zeros,
)

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Adam(UpdateRule):
    """Scales a running mean of the gradient by the root of a running mean of its square.

    Plain floating point tensors take one fused native step, unless `fused` is False.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        return zeros(param, *_MOMENTS[: 2 + o.amsgrad])

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        beta1, beta2 = o.betas
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = average_square(state["exp_avg_sq"], grad, beta2)
        if o.amsgrad:
            square = state["max_exp_avg_sq"].clamp_min_(square)
        scale = square.sqrt() / (1 - beta2**step) ** 0.5 + o.eps
        descend(param, o.lr / (1 - beta1**step), mean, scale)

    def _step_group(self, params: list[Tensor], o: Options) -> None:
        if o.fused is False or o.differentiable:
            return super()._step_group(params, o)
        fusable = [each for each in params if is_fusable(each)]
        if len(fusable) < len(params):
            super()._step_group([each for each in params if not is_fusable(each)], o)
        if not fusable:
            return None
        states = [self._state_of(each, o) for each in fusable]
        steps = [state["step"] for state in states]
        opweave._foreach_add_(steps, 1)
        return (opweave._fused_adamw_ if o.decoupled_weight_decay else opweave._fused_adam_)(
            fusable,
            [each.grad for each in fusable],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if o.amsgrad else [],
            steps,
            lr=o.lr,
            beta1=o.betas[0],
            beta2=o.betas[1],
            weight_decay=o.weight_decay,
            eps=o.eps,
            amsgrad=bool(o.amsgrad),
            maximize=bool(o.maximize),
        )
