"""Loss scaling, which keeps small float16 gradients from vanishing."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from opweave.autograd import no_grad
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor

_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")
_LARGEST_SCALE = float(np.finfo(np.float32).max)


def _refresh_per_optimizer_state() -> dict[str, Any]:
    """What PyTorch's scaler knows of an optimizer at first. Its pickles name this function."""
    return {"found_inf_per_device": {}}


class GradScaler:
    """Scales the loss up and the gradients back down, and skips a step whose gradients overflow.

    The scale shrinks after an overflow and grows after `growth_interval` steps without one.
    For any device but "cpu" the scaler is disabled, and passes everything through.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and str(device) != "cpu":
            warnings.warn(f"GradScaler is disabled: {device} is not available", stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError(
                f"growth_factor ({growth_factor}) must be above 1, and backoff_factor "
                f"({backoff_factor}) below"
            )
        self._enabled, self._scale, self._growth_tracker = enabled, float(init_scale), 0
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval
        # Since the last update, by the optimizer's id: whether its gradients overflowed.
        self._overflowed: dict[int, bool] = {}
        self._stepped: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        """As that of a PyTorch scaler that starts from this one's scale."""
        if self._overflowed:
            raise AssertionError("a GradScaler can be pickled only after update()")
        state = {k: v for k, v in vars(self).items() if k not in ("_overflowed", "_stepped")}
        return state | {
            "_device": "cpu",
            "_init_scale": self._scale,
            "_init_growth_tracker": self._growth_tracker,
            "_scale": None,
            "_growth_tracker": None,
            "_per_optimizer_states": defaultdict(_refresh_per_optimizer_state),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        GradScaler.__init__(self, enabled=False)  # A disabled one is saved without its settings.
        vars(self).update(state)
        for name in ("scale", "growth_tracker"):
            if f"_init_{name}" in state:
                vars(self)[f"_{name}"] = state[f"_init_{name}"]

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each of a collection of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * aten.full((), self._scale, dtype=dtypes.float32, device="cpu")
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"expected a Tensor or an iterable of them, not {type(outputs)}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @no_grad()
    def unscale_(self, optimizer: Any) -> None:
        """Divide the gradients by the scale ahead of `step`, for instance to clip them."""
        if not self._enabled:
            return
        if id(optimizer) in self._overflowed:
            raise RuntimeError("this optimizer's gradients were unscaled since the last update()")
        params = (each for group in optimizer.param_groups for each in group["params"])
        grads = [each.grad for each in params if each.grad is not None]
        if any(grad.dtype is dtypes.float16 for grad in grads):
            raise ValueError("Attempting to unscale FP16 gradients: keep parameters in float32")
        inverse = 1 / self._scale if self._scale else float("inf")
        finite = [bool(grad.mul_(inverse).isfinite().all()) for grad in grads]
        self._overflowed[id(optimizer)] = not all(finite)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and step the optimizer if they are finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("an enabled GradScaler does not support closures")
        if id(optimizer) in self._stepped:
            raise RuntimeError("step() has already been called since the last update()")
        if id(optimizer) not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        return None if self._overflowed[id(optimizer)] else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adapt the scale, or set it. Call this once after the steps of every iteration."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale = float(new_scale)
        elif not self._overflowed:
            raise AssertionError("update() needs a step() or unscale_() before it")
        elif any(self._overflowed.values()):
            self._scale, self._growth_tracker = self._scale * self._backoff_factor, 0
        else:
            self._growth_tracker += 1
            if self._growth_tracker >= self._growth_interval:
                self._growth_tracker = 0
                if (grown := self._scale * self._growth_factor) <= _LARGEST_SCALE:
                    self._scale = grown
        self._overflowed, self._stepped = {}, set()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._scale if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        state = {name: getattr(self, f"_{name}") for name in ("scale", *_SETTINGS)}
        return state | {"_growth_tracker": self._growth_tracker}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state is empty: it was saved from a disabled GradScaler")
        state = {f"_{name}": state_dict[name] for name in ("scale", *_SETTINGS)}
        vars(self).update(state, _growth_tracker=state_dict["_growth_tracker"])
