"""Communication of Python objects, as pickles. Ranks trust each other: a pickle can run code."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import opweave as torch
from opweave.core.tensor import Tensor
from opweave.distributed import collectives, pairs
from opweave.distributed.groups import ProcessGroup, own_group, place_in

Group = ProcessGroup | None


def _room(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _pickled(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def _unpickled(data: Tensor) -> Any:
    return pickle.loads(data.numpy().data)


def _lengths(parts: Sequence[Tensor]) -> Tensor:
    return torch.tensor([*map(len, parts)], device="cpu")


def _exchange(sent: dict[int, Tensor], group: ProcessGroup) -> list[Any]:
    """Send pickles to some ranks of a group, and give the objects that came, in order of rank."""
    parts = [sent.get(rank, _room(0)) for rank in range(group.size())]
    lengths = _lengths(parts)
    collectives.all_to_all_single(lengths, lengths, group=group)
    received = [*map(_room, lengths.tolist())]
    collectives.all_to_all(received, parts, group)
    return [_unpickled(each) for each in received if len(each)]


def _check_length(name: str, values: Any, count: int) -> None:
    if not isinstance(values, list) or len(values) != count:
        raise ValueError(f"{name} must be a list of {count} items")


def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    """Fill every rank's list with the ranks' objects."""
    if group := own_group(group):
        _check_length("object_list", object_list, group.size())
        own, lengths = _pickled(obj), torch.tensor([0] * group.size(), device="cpu")
        collectives.all_gather_into_tensor(lengths, _lengths([own]), group)
        received = [*map(_room, lengths.tolist())]
        collectives.all_gather(received, own, group)
        object_list[:] = map(_unpickled, received)


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Fill the list of `dst`, by default rank 0, with the ranks' objects."""
    if group := own_group(group):
        root = place_in(group, 0 if dst is group_dst is None else dst, group_dst)
        if root == group.rank():
            _check_length("object_gather_list", object_gather_list, group.size())
        received = _exchange({root: _pickled(obj)}, group)
        if object_gather_list is not None and root == group.rank():
            object_gather_list[:] = received


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """Put each rank's item of the list of `src` first in that rank's output list."""
    if group := own_group(group):
        if not scatter_object_output_list:
            raise ValueError("scatter_object_output_list needs room for one object")
        sent = {}
        if place_in(group, 0 if src is group_src is None else src, group_src) == group.rank():
            _check_length("scatter_object_input_list", scatter_object_input_list, group.size())
            sent = dict(enumerate(map(_pickled, scatter_object_input_list or ())))
        (scatter_object_output_list[0],) = _exchange(sent, group)


def _fill(object_list: list[Any], data: Tensor) -> None:
    received = _unpickled(data)
    _check_length("object_list", object_list, len(received))
    object_list[:] = received


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,  # noqa: ARG001  # for GPUs
    group_src: int | None = None,
) -> None:
    """Give every rank's list the items that it has on `src`, by default rank 0."""
    if group := own_group(group):
        root = place_in(group, 0 if src is group_src is None else src, group_src)
        data = _pickled(list(object_list)) if root == group.rank() else _room(0)
        collectives.broadcast(length := _lengths([data]), group=group, group_src=root)
        data = data if root == group.rank() else _room(int(length))
        collectives.broadcast(data, group=group, group_src=root)
        if root != group.rank():
            _fill(object_list, data)


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Any = None,  # noqa: ARG001  # for GPUs
    group_dst: int | None = None,
    use_batch: bool = False,  # noqa: ARG001  # a hint
) -> None:
    data = _pickled(list(object_list))
    for tensor in (_lengths([data]), data):
        pairs.send(tensor, dst, group, group_dst=group_dst)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,  # noqa: ARG001  # for GPUs
    group_src: int | None = None,
    use_batch: bool = False,  # noqa: ARG001  # a hint
) -> int:
    """Fill a list from `send_object_list`, and give the sender's rank in the world."""
    length = torch.tensor([0], device="cpu")
    if (sender := pairs.recv(length, src, group, group_src=group_src)) >= 0:
        pairs.recv(data := _room(int(length)), sender, group)
        _fill(object_list, data)
    return sender
