"""Trade memory for time: recompute a function's activations during the backward pass."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from opweave import amp
from opweave._interrupts import scope
from opweave.autograd import enable_grad
from opweave.autograd.saved import detached, saved_tensors_hooks
from opweave.core import pytree
from opweave.core.generator import default_generator
from opweave.core.state import is_grad_enabled, state
from opweave.core.tensor import Tensor

Contexts = Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]]


class CheckpointError(RuntimeError):
    """The recomputation did not repeat the forward pass."""


class _Recomputed(Exception):
    """Ends a recomputation that has made all the tensors that the backward pass needs."""


_early_stop: ContextVar[bool | None] = ContextVar("early_stop", default=None)


@scope
def set_checkpoint_early_stop(enable: bool) -> Iterator[None]:
    """Inside, every `checkpoint` takes `enable` for its `early_stop`."""
    token = _early_stop.set(enable)
    try:
        yield
    finally:
        _early_stop.reset(token)


def noop_context_fn() -> tuple[nullcontext[None], nullcontext[None]]:
    return nullcontext(), nullcontext()


def get_device_states(*args: Any) -> tuple[list[int], list[Tensor]]:
    """The accelerators that these tensors are on, which is none, and their generators' states."""
    return [], []


def set_device_states(devices: Sequence[int], states: Any, *, device_type: Any = None) -> None:  # noqa: ARG001
    """Restore what `get_device_states` gave."""
    if devices:
        raise RuntimeError(f"opweave has no accelerators, so it can't restore {list(devices)}")


class _Slot:
    """Stands in the graph for one saved tensor, and holds it from recomputation until its use."""

    __slots__ = ("described", "tensor", "__weakref__")

    def __init__(self, tensor: Tensor) -> None:
        self.described = (tensor.shape, tensor.dtype)
        self.tensor: Tensor | None = None


class _Region:
    """One checkpointed call: enough to run it again, and the slots that await its tensors."""

    def __init__(
        self,
        run: Callable[[], Any],
        inputs: Any,
        keep_rng: bool,
        context: Any,
        check: bool,
        stops_early: bool,
    ) -> None:
        self.run, self.context, self.check, self.stops_early = run, context, check, stops_early
        self.versions = [
            (x, x._version) for x in pytree.tree_leaves(inputs) if isinstance(x, Tensor)
        ]
        self.rng = default_generator.get_state() if keep_rng else None
        self.autocast = amp.current_autocast()
        self.slots: list[weakref.ref[_Slot]] = []

    def pack(self, tensor: Tensor) -> _Slot:
        slot = _Slot(tensor)
        self.slots.append(weakref.ref(slot))
        return slot

    def unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            self._recompute()
        tensor, slot.tensor = slot.tensor, None
        assert tensor is not None
        return tensor

    @scope
    def _same_random_numbers(self) -> Iterator[None]:
        current = default_generator.get_state()
        default_generator.set_state(current if self.rng is None else self.rng)
        try:
            yield
        finally:
            if self.rng is not None:
                default_generator.set_state(current)

    def _recompute(self) -> None:
        if any(tensor._version != version for tensor, version in self.versions):
            raise CheckpointError("an input of a checkpointed function was modified in place")
        made: list[tuple[Tensor, int]] = []

        def keep(tensor: Tensor) -> Tensor:
            # The function may catch `_Recomputed`, and go on to save more.
            if not (self.stops_early and len(made) == len(self.slots)):
                made.append((detached(tensor), tensor._version))
            if self.stops_early and len(made) == len(self.slots):
                raise _Recomputed
            return made[-1][0]

        hooks = saved_tensors_hooks(keep, lambda tensor: tensor)
        with (
            self._same_random_numbers(),
            self.autocast,
            self.context,
            enable_grad(),
            hooks,
            suppress(_Recomputed),
        ):
            self.run()
        if len(made) != len(self.slots):
            raise CheckpointError(
                f"the forward pass saved {len(self.slots)} tensors, its recomputation {len(made)}"
            )
        for reference, (tensor, version) in zip(self.slots, made, strict=True):
            if (slot := reference()) is None:
                continue
            if tensor._version != version:
                raise CheckpointError("a tensor needed for backward was modified in place")
            if self.check and slot.described != (tensor.shape, tensor.dtype):
                raise CheckpointError(
                    f"the forward pass saved {slot.described}, its recomputation "
                    f"{(tensor.shape, tensor.dtype)}"
                )
            slot.tensor = tensor


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Contexts = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,  # noqa: ARG001  # for the message only
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only its inputs for the backward pass.

    The gradients are always those of an ordinary call. With `use_reentrant=False` and `early_stop`,
    the second run ends once it has made what the backward pass needs. `debug` adds nothing.
    """
    if determinism_check not in ("default", "none"):
        raise ValueError(f"determinism_check is 'default' or 'none', not {determinism_check!r}")
    first, again = context_fn()
    # A transform has returned before its backward pass, too late to run the function inside it.
    if not is_grad_enabled() or state.interpreters:
        with first:
            return function(*args, **kwargs)
    region = _Region(
        lambda: function(*args, **kwargs),
        (args, kwargs),
        preserve_rng_state,
        again,
        determinism_check == "default",
        use_reentrant is False
        and (early_stop if (forced := _early_stop.get()) is None else forced),
    )
    with first, saved_tensors_hooks(region.pack, region.unpack):
        return region.run()


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """Run `functions` in turn as `segments` stretches, all but the last checkpointed."""
    steps = list(functions)
    if not 0 < segments <= len(steps):
        raise ValueError(f"can't divide {len(steps)} functions into {segments} segments")

    def run(stretch: Sequence[Callable[[Any], Any]], value: Any) -> Any:
        for step in stretch:
            value = step(value)
        return value

    length = len(steps) // segments
    last = length * (segments - 1)
    for start in range(0, last, length):
        input = checkpoint(
            run, steps[start : start + length], input, use_reentrant=use_reentrant, **kwargs
        )
    return run(steps[last:], input)


def detach_variable(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs as leaves of a new graph, for a checkpoint of one's own."""
    return tuple(
        each.detach().requires_grad_(each.requires_grad) if isinstance(each, Tensor) else each
        for each in inputs
    )


def check_backward_validity(inputs: Sequence[Any]) -> None:
    if not any(isinstance(each, Tensor) and each.requires_grad for each in inputs):
        warnings.warn("no input requires grad, so there will be no gradients", stacklevel=2)
