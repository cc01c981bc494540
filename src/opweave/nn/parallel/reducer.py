"""Averages gradients over the ranks, a bucket at a time, while the backward pass goes on.

Every rank starts the same buckets in the same order, each as soon as its gradients are there. The
end of the pass starts the rest, so a parameter that a rank did not use needs no search beforehand.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import opweave as torch
from opweave.autograd.engine import Pass, current_pass
from opweave.core.tensor import Tensor
from opweave.distributed import GradBucket, ProcessGroup, ReduceOp, all_reduce
from opweave.futures import Future


def in_buckets(tensors: Iterable[Tensor], limits: Sequence[float]) -> list[list[Tensor]]:
    """Lists of one dtype, each closed by its limit of bytes. The last limit repeats."""
    full: list[list[Tensor]] = []
    growing: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        members, size = growing.pop(tensor.dtype, ([], 0))
        members.append(tensor)
        if size + tensor.nbytes >= limits[min(len(full), len(limits) - 1)]:
            full.append(members)
        else:
            growing[tensor.dtype] = members, size + tensor.nbytes
    return full + [members for members, _ in growing.values()]


class _Round:
    """How far the reduction of one backward pass has come."""

    def __init__(self, backward: Pass, buckets: Sequence[Sequence[Tensor]]) -> None:
        self.backward = weakref.ref(backward)
        self.missing = [*map(len, buckets)]
        self.arrived: set[int] = set()
        self.started: list[tuple[GradBucket, Future[Tensor]]] = []
        # The buckets that got more after they had started, as under reentrant checkpointing.
        self.outdated = [False] * len(buckets)


def _on_gradient(reference: weakref.ref[Reducer], bucket: int, parameter: Tensor) -> None:
    if (reducer := reference()) is not None and reducer.is_armed:
        reducer.note_gradient(bucket, parameter)


class Reducer:
    """While `is_armed`, the next backward pass that reaches a parameter averages all gradients."""

    def __init__(
        self, buckets: Sequence[Sequence[Tensor]], group: ProcessGroup, gives_views: bool
    ) -> None:
        self.is_armed = False
        self.hook: Callable[[GradBucket], Future[Tensor]] | None = None
        self._buckets, self._group, self._gives_views = buckets, group, gives_views
        self._round: _Round | None = None
        for index, bucket in enumerate(buckets):
            for parameter in bucket:
                hook = partial(_on_gradient, weakref.ref(self), index)
                handle = parameter.register_post_accumulate_grad_hook(hook)
                weakref.finalize(self, handle.remove)

    def note_gradient(self, bucket: int, parameter: Tensor) -> None:
        backward = current_pass().outermost
        if (this := self._round) is None or this.backward() is not backward:
            this = self._round = _Round(backward, self._buckets)
            backward.callbacks.append(partial(self._finish, this))
        this.missing[bucket] -= id(parameter) not in this.arrived
        this.arrived.add(id(parameter))
        this.outdated[bucket] |= bucket < len(this.started)
        while (index := len(this.started)) < len(self._buckets) and not this.missing[index]:
            this.started.append(self._start(index))

    @torch.no_grad()
    def _start(self, index: int) -> tuple[GradBucket, Future[Tensor]]:
        bucket = GradBucket(index, self._buckets[index], index == len(self._buckets) - 1)
        # Dividing on the way in saves a pass over the bucket. A hook does its own.
        bucket._fill(1 if self.hook else 1 / self._group.size())
        if self.hook:
            return bucket, self.hook(bucket)
        work = all_reduce(bucket.buffer(), group=self._group, async_op=True)
        assert work is not None
        return bucket, work.get_future().then(lambda done: done.value()[0])

    @torch.no_grad()
    def _finish(self, this: _Round) -> None:
        self.is_armed, self._round, count = False, None, len(self._buckets)
        started = this.started + [self._start(index) for index in range(len(this.started), count)]
        parameters = [each for bucket in self._buckets for each in bucket]
        flags = this.outdated + [each.grad is not None for each in parameters]
        anywhere = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        all_reduce(anywhere, ReduceOp.MAX, self._group)
        flags = anywhere.tolist()
        has_gradient = iter(flags[count:])
        for index, (bucket, future) in enumerate(started):
            if flags[index]:
                future.wait()
                bucket, future = self._start(index)
            bucket.set_buffer(future.wait())
            bucket._give_back([next(has_gradient) for _ in bucket.parameters()], self._gives_views)
