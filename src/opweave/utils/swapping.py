"""Exchanges what two tensor objects are."""

import weakref

from opweave.core.tensor import Tensor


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
        if weakref.getweakrefs(each):
            raise RuntimeError("Cannot swap a tensor that has a weak reference to it")
    t1.__class__, t2.__class__ = t2.__class__, t1.__class__
    for name in Tensor.__slots__:
        if name != "__weakref__":
            first, second = getattr(t1, name), getattr(t2, name)
            setattr(t1, name, second)
            setattr(t2, name, first)
