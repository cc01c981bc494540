"""Averages of a model's weights over training: plain (SWA) or exponential (EMA)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import opweave
from opweave.core.tensor import Tensor
from opweave.nn.modules import Module
from opweave.nn.modules.batchnorm import _BatchNorm
from opweave.optim.lr_scheduler.base import LRScheduler, per_group
from opweave.optim.lr_scheduler.decays import cosine_fall
from opweave.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

# Both take the average, the new value and the count so far. The second works on lists, in place.
Average = Callable[[Tensor, Tensor, Any], Tensor]
MultiAverage = Callable[[list[Tensor], list[Tensor], Any], None]


def get_swa_avg_fn() -> Average:
    """The mean of every value so far."""
    return lambda average, value, count: average + (value - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An average in which old values fade by `decay` at each update."""
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be between 0 and 1, not {decay}")
    return lambda average, value, count: decay * average + (1 - decay) * value


def _on_lists(combine: Average) -> MultiAverage:
    @opweave.no_grad()
    def update(averages: list[Tensor], values: list[Tensor], count: Any) -> None:
        for average, value in zip(averages, values, strict=True):
            average.copy_(combine(average, value, count))

    return update


def get_swa_multi_avg_fn() -> MultiAverage:
    return _on_lists(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    return _on_lists(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model that averages its parameters, and with `use_buffers` its buffers."""

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("give avg_fn or multi_avg_fn, not both")
        super().__init__()
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", opweave.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @opweave.no_grad()
    def update_parameters(self, model: Module) -> None:
        """Take the present weights of `model` into the average."""
        averages, values = (
            [
                t.detach()
                for t in (*each.parameters(), *(each.buffers() if self.use_buffers else ()))
            ]
            for each in (self.module, model)
        )
        copied = (
            [] if self.use_buffers else [*zip(self.module.buffers(), model.buffers(), strict=True)]
        )
        if self.n_averaged == 0:
            copied += zip(averages, values, strict=True)
        else:
            update = self.multi_avg_fn or _on_lists(self.avg_fn or get_swa_avg_fn())
            update(averages, values, self.n_averaged)
        for target, source in copied:
            target.copy_(source)
        self.n_averaged.add_(1)


@opweave.no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Recompute the statistics of batch normalization in one pass over the data."""
    momenta = {each: each.momentum for each in model.modules() if isinstance(each, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    model.train()
    try:
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        for batch in loader:
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            model(inputs if device is None else inputs.to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves the rate to `swa_lr` over `anneal_epochs`, and holds it there."""

    _derived_fields = ("anneal_func",)

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | list[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        if not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be an integer from 0, not {anneal_epochs}")
        targets = per_group("swa_lr", swa_lr, optimizer)
        for group, target in zip(optimizer.param_groups, targets, strict=True):
            group["swa_lr"] = target
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    # A pickle names these two.
    @staticmethod
    def _cosine_anneal(progress: float) -> float:
        return 1 - cosine_fall(progress)

    @staticmethod
    def _linear_anneal(progress: float) -> float:
        return progress

    @property
    def anneal_func(self) -> Callable[[float], float]:
        return self._cosine_anneal if self._anneal_strategy == "cos" else self._linear_anneal

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_linear = state.get("anneal_func") is self._linear_anneal  # Older pickles have only this.
        super().__setstate__({"_anneal_strategy": "linear" if is_linear else "cos"} | state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.__setstate__(state_dict)

    def _share_left(self, step: int) -> float:
        if step < 0:
            return 1.0
        progress = min(1.0, step / self.anneal_epochs) if self.anneal_epochs else 1.0
        return 1 - self.anneal_func(progress)

    def get_lr(self) -> list[Any]:
        now, before = (self._share_left(self._step_count - back) for back in (1, 2))
        kept = now / before if before else 0.0
        pairs = zip(self._of_groups("lr"), self._of_groups("swa_lr"), strict=True)
        return [target + (rate - target) * kept for rate, target in pairs]
