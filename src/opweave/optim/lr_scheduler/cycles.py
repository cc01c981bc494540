"""Schedules that raise the learning rate as well as lowering it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opweave.core.portable import defaults
from opweave.optim.lr_scheduler.base import LRScheduler, per_group, set_rate
from opweave.optim.lr_scheduler.decays import callable_state, cosine_fall
from opweave.optim.optimizer import Group, Optimizer

PerGroup = float | Sequence[float]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine decay that restarts after `T_0` epochs, each period `T_mult` times the last.

    `step` accepts fractions of an epoch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if not all(isinstance(each, int) and each > 0 for each in (T_0, T_mult)):
            raise ValueError(f"T_0 and T_mult must be positive integers, not {T_0} and {T_mult}")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        level = cosine_fall(self.T_cur / self.T_i)
        return [self.eta_min + (base - self.eta_min) * level for base in self.base_lrs]

    def _update_lr(self, epoch: Any = None) -> None:
        if epoch is None and self.last_epoch < 0:
            epoch = 0
        if epoch is None:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
        elif 0 <= epoch < math.inf:
            self.T_cur, self.T_i = epoch, self.T_0
        else:
            raise ValueError(f"the epoch must be finite and not negative, but is {epoch}")
        if self.T_mult == 1:
            self.T_cur %= self.T_i
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        super()._update_lr(math.floor(epoch))


class _CyclesMomentum(LRScheduler):
    """Moves the momentum, or Adam's first beta, against the learning rate."""

    def _prepare_momentum(
        self, optimizer: Optimizer, base: PerGroup, peak: PerGroup, is_fresh: bool
    ) -> tuple[list[Any], list[Any]]:
        if not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError("cycle_momentum needs an optimizer that has momentum or betas")
        self.use_beta1 = "betas" in optimizer.defaults
        lows = per_group("base_momentum", base, optimizer)
        highs = per_group("max_momentum", peak, optimizer)
        if is_fresh:
            for group, low, high in zip(optimizer.param_groups, lows, highs, strict=True):
                group.update(max_momentum=high, base_momentum=low)
        return lows, highs

    def _set_momentum(self, group: Group, momentum: float) -> None:
        if self.use_beta1:
            group["betas"] = (momentum, *group["betas"][1:])
        else:
            group["momentum"] = momentum


class CyclicLR(_CyclesMomentum):
    """A triangular wave between `base_lr` and `max_lr`, whose height may shrink (Smith, 2017)."""

    _derived_fields = ("_scale_fn_ref",)
    _later_fields = defaults(_scale_fn_custom=None, use_beta1=False)

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            if mode not in ("triangular", "triangular2", "exp_range"):
                raise ValueError(f"mode is triangular, triangular2 or exp_range, not {mode!r}")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        base_lrs = per_group("base_lr", base_lr, optimizer)
        self.max_lrs = per_group("max_lr", max_lr, optimizer)
        down = step_size_up if step_size_down is None else step_size_down
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom, self.cycle_momentum = scale_fn, cycle_momentum
        if cycle_momentum:
            self.base_momentums, self.max_momentums = self._prepare_momentum(
                optimizer, base_momentum, max_momentum, last_epoch == -1
            )
        if last_epoch == -1:
            for group, rate in zip(optimizer.param_groups, base_lrs, strict=True):
                set_rate(group, rate)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    # A pickle names these three.
    @staticmethod
    def _triangular_scale_fn(x: float) -> float:
        return 1.0

    @staticmethod
    def _triangular2_scale_fn(x: float) -> float:
        return 0.5 ** (x - 1)

    @staticmethod
    def _exp_range_scale_fn(gamma: float, x: float) -> float:
        return gamma**x

    @property
    def _scale_fn_ref(self) -> Callable[[float], float]:
        if self.mode == "exp_range":
            return partial(self._exp_range_scale_fn, self.gamma)
        is_halving = self.mode == "triangular2"
        return self._triangular2_scale_fn if is_halving else self._triangular_scale_fn

    def scale_fn(self, x: float) -> float:
        """The wave's relative height in a cycle or at an iteration, as `scale_mode` says."""
        custom = self._scale_fn_custom
        return self._scale_fn_ref(x) if custom is None else custom(x)

    def get_lr(self) -> list[Any]:
        finished, phase = divmod(self.last_epoch / self.total_size, 1)
        ratio = self.step_ratio
        height = phase / ratio if phase < ratio else (1 - phase) / (1 - ratio)
        height *= self.scale_fn(
            int(finished) + 1 if self.scale_mode == "cycle" else self.last_epoch
        )
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, low, high in zip(
                groups, self.base_momentums, self.max_momentums, strict=True
            ):
                self._set_momentum(group, high - (high - low) * height)
        pairs = zip(self.base_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * height for low, high in pairs]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": callable_state(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = dict(state_dict)
        if state := own.pop("_scale_fn_custom", None):
            vars(self._scale_fn_custom).update(state)
        super().load_state_dict(own)


def _phase(end: float, start_lr: str, end_lr: str, start: str, finish: str) -> dict[str, Any]:
    """A stretch of a cycle. It names the group's options between which it moves."""
    rates = {"end_step": end, "start_lr": f"{start_lr}_lr", "end_lr": f"{end_lr}_lr"}
    return rates | {"start_momentum": f"{start}_momentum", "end_momentum": f"{finish}_momentum"}


class OneCycleLR(_CyclesMomentum):
    """One rise to `max_lr`, then a fall to far below the start (Smith and Topin, 2018)."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        counts: list[Any] = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        if not all(isinstance(each, int) and each > 0 for each in counts):
            raise ValueError(
                f"give total_steps, or epochs and steps_per_epoch, as positive integers: {counts}"
            )
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be between 0 and 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        peaks = per_group("max_lr", max_lr, optimizer)
        self.total_steps = math.prod(counts)
        top, end = float(pct_start * self.total_steps) - 1, self.total_steps - 1
        self._schedule_phases = [_phase(top, "initial", "max", "max", "base")]
        if three_phase:
            self._schedule_phases.append(_phase(2 * top, "max", "initial", "base", "max"))
            self._schedule_phases.append(_phase(end, "initial", "min", "max", "max"))
        else:
            self._schedule_phases.append(_phase(end, "max", "min", "base", "max"))
        self._anneal_func_type, self.cycle_momentum = anneal_strategy, cycle_momentum
        if cycle_momentum:
            self._prepare_momentum(optimizer, base_momentum, max_momentum, last_epoch == -1)
        if last_epoch == -1:
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"stepped {self.last_epoch} times in a cycle of {self.total_steps}")
        start, (phase, *later) = 0, self._schedule_phases
        while later and self.last_epoch > phase["end_step"]:
            start, phase = phase["end_step"], later.pop(0)
        length = phase["end_step"] - start
        progress = (self.last_epoch - start) / length if length else 1.0
        left = cosine_fall(progress) if self._anneal_func_type == "cos" else 1 - progress

        def value(group: Group, option: str) -> float:
            first, last = group[phase[f"start_{option}"]], group[phase[f"end_{option}"]]
            return last + (first - last) * left

        if self.cycle_momentum:
            for group in self.optimizer.param_groups:
                self._set_momentum(group, value(group, "momentum"))
        return [value(group, "lr") for group in self.optimizer.param_groups]
