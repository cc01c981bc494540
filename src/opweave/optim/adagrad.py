"""Adagrad (Duchi, Hazan and Singer, 2011)."""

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
    options_of,
)


class Adagrad(UpdateRule):
    """Divides the gradient by the root of the sum of its squares so far."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, options_of(locals()))
        for group in self.param_groups:
            for param in group["params"]:
                self._state_of(param, self._options(group))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        start = o.initial_accumulator_value
        return {
            "sum": opweave.full_like(param, complex(start, start) if param.is_complex() else start)
        }

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        scale = state["sum"].addcmul_(grad, grad).sqrt() + o.eps
        descend(param, o.lr / (1 + (step - 1) * o.lr_decay), grad, scale)
