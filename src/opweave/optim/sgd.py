"""Stochastic gradient descent."""

from __future__ import annotations

import opweave
from opweave.core.tensor import Tensor
from opweave.optim.optimizer import ParamsT
from opweave.optim.rule import (
    Options,
    Rate,
    State,
    UpdateRule,
    descend,
    is_fusable,
    options_of,
)


class SGD(UpdateRule):
    """Follows the gradient, optionally with classical or Nesterov's momentum.

    Plain floating point tensors take one fused native step, unless `fused` is False.
    """

    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        return {}

    def _update_reals(
        self, param: Tensor, grad: Tensor, state: State, step: float, o: Options
    ) -> None:
        # The rule is linear, so complex numbers need no splitting.
        if o.momentum:
            if (velocity := state.get("momentum_buffer")) is None:
                velocity = self.state[param]["momentum_buffer"] = grad.clone()
            else:
                velocity.mul_(o.momentum).add_(grad, alpha=1 - o.dampening)
            grad = grad.add(velocity, alpha=o.momentum) if o.nesterov else velocity
        descend(param, o.lr, grad)

    def _step_group(self, params: list[Tensor], o: Options) -> None:
        if o.fused is False or o.differentiable:
            return super()._step_group(params, o)
        fusable, velocities, others = [], [], []
        for param in params:
            velocity = self.state.get(param, {}).get("momentum_buffer") if o.momentum else param
            if velocity is not None and is_fusable(param):
                fusable.append(param)
                velocities.append(velocity)
            else:
                others.append(param)
        super()._step_group(others, o)
        if not fusable:
            return None
        return opweave._fused_sgd_(
            fusable,
            [each.grad for each in fusable],
            velocities if o.momentum else [],
            weight_decay=o.weight_decay,
            momentum=o.momentum,
            lr=o.lr,
            dampening=o.dampening,
            nesterov=bool(o.nesterov),
            maximize=bool(o.maximize),
            is_first_step=False,
        )
