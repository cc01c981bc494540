"""Adadelta (Zeiler, 2012)."""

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
    require_option,
    zeros,
)


class Adadelta(UpdateRule):
    """Scales the gradient by the ratio of recent updates to recent gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        require_option(rho <= 1, "rho", rho, "at most 1")
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        return zeros(param, "square_avg", "acc_delta")

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        square = average_square(state["square_avg"], grad, o.rho)
        delta = (state["acc_delta"] + o.eps).sqrt() / (square + o.eps).sqrt() * grad
        average_square(state["acc_delta"], delta, o.rho)
        descend(param, o.lr, delta)
