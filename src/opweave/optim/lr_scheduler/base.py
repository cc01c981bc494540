"""`LRScheduler`, and the schedulers that combine others.

Attributes have PyTorch's names, because they are the keys of a checkpoint.
"""

from __future__ import annotations

import warnings
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from opweave.core.portable import Portable
from opweave.core.tensor import Tensor
from opweave.optim.optimizer import Group, Optimizer


def snapshot(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def set_rate(group: Group, rate: Any) -> None:
    """Change a group's learning rate, in place if it is a tensor."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = rate


def check_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
    return optimizer


def per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """One value for each parameter group, from a list of them or from one for all."""
    count = len(check_optimizer(optimizer).param_groups)
    if not isinstance(value, list | tuple):
        return [snapshot(value) for _ in range(count)]
    if len(value) != count:
        raise ValueError(f"expected {count} values of {name}, one for each group, not {len(value)}")
    return [snapshot(each) for each in value]


class LRScheduler(Portable):
    """Sets the learning rates at each `step` to what a subclass's `get_lr` returns.

    To resume, load a `state_dict`, or pass the `last_epoch` that was finished.
    """

    _get_lr_called_within_step = False
    _is_initial = False
    _step_count = 0  # for the oldest pickles

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = check_optimizer(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", snapshot(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"resuming needs 'initial_lr' in param_groups[{index}]: load the optimizer's "
                    "state first, or leave last_epoch at -1"
                )
        self.base_lrs = self._of_groups("initial_lr")
        self.last_epoch = last_epoch
        self._initial_step()

    def _of_groups(self, option: str) -> list[Any]:
        return [snapshot(group[option]) for group in self.optimizer.param_groups]

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        try:
            self.step()
        finally:
            self._is_initial = False

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimizer."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def get_last_lr(self) -> list[Any]:
        """The rates that the last step set."""
        return self._last_lr

    def get_lr(self) -> list[Any]:
        """The rate of each group at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def step(self, epoch: Any = None) -> None:
        """Move to the next epoch, or jump to `epoch`."""
        if self._step_count == 1 and not getattr(self.optimizer, "_opt_called", True):
            warnings.warn(
                "Detected call of `lr_scheduler.step()` before `optimizer.step()`, which skips "
                "the schedule's first rate",
                stacklevel=2,
            )
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._get_lr_called_within_step = True
        try:
            jump = None if epoch is None else getattr(self, "_get_closed_form_lr", None)
            self._set_rates((jump or self.get_lr)())
        finally:
            self._get_lr_called_within_step = False

    def _set_rates(self, rates: Sequence[Any]) -> None:
        # A group that was added after the scheduler has no base rate, and may get no new one.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            set_rate(group, rate)
        self._last_lr = self._of_groups("lr")


class _LRScheduler(LRScheduler):
    """The older name of `LRScheduler`."""


class _Combination(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name = type(self).__name__
        if not schedulers:
            raise ValueError(f"{name} needs at least one scheduler")
        for index, each in enumerate(schedulers):
            if not hasattr(each, "optimizer"):
                raise TypeError(f"{name}'s entry {index} is no scheduler: {type(each).__name__}")
            optimizer = optimizer or each.optimizer
            if hasattr(each, "num_bad_epochs"):
                raise ValueError(f"{name} has no metric to give to {type(each).__name__}")
            if each.optimizer is not optimizer:
                raise ValueError(f"{name}'s scheduler {index} belongs to another optimizer")
        self.optimizer, self._schedulers = schedulers[0].optimizer, list(schedulers)
        self._last_lr = self._of_groups("lr")

    def state_dict(self) -> dict[str, Any]:
        parts = [each.state_dict() for each in self._schedulers]
        return super().state_dict() | {"_schedulers": parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = dict(state_dict)
        for each, part in list(zip(self._schedulers, own.pop("_schedulers"), strict=True)):
            each.load_state_dict(part)
        super().load_state_dict(own)


class ChainedScheduler(_Combination):
    """Steps several schedulers in turn, so that their effects multiply."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(optimizer, schedulers)

    def step(self) -> None:  # type: ignore[override]
        for each in self._schedulers:
            each.step()
        self._last_lr = self._of_groups("lr")


class SequentialLR(_Combination):
    """Hands over from one scheduler to the next at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, schedulers)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, "
                f"not {len(milestones)}"
            )
        self._milestones, self.last_epoch = milestones, last_epoch + 1
        # Each scheduler took a step as it was made. Only the first one's should count.
        self._set_rates(self._of_groups("initial_lr"))
        for each in schedulers:
            _rewind(each)
        _start(schedulers[0])
        self._last_lr = self._of_groups("lr")

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        index = bisect_right(self._milestones, self.last_epoch)
        if index and self._milestones[index - 1] == self.last_epoch:
            _take_over(self._schedulers[index])
        else:
            self._schedulers[index].step()
        self._last_lr = self._of_groups("lr")


def _active_parts(scheduler: LRScheduler) -> list[LRScheduler]:
    """The plain schedulers that act at a scheduler's first epoch."""
    if not isinstance(scheduler, _Combination):
        return [scheduler]
    parts = scheduler._schedulers[: 1 if isinstance(scheduler, SequentialLR) else None]
    return [each for part in parts for each in _active_parts(part)]


def _rewind(scheduler: LRScheduler) -> None:
    for each in _active_parts(scheduler):
        each.last_epoch -= 1


def _start(scheduler: LRScheduler) -> None:
    for each in _active_parts(scheduler):
        each._initial_step()


def _take_over(scheduler: LRScheduler) -> None:
    first, *others = _active_parts(scheduler)
    first._update_lr(0)
    for each in others:
        each._update_lr()
