"""Stochastic gradient descent."""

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
)


class SGD(UpdateRule):
    """Follows the gradient, optionally with classical or Nesterov's momentum."""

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
