"""Hooks that average a bucket, maybe at half the size. Their state is a process group, or None."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opweave.core import dtypes
from opweave.core.tensor import Tensor
from opweave.distributed.buckets import GradBucket
from opweave.distributed.collectives import all_reduce
from opweave.distributed.groups import ProcessGroup, joined_group
from opweave.futures import Future

Hook = Callable[[Any, GradBucket], Future[Tensor]]


def allreduce_hook(process_group: ProcessGroup | None, bucket: GradBucket) -> Future[Tensor]:
    group = joined_group(process_group)
    work = all_reduce(bucket.buffer().div_(group.size()), group=group, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])


def _sending_as(element: dtypes.dtype, hook: Hook) -> Hook:
    def compressing(state: Any, bucket: GradBucket) -> Future[Tensor]:
        original = bucket.buffer()
        bucket.set_buffer(original.to(element))
        return hook(state, bucket).then(lambda done: original.copy_(done.value()))

    return compressing


def fp16_compress_wrapper(hook: Hook) -> Hook:
    return _sending_as(dtypes.float16, hook)


def bf16_compress_wrapper(hook: Hook) -> Hook:
    return _sending_as(dtypes.bfloat16, hook)


fp16_compress_hook = fp16_compress_wrapper(allreduce_hook)
bf16_compress_hook = bf16_compress_wrapper(allreduce_hook)
