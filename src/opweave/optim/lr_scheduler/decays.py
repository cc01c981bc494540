"""Schedules that scale the learning rate by a function of the epoch."""

from __future__ import annotations

import math
import types
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opweave.optim.lr_scheduler.base import LRScheduler, per_group
from opweave.optim.optimizer import Optimizer

Factor = Callable[[int], float]


def callable_state(function: Any) -> dict[str, Any] | None:
    """What a checkpoint keeps of a callable: an object's attributes, and nothing of a function."""
    is_object = hasattr(function, "__dict__") and not isinstance(function, types.FunctionType)
    return dict(vars(function)) if is_object else None


class _FromFunctions(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        for each in self.lr_lambdas:
            if not callable(each):
                raise TypeError(f"lr_lambda must be callable, not {type(each).__name__}")
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[Any]) -> list[Any]:
        pairs = zip(rates, self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) for rate, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        states = [callable_state(each) for each in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = dict(state_dict)
        for function, state in list(zip(self.lr_lambdas, own.pop("lr_lambdas"), strict=True)):
            if state:
                vars(function).update(state)
        super().load_state_dict(own)


class LambdaLR(_FromFunctions):
    """The initial rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[Any]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_FromFunctions):
    """The previous rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[Any]:
        rates = self._of_groups("lr")
        return rates if self._is_initial else self._scaled(rates)


class _Scaling(LRScheduler):
    """Follows a curve by scaling the current rate, so that other changes to it are kept."""

    # Whether resuming with `last_epoch` takes the optimizer's rate to be the next epoch's already.
    _resumes_unchanged = False

    def _level(self, epoch: int) -> float:
        """The rate at an epoch, as a multiple of the initial rate."""
        raise NotImplementedError

    def _change(self, epoch: int) -> float:
        """The ratio of an epoch's rate to the one before."""
        level, before = self._level(epoch), self._level(epoch - 1)
        return 1.0 if level == before else level / before

    def get_lr(self) -> list[Any]:
        if self.last_epoch == 0:
            change = self._level(0)
        elif self._is_initial and self._resumes_unchanged:
            change = 1
        else:
            change = self._change(self.last_epoch)
        return [rate * change for rate in self._of_groups("lr")]

    def _get_closed_form_lr(self) -> list[Any]:
        return [rate * self._level(self.last_epoch) for rate in self.base_lrs]


class StepLR(_Scaling):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        if step_size <= 0:
            raise ValueError(f"step_size must be positive, not {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _level(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _change(self, epoch: int) -> float:
        return 1 if epoch % self.step_size else self.gamma


class MultiStepLR(_Scaling):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _level(self, epoch: int) -> float:
        return self.gamma ** sum(count for at, count in self.milestones.items() if at <= epoch)

    def _change(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)


class ExponentialLR(_Scaling):
    """Multiplies the rate by `gamma` every epoch."""

    _resumes_unchanged = True

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _level(self, epoch: int) -> float:
        return self.gamma**epoch

    def _change(self, epoch: int) -> float:
        return self.gamma


class ConstantLR(_Scaling):
    """Scales the rate by `factor` for the first `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be between 0 and 1, not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _level(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1.0


class LinearLR(_Scaling):
    """Scales the rate by a factor that moves linearly over `total_iters` epochs."""

    _resumes_unchanged = True

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(
                "start_factor must be in (0, 1] and end_factor in [0, 1], "
                f"not {start_factor} and {end_factor}"
            )
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _level(self, epoch: int) -> float:
        if epoch >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / self.total_iters


class PolynomialLR(_Scaling):
    """Lowers the rate to zero over `total_iters` epochs, along a power of the share left."""

    _resumes_unchanged = True

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _level(self, epoch: int) -> float:
        return max(0.0, 1 - epoch / self.total_iters) ** self.power if epoch else 1.0


def cosine_fall(progress: float) -> float:
    """Half a cosine wave, from 1 at 0 down to 0 at 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` over `T_max` epochs along a cosine, which then rises again."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        rates, floor = self._of_groups("lr"), self.eta_min
        if self._is_initial:
            return rates
        now, before = (cosine_fall((self.last_epoch - back) / self.T_max) for back in (0, 1))
        if before == 0:  # no ratio leads up from the trough
            pairs = zip(rates, self.base_lrs, strict=True)
            return [rate + (base - floor) * now for rate, base in pairs]
        return [floor + (rate - floor) * (now / before) for rate in rates]

    def _get_closed_form_lr(self) -> list[Any]:
        level = cosine_fall(self.last_epoch / self.T_max)
        return [self.eta_min + (base - self.eta_min) * level for base in self.base_lrs]
