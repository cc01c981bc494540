"""`DistributedDataParallel`: a copy of a model on every rank, trained as one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from typing import Any, NoReturn

from opweave.core.state import is_grad_enabled
from opweave.core.tensor import Tensor
from opweave.distributed import GradBucket, ProcessGroup, all_gather_object
from opweave.distributed.collectives import broadcast_together
from opweave.distributed.groups import joined_group
from opweave.futures import Future
from opweave.nn.modules.module import Module
from opweave.nn.parallel.reducer import Reducer, in_buckets
from opweave.nn.parameter import is_lazy

_MEBIBYTE = 1 << 20
_BUCKET_MEBIBYTES = (1, 25)  # A small first bucket starts the network early.


class DistributedDataParallel(Module):
    """Starts `module` from rank 0's values, and has `backward` average its gradients.

    Unused parameters and graphs that change always work, so `find_unused_parameters` and
    `static_graph` have nothing to turn on.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        bucket_cap_mb_list: Sequence[float] | None = None,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        if device_ids or output_device is not None:
            raise ValueError("a module on the CPU takes no device_ids and no output_device")
        self.module, self.process_group = module, joined_group(process_group)
        self.device_ids, self.output_device, self.dim = None, None, dim
        self.broadcast_buffers = broadcast_buffers is not False
        if forward_sync_buffers is not None:
            self.broadcast_buffers = forward_sync_buffers
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self.parameters_to_ignore = {*getattr(module, "_ddp_params_and_buffers_to_ignore", ())}
        caps = bucket_cap_mb_list or (
            _BUCKET_MEBIBYTES if bucket_cap_mb is None else [bucket_cap_mb]
        )
        self._bucket_bytes = [each * _MEBIBYTE for each in caps]
        parameters = self._shared(module.named_parameters())
        if any(map(is_lazy, parameters.values())):
            raise RuntimeError("call a lazy module once before wrapping it, to make its parameters")
        if not any(each.requires_grad for each in parameters.values()):
            raise RuntimeError("the module has no parameter that requires a gradient")
        if init_sync:
            has_buffers = self.broadcast_buffers or broadcast_buffers is not False
            tensors = parameters | self._shared(module.named_buffers() if has_buffers else ())
            self._check_alike(tensors)
            self._broadcast(tensors.values())
        self.reducer = self._make_reducer()

    def _shared(self, named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {name: each for name, each in named if name not in self.parameters_to_ignore}

    def _make_reducer(self) -> Reducer:
        parameters = self._shared(self.module.named_parameters()).values()
        # Gradients come in about the reverse of the order in which layers were made.
        trained = [each for each in reversed(parameters) if each.requires_grad]
        buckets = in_buckets(trained, self._bucket_bytes)
        return Reducer(buckets, self.process_group, self.gradient_as_bucket_view)

    def _check_alike(self, tensors: dict[str, Tensor]) -> None:
        own = [(list(x.shape), str(x.dtype), x.requires_grad) for x in tensors.values()]
        everyone: list[Any] = [None] * self.process_group.size()
        all_gather_object(everyone, own, self.process_group)
        for rank, theirs in zip(self.process_group.ranks, everyone, strict=True):
            for name, here, there in zip_longest(tensors, own, theirs):
                if here != there:
                    raise RuntimeError(
                        f"the ranks' modules differ: the shape, dtype and requires_grad of "
                        f"{name or 'a further tensor'} are {here} here and {there} on rank {rank}"
                    )

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        for bucket in in_buckets(tensors, [_BUCKET_MEBIBYTES[-1] * _MEBIBYTE]):
            broadcast_together(bucket, group=self.process_group, group_src=0)

    def _before_forward(self) -> None:
        if self.broadcast_buffers and self.require_forward_param_sync:
            self._broadcast(self._shared(self.module.named_buffers()).values())
        # Only the first call of an evaluation communicates, so the ranks' counts may differ.
        self.require_forward_param_sync = is_grad_enabled() and self.require_backward_grad_sync
        self.reducer.is_armed |= self.require_forward_param_sync

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return self.module(*inputs, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients add up on each rank, until the first forward and backward after this."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def register_comm_hook(
        self, state: Any, hook: Callable[[Any, GradBucket], Future[Tensor]]
    ) -> None:
        """Have `hook(state, bucket)` give the future of a bucket's gradients, in place of means."""
        if not callable(hook):
            raise TypeError("a communication hook must be callable")
        if self.reducer.hook is not None:
            raise RuntimeError("only one communication hook can be registered")
        self.reducer.hook = partial(hook, state)

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "opweave does not support DistributedDataParallel.join: give every rank the same "
            "number of batches, as DistributedSampler does"
        )

    @staticmethod
    def _set_params_and_buffers_to_ignore_for_model(
        module: Module, params_and_buffers_to_ignore: Iterable[str]
    ) -> None:
        module._ddp_params_and_buffers_to_ignore = list(params_and_buffers_to_ignore)

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not joined_group(None):
            raise RuntimeError("only a module in the default process group can be copied or saved")
        return {k: v for k, v in vars(self).items() if k not in ("process_group", "reducer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.process_group = joined_group(None)
        self.reducer = self._make_reducer()
