"""What a write in place does to the graph, directly or through a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.autograd.nodes import (
    Gradients,
    Node,
    ViewGeometry,
    check_not_aliasing,
    edge_of,
    set_history,
)
from opweave.core import geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.signs import flipped, resolved, signs_of
from opweave.core.keys import MAY_REQUIRE_GRAD
from opweave.core.tensor import Tensor, autograd_state


def check_may_write(tensor: Tensor) -> None:
    """Refuse a recorded write that would lose a leaf's value, or that the graph could not see."""
    base = tensor._base
    if base is not None and not tensor._keys & MAY_REQUIRE_GRAD:
        raise RuntimeError(
            "a view that was created in no_grad mode is being modified in place with grad mode "
            "enabled: make the view and the write in the same mode"
        )
    root = tensor if base is None else base
    check_not_aliasing(root, "is being modified in place")
    if root.requires_grad and root.is_leaf:
        subject = "a leaf Variable" if base is None else "a view of a leaf Variable"
        raise RuntimeError(f"{subject} that requires grad is being used in an in-place operation.")


class CopySlices(Node):
    """A write to a view, as a step of its base: the rest of the base passes through."""

    def __init__(self, view: Tensor, base: Tensor, write: Node, position: int) -> None:
        edges = list(write.next_functions)
        edges[position] = edge_of(base)
        super().__init__(tuple(edges))
        self.write, self.position, self.geometry = write, position, ViewGeometry(view, base)
        self.view_signs, self.base_signs = signs_of(view), signs_of(base)

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        (grad,), where = grads, self.geometry
        assert grad is not None
        shape, strides, offset = where.base
        window = (*where.view[:2], where.view[2] - offset)
        # Flipping a sign is its own adjoint, so gradients flip as the values do.
        grad = resolved(flipped(grad, self.base_signs))
        reals = aten.view_as_real(grad) if where.base_is_complex else grad
        memory = reals.new_zeros((geometry.span(shape, strides),))
        memory = aten.as_strided_scatter(memory, reals, shape, strides, 0)
        inside = memory.as_strided(*window).contiguous()
        shown = aten.view_as_complex(inside) if where.view_is_complex else inside
        found = list(self.write._backward([resolved(flipped(shown, self.view_signs))], needs))
        if needs[self.position]:
            before: Any = found[self.position]
            if before is None:
                before = aten.zeros_like(inside)
            else:
                before = resolved(flipped(before, self.view_signs))
                before = aten.view_as_real(before) if where.view_is_complex else before
            memory = aten.as_strided_scatter(memory, before.to(memory.dtype), *window)
            whole = memory.as_strided(shape, strides, 0)
            whole = aten.view_as_complex(whole) if where.base_is_complex else whole
            found[self.position] = resolved(flipped(whole, self.base_signs))
        return found

    def _release(self) -> None:
        self.write._release()


def rebase_history(tensor: Tensor, write: Node, position: int = 0) -> None:
    """Record that `write` changed `tensor`, whose old value is its input number `position`."""
    if (base := tensor._base) is None:
        set_history(tensor, write)
    else:
        set_history(base, CopySlices(tensor, base, write, position))
        # So that `write` saves the view as its own result, without the base that now leads to it.
        set_history(tensor, write)
        autograd_state(tensor).version = -1
