"""Exchanges what two tensor objects are."""

import weakref

from opweave.core.identity import Link
from opweave.core.tensor import Tensor, link, unlink, version_cell


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Give each object the other's data, class, gradient and attributes."""
    for each in t1, t2:
        if not isinstance(each, Tensor):
            raise TypeError(f"swap_tensors takes tensors, not {type(each).__name__}")
        sink = each._autograd and each._autograd.sink
        if sink and sink() is not None:
            raise RuntimeError(
                "Cannot swap a tensor that a graph still needs for its backward pass"
            )
        if any(type(reference) is not Link for reference in weakref.getweakrefs(each)):
            raise RuntimeError("Cannot swap a tensor that has a weak reference to it")
    t1.__class__, t2.__class__ = t2.__class__, t1.__class__
    for name in Tensor.__slots__:
        if name not in ("_storage", "__weakref__"):
            first, second = getattr(t1, name), getattr(t2, name)
            setattr(t1, name, second)
            setattr(t2, name, first)
    storages = t1._storage, t2._storage
    for each, storage in zip((t2, t1), storages, strict=True):
        unlink(each)
        link(each, storage)
    # Views stay with the data.
    other = {id(t1): t2, id(t2): t1}
    for storage in {*storages}:
        for user in () if storage is None else storage._living_users():
            if isinstance(user, Tensor):
                user._base = other.get(id(user._base), user._base)
    # A graph that saved either object would read the other's values.
    for each in t1, t2:
        version_cell(each)[0] += 1
