"""Limited-memory BFGS (Liu and Nocedal, 1989)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import opweave
from opweave.core.tensor import Tensor
from opweave.optim.line_search import Probe, strong_wolfe
from opweave.optim.optimizer import Optimizer, ParamsT
from opweave.optim.rule import Rate, State, as_real, options_of, require_option

# The state's names for the changes of the gradient, the moves that caused them, and the
# reciprocals of their products.
_HISTORY = ("old_dirs", "old_stps", "ro")


def _remember(state: State, grad: Tensor, size: int) -> None:
    """Add the last move to the history, if the objective curved upwards along it."""
    change, move = grad - state["prev_flat_grad"], state["d"] * state["t"]
    if (curvature := change.dot(move)) > 1e-10:
        for name, entry in zip(_HISTORY, (change, move, 1 / curvature), strict=True):
            state[name] = [*state[name], entry][-size:]
        state["H_diag"] = curvature / change.dot(change)


def _direction(state: State, grad: Tensor) -> Tensor:
    """Minus the estimated inverse Hessian times the gradient, by the two-loop recursion."""
    history = list(zip(*(state[name] for name in _HISTORY), strict=True))
    direction, shares = -grad, []
    for change, move, weight in reversed(history):
        shares.append(float(move.dot(direction) * weight))
        direction.add_(change, alpha=-shares[-1])
    direction.mul_(state["H_diag"])
    for change, move, weight in history:
        direction.add_(move, alpha=shares.pop() - float(change.dot(direction) * weight))
    return direction


class LBFGS(Optimizer):
    """A quasi-Newton method for one group of parameters. A step calls its closure many times."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        require_option(lr >= 0, "lr", lr, "at least 0")
        require_option(history_size >= 1, "history_size", history_size, "at least 1")
        if line_search_fn not in (None, "strong_wolfe"):
            raise RuntimeError(f"the only line search is 'strong_wolfe', not {line_search_fn!r}")
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        super().__init__(params, options_of(locals()))
        if len(self.param_groups) != 1:
            raise ValueError(f"LBFGS takes one parameter group, not {len(self.param_groups)}")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_params": self._params, "_numel_cache": None}  # PyTorch's

    @property
    def _params(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    def _flat_grad(self) -> Tensor:
        grads = (opweave.zeros_like(p) if p.grad is None else p.grad for p in self._params)
        return opweave.cat([as_real(each).reshape(-1) for each in grads])

    def _move(self, direction: Tensor, distance: float) -> None:
        reals = [as_real(each) for each in self._params]
        for param, part in zip(reals, direction.split([p.numel() for p in reals]), strict=True):
            param.add_(part.view_as(param), alpha=distance)

    @opweave.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Iterate up to `max_iter` times, and return the loss from before."""
        group, state = self.param_groups[0], self.state[self._params[0]]
        state.setdefault("func_evals", 0)
        state.setdefault("n_iter", 0)
        last_call, tolerance = state["func_evals"] + group["max_eval"], group["tolerance_change"]

        def evaluate() -> tuple[Any, Tensor]:
            state["func_evals"] += 1
            with opweave.enable_grad():
                loss = closure()
            return loss, self._flat_grad()

        def probe(distance: float) -> Probe:
            origin = [each.clone() for each in self._params]
            self._move(state["d"], distance)
            loss, grad = evaluate()
            opweave._foreach_copy_(self._params, origin)
            return Probe(distance, float(loss), float(grad.dot(state["d"])), grad)

        first_loss, grad = evaluate()
        loss = float(first_loss)
        for remaining in reversed(range(group["max_iter"])):
            if grad.abs().max() <= group["tolerance_grad"]:
                break
            state["n_iter"] += 1
            distance = float(group["lr"])
            if state["n_iter"] == 1:
                state.update({name: [] for name in _HISTORY}, H_diag=1)
                distance *= min(1.0, float(1 / grad.abs().sum()))
            else:
                _remember(state, grad, group["history_size"])
            direction = _direction(state, grad)
            state.update(d=direction, t=distance, prev_flat_grad=grad, prev_loss=loss)
            if (slope := float(grad.dot(direction))) > -tolerance:
                break
            reach = float(direction.abs().max())
            if group["line_search_fn"] is None:
                self._move(direction, distance)
                if remaining:
                    value, grad = evaluate()
                    loss = float(value)
            else:
                start, budget = Probe(0.0, loss, slope, grad), last_call - state["func_evals"]
                state["t"], loss, _, grad = strong_wolfe(
                    probe, start, distance, 1e-9 / reach, budget
                )
                self._move(direction, state["t"])
            has_stalled = (
                reach * state["t"] <= tolerance or abs(loss - state["prev_loss"]) < tolerance
            )
            if has_stalled or state["func_evals"] >= last_call:
                break
        return first_loss
