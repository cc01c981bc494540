"""Collectives that give new tensors. Gradients are those of the sum of the ranks' losses."""

from __future__ import annotations

from typing import Any

from opweave.autograd.function import Function
from opweave.core.tensor import Tensor
from opweave.distributed import collectives
from opweave.distributed.groups import ProcessGroup, get_rank, joined_group
from opweave.distributed.reductions import ReduceOp


class _AllReduce(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, op: ReduceOp, group: ProcessGroup) -> Tensor:
        ctx.op, ctx.group = op, group
        collectives.all_reduce(result := tensor.clone(), op, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.op not in (ReduceOp.SUM, ReduceOp.AVG):
            raise NotImplementedError(f"all_reduce has no gradient for ReduceOp.{ctx.op.name}")
        return all_reduce(grad, ctx.op, ctx.group), None, None


class _AllGather(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group, result = group, tensor.new_empty((group.size(), *tensor.shape))
        collectives.all_gather_into_tensor(result, tensor, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return all_reduce(grad, group=ctx.group)[ctx.group.rank()], None


class _Broadcast(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, src: int, group: ProcessGroup) -> Tensor:
        ctx.is_source, ctx.group = get_rank() == src, group
        collectives.broadcast(result := tensor.clone(), src, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        total = all_reduce(grad, group=ctx.group)
        return total if ctx.is_source else total.new_zeros(total.shape), None, None


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None
) -> Tensor:
    return _AllReduce.apply(tensor, op, joined_group(group))


def all_gather(tensor: Tensor, group: ProcessGroup | None = None) -> tuple[Tensor, ...]:
    return _AllGather.apply(tensor, joined_group(group)).unbind()


def broadcast(tensor: Tensor, src: int, group: ProcessGroup | None = None) -> Tensor:
    return _Broadcast.apply(tensor, src, joined_group(group))
