"""The nodes of the backward graph, and how tensors point into it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opweave.autograd import anomaly
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.signs import flipped, signs_of
from opweave.core.dtypes import dtype
from opweave.core.geometry import Shape
from opweave.core.handles import RemovableHandle
from opweave.core.keys import AUTOGRAD, GRAD_MODE, MAY_REQUIRE_GRAD, Key, is_unobserved
from opweave.core.state import changed_keys, is_grad_enabled, state
from opweave.core.tensor import Tensor, adopt, autograd_state
from opweave.native.locks import awaited_lock, cached_property

# Where a gradient goes: a node, and which of the forward results it is the gradient of.
Edge = tuple["Node | None", int]
Gradients = Sequence[Tensor | None]
NO_EDGE: Edge = (None, 0)
_sequence = itertools.count()
# Threads that share a leaf must agree on its node, and add to its gradient one at a time.
_leaves = awaited_lock()


class GradientEdge(NamedTuple):
    node: Node
    output_nr: int


class Hooks:
    """What users asked to be called around a node. Most nodes have none."""

    def __init__(self) -> None:
        self.of_results: dict[int, dict[int, Callable[..., Any]]] = {}
        self.retaining: dict[int, weakref.ref[Tensor]] = {}
        self.before: dict[int, Callable[..., Any]] = {}
        self.after: dict[int, Callable[..., Any]] = {}


class Node:
    """One step of the backward pass: from the gradients of results to those of inputs.

    A node is made after the nodes that it leads to, so `sequence` orders the graph.
    """

    # The results that share memory with an input, in a way that the graph can't follow.
    _aliasing: frozenset[int] = frozenset()
    # Whether no gradient in means none out, which a user's own backward need not keep to.
    _is_linear = True

    def __init__(self, next_functions: tuple[Edge, ...]) -> None:
        self.next_functions = next_functions
        self._sequence = next(_sequence)
        # The shape and dtype of each forward result; `None` for one that has no gradient.
        self._results: list[tuple[Shape, dtype] | None] = []
        self._hooks: Hooks | None = None
        self._trace = anomaly.forward_trace() if anomaly.settings.enabled else None

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        """A gradient for each of `next_functions`. Those that `needs` leaves out may be `None`."""
        raise NotImplementedError

    def _release(self) -> None:
        """Drop the saved tensors."""

    def name(self) -> str:
        return type(self).__name__

    def _sequence_nr(self) -> int:
        return self._sequence

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        """Whatever users want to keep with the node."""
        return {}

    def __repr__(self) -> str:
        return f"<{self.name()} object at {id(self):#x}>"

    def __call__(self, *grads: Tensor | None) -> Any:
        found = self._backward(grads, [node is not None for node, _ in self.next_functions])
        return found[0] if len(found) == 1 else tuple(found)

    def _hook_tables(self) -> Hooks:
        if self._hooks is None:
            self._hooks = Hooks()
        return self._hooks

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(grad_outputs)` before this node; it may return others to use."""
        return RemovableHandle.add(self._hook_tables().before, hook)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Call `hook(grad_inputs, grad_outputs)` after this node; it may return other inputs."""
        return RemovableHandle.add(self._hook_tables().after, hook)


class AccumulateGrad(Node):
    """The end of every path to a leaf: adds to its `grad`."""

    def __init__(self, variable: Tensor) -> None:
        super().__init__(())
        self.variable = variable
        self._results = [(variable._shape, variable._dtype)]
        self._hooks = autograd_state(variable).hooks

    def _hook_tables(self) -> Hooks:
        record = autograd_state(self.variable)
        record.hooks = super()._hook_tables()
        return super()._hook_tables()

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        if grads[0] is not None and self.variable.requires_grad:
            accumulate(self.variable, grads[0])
        return ()

    def take(self, grads: list[Any]) -> None:
        """Run on a gradient that the caller gives up. If nobody else has it, it is not copied."""
        leaf, record = self.variable, autograd_state(self.variable)
        if record.grad is None and record.requires_grad and _could_be_grad(grads[0], leaf):
            array, seen = grads[0]._array, weakref.ref(grads[0])
            grads[0] = None
            grads[0] = seen()
            with _leaves:
                if grads[0] is None:
                    grads[0] = adopt(array, leaf._shape, leaf._dtype)
                    if record.grad is None:
                        record.grad = grads[0]
                        return
        self._backward(grads, ())


def _could_be_grad(grad: Tensor | None, leaf: Tensor) -> bool:
    """Whether `grad` is laid out like the leaf, in memory that no other tensor shows."""
    return (
        type(grad) is Tensor
        and grad._storage is None
        and grad._strides is None is leaf._strides
        and (grad._shape, grad._dtype) == (leaf._shape, leaf._dtype)
        and is_unobserved(state.keys | grad._keys | leaf._keys)
    )


def accumulate(tensor: Tensor, grad: Tensor) -> None:
    record = autograd_state(tensor)
    with _leaves:
        if record.grad is None:
            # A copy, because the gradient may be shared with other inputs or with the caller.
            record.grad = aten.empty_like(tensor).copy_(grad)
        elif is_grad_enabled():
            record.grad = record.grad + grad
        else:
            record.grad.add_(grad)


def set_history(tensor: Tensor, node: Node, output_nr: int = 0) -> None:
    """Make `tensor` result number `output_nr` of the step that `node` reverses."""
    if output_nr >= len(node._results):
        node._results += [None] * (output_nr + 1 - len(node._results))
    node._results[output_nr] = (tensor._shape, tensor._dtype)
    record = autograd_state(tensor)
    hooks = record.grad_fn and record.grad_fn._hooks
    if hooks and (retained := hooks.retaining.pop(record.output_nr, None)):
        node._hook_tables().retaining[output_nr] = retained
    record.requires_grad, record.grad_fn, record.output_nr = True, node, output_nr
    record.version = tensor._version
    tensor._keys |= MAY_REQUIRE_GRAD


class ViewGeometry:
    """Where a view lies in its base, kept without keeping either alive."""

    def __init__(self, view: Tensor, base: Tensor) -> None:
        self.view_is_complex, self.base_is_complex = view.is_complex(), base.is_complex()
        self.view_signs, self.base_signs = signs_of(view), signs_of(base)
        self.view, self.base = self._in_reals(view), self._in_reals(base)

    @staticmethod
    def _in_reals(tensor: Tensor) -> tuple[Shape, Shape, int]:
        if not tensor.is_complex():
            return tensor._shape, tensor.stride(), tensor._offset
        return (*tensor._shape, 2), (*(2 * s for s in tensor.stride()), 1), 2 * tensor._offset

    def replay(self, base: Tensor) -> Any:
        """The view again, from its own base."""
        base = flipped(base, self.base_signs)
        reals = aten.view_as_real(base) if self.base_is_complex else base
        view = reals.as_strided(*self.view)
        view = aten.view_as_complex(view) if self.view_is_complex else view
        return flipped(view, self.view_signs)


def grad_fn_of(tensor: Tensor) -> Node | None:
    """The node that made a tensor. A view's is made anew if its data has been written since."""
    if not tensor.requires_grad:
        return None
    record, base = autograd_state(tensor), tensor._base
    stale = record.grad_fn is None or record.version != tensor._version
    if base is not None and stale and base.requires_grad:
        with changed_keys(include=GRAD_MODE, admit=AUTOGRAD | Key.ADInplaceOrView.bit):
            replayed = ViewGeometry(tensor, base).replay(base)
        set_history(tensor, autograd_state(replayed).grad_fn)
    elif stale and record.grad_fn is not None:
        check_not_aliasing(tensor, "it or that input has been modified in place")
    return record.grad_fn


def check_not_aliasing(tensor: Tensor, action: str) -> None:
    record = autograd_state(tensor)
    if record.grad_fn is not None and record.output_nr in record.grad_fn._aliasing:
        raise RuntimeError(
            f"Output {record.output_nr} of {record.grad_fn.name()} is a view of an input, and "
            f"{action}, which would bypass the custom backward: clone() the output"
        )


def edge_of(tensor: Any) -> Edge:
    """Where the gradient of a tensor goes."""
    if not (isinstance(tensor, Tensor) and tensor.requires_grad):
        return NO_EDGE
    record = tensor._autograd or autograd_state(tensor)
    if record.grad_fn is not None and record.version == tensor._version:
        return record.grad_fn, record.output_nr
    is_leaf = record.grad_fn is None and tensor._base is None
    if not is_leaf and (node := grad_fn_of(tensor)) is not None:
        return node, record.output_nr
    with _leaves:
        sink = record.sink and record.sink()
        if sink is None or sink._results[0] != (tensor._shape, tensor._dtype):
            sink = AccumulateGrad(tensor)
            record.sink = weakref.ref(sink)
    return sink, 0
