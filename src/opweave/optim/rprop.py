"""Resilient backpropagation (Riedmiller and Braun, 1993)."""

from __future__ import annotations

import opweave
from opweave.core.tensor import Tensor
from opweave.optim.optimizer import ParamsT
from opweave.optim.rule import (
    Options,
    Rate,
    State,
    UpdateRule,
    options_of,
    require_option,
    zeros,
)


class Rprop(UpdateRule):
    """Moves each element by a step that grows while its gradient's sign holds."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        require_option(0 < etas[0] < 1 < etas[1], "etas", etas, "one in (0, 1) and one above 1")
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        size = complex(o.lr, o.lr) if param.is_complex() else float(o.lr)
        return zeros(param, "prev") | {"step_size": opweave.full_like(param, size)}

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        agreement, size = grad * state["prev"], state["step_size"]
        turned = agreement < 0
        factor = opweave.ones_like(size).masked_fill_(turned, o.etas[0])
        size.mul_(factor.masked_fill_(agreement > 0, o.etas[1])).clamp_(*o.step_sizes)
        kept = grad.masked_fill(turned, 0)
        param.addcmul_(kept.sign(), size, value=-1)
        state["prev"].copy_(kept)
