"""RMSprop (Hinton, 2012)."""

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


class RMSprop(UpdateRule):
    """Divides the gradient by the root of its running mean square, or variance if `centered`."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, options_of(locals()))

    def _initial_state(self, param: Tensor, o: Options) -> State:
        optional = {"momentum_buffer": o.momentum, "grad_avg": o.centered}
        return zeros(param, "square_avg", *(name for name, used in optional.items() if used))

    def _update(self, param: Tensor, grad: Tensor, state: State, step: float, o: Options) -> None:
        square = average_square(state["square_avg"], grad, o.alpha)
        if o.centered:
            mean = state["grad_avg"].lerp_(grad, 1 - o.alpha)
            square = square.addcmul(mean, mean, value=-1)
        scale = square.sqrt() + o.eps
        if o.momentum:
            descend(param, o.lr, state["momentum_buffer"].mul_(o.momentum).addcdiv_(grad, scale))
        else:
            descend(param, o.lr, grad, scale)
