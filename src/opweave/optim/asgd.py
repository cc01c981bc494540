"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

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
    scalar,
    zeros,
)


class ASGD(UpdateRule):
    """Descends at a decaying rate, and keeps in "ax" the mean of the parameter from step `t0`."""

    _scalar_state = ("step", "eta", "mu")

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        return {"eta": scalar(float(o.lr)), "mu": scalar(1)} | zeros(param, "ax")

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        rate = state["eta"].item()
        descend(param.mul_(1 - o.lambd * rate), rate, grad)
        state["ax"].lerp_(param, state["mu"].item())
        state["eta"].fill_(o.lr / (1 + o.lambd * o.lr * step) ** o.alpha)
        state["mu"].fill_(1 / max(1, step - o.t0))
