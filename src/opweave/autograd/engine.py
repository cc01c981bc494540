"""Runs the backward graph, from the newest node to the oldest, without recursion."""

from __future__ import annotations

import heapq
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from opweave.autograd import anomaly
from opweave.autograd.nodes import AccumulateGrad, Edge, Gradients, Hooks, Node, accumulate
from opweave.core.dispatch.namespaces import aten
from opweave.core.dtypes import dtype
from opweave.core.geometry import Shape
from opweave.core.tensor import Tensor
from opweave.native import timeline
from opweave.native.locks import cached_property


class Pass:
    """One running backward pass, as its hooks see it."""

    def __init__(
        self, roots: Sequence[Node], targets: Collection[Edge], is_wanted: Callable[[Node], bool]
    ) -> None:
        self.roots, self.targets, self.is_wanted = roots, targets, is_wanted
        self._outer, self.depth = _running.innermost, depth() + 1
        self.callbacks: list[Callable[[], object]] = []
        # What hooks keep from one call to the next, for as long as the pass lasts.
        self.notes: dict[object, Any] = {}

    @cached_property
    def _reachable(self) -> set[Node]:
        return _reachable(self.roots, 0)

    @property
    def outermost(self) -> Pass:
        return self if self._outer is None else self._outer.outermost

    @cached_property
    def _last_users(self) -> dict[Node | None, int]:
        """For each node, the sequence number of the oldest that sends it a gradient."""
        newest_first = sorted(self._reachable, key=lambda each: -each._sequence)
        return {to: node._sequence for node in newest_first for to, _ in node.next_functions}

    def turn(self, node: Node) -> float:
        """Nodes run in falling order of this.

        A leaf's node may date from an earlier graph. If hooks wait for it, it must not run last.
        """
        if node._hooks is None or node.next_functions:
            return node._sequence
        return self._last_users.get(node, node._sequence) - 0.5

    def reaches(self, node: Node) -> bool:
        return node in self._reachable and self.is_wanted(node)


class _Running(threading.local):
    innermost: Pass | None = None


_running = _Running()


def depth() -> int:
    """How many passes this thread is inside."""
    return 0 if _running.innermost is None else _running.innermost.depth


def current_pass() -> Pass:
    if _running.innermost is None:
        raise RuntimeError("this can be done only during a backward pass")
    return _running.innermost


def queue_callback(callback: Callable[[], object]) -> None:
    """Call `callback()` when the running backward pass has finished."""
    current_pass().callbacks.append(callback)


def _fitted(grad: Tensor, shape: Shape, element: dtype) -> Tensor:
    # Without data, sizes may be symbolic, and comparing them would pin a batch of one.
    if grad._array is None or grad._shape != shape:
        grad = grad.sum_to_size(shape)
    if grad._dtype is not element:
        grad = (aten.real(grad) if grad.is_complex() and not element.is_complex else grad).to(
            element
        )
    return grad


def _reachable(roots: Iterable[Node], oldest: int) -> set[Node]:
    seen, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in seen and node._sequence >= oldest:
            seen.add(node)
            stack += [following for following, _ in node.next_functions if following is not None]
    return seen


def _leading_to(targets: Collection[Node], roots: Iterable[Node]) -> set[Node]:
    """The nodes that must run for gradients to reach `targets`."""
    seen = _reachable(roots, min(each._sequence for each in targets))
    needed: set[Node] = set()
    for node in sorted(seen, key=lambda each: each._sequence):
        if any(each in needed or each in targets for each, _ in node.next_functions):
            needed.add(node)
    return needed


def _replacement(new: Any, old: Tensor | None) -> Any:
    """A gradient that a hook returned in place of `old`, if it fits."""
    if not isinstance(new, Tensor | None):
        raise TypeError(f"a hook must return tensors or None, not {type(new).__name__}")
    if new is not None and old is not None and (new._shape, new._dtype) != (old._shape, old._dtype):
        raise RuntimeError(
            f"a hook changed the size or type of a gradient, from {old.dtype} of "
            f"{list(old.shape)} to {new.dtype} of {list(new.shape)}"
        )
    return new


def _replacements(new: Any, old: Gradients) -> Gradients:
    if new is None:
        return old
    if not isinstance(new, tuple | list):
        raise TypeError(f"a node's hook must return a tuple or None, not {type(new).__name__}")
    if len(new) != len(old):
        raise RuntimeError(f"a hook returned {len(new)} gradients in place of {len(old)}")
    return [*map(_replacement, new, old)]


def _apply_result_hooks(hooks: Hooks, grads: list[Any]) -> None:
    for index, table in list(hooks.of_results.items()):
        for hook in list(table.values()):
            if grads[index] is not None and (replaced := hook(grads[index])) is not None:
                grads[index] = _replacement(replaced, grads[index])
    for index, reference in list(hooks.retaining.items()):
        if grads[index] is not None and (tensor := reference()) is not None:
            accumulate(tensor, grads[index])


def _run_node(node: Node, grads: Gradients, needs: Sequence[bool]) -> Gradients:
    hooks = node._hooks
    for hook in list(hooks.before.values()) if hooks else ():
        grads = _replacements(hook(tuple(grads)), grads)
    if (not grads or grads[0] is None) and node._is_linear and all(x is None for x in grads):
        return [None] * len(needs)
    try:
        found = node._backward(grads, needs)
        if anomaly.settings.enabled:
            anomaly.check_gradients(type(node).__name__, found)
    except Exception as error:
        if node._trace is not None:
            error.add_note(f"The forward call of {type(node).__name__} was made at:\n{node._trace}")
        raise
    if hooks and hooks.after:
        found = [
            None
            if grad is None or not (result := to and to._results[index])
            else _fitted(grad, *result)
            for grad, (to, index) in zip(found, node.next_functions, strict=True)
        ]
        for hook in list(hooks.after.values()):
            found = _replacements(hook(tuple(found), tuple(grads)), found)
    return found


def run(
    roots: Sequence[Edge],
    grads: Gradients,
    targets: Sequence[Edge] | None,
    retain_graph: bool,
    accumulates: bool = False,
) -> dict[Edge, Tensor | None]:
    """Send `grads` back from `roots`.

    Without `targets`, every leaf accumulates its gradient. With them, only the nodes on the way
    to them run, and the gradients that arrive are returned. With `accumulates`, the leaves among
    them also add to their `grad`.
    """
    target_nodes = {node for node, _ in targets or () if node is not None}
    starts = [node for node, _ in roots if node is not None]
    needed = _leading_to(target_nodes, starts) if target_nodes else None
    if needed is not None and accumulates:
        needed |= {node for node in target_nodes if type(node) is AccumulateGrad}
    arrived: dict[Edge, Tensor | None] = dict.fromkeys(targets or ())
    waiting: dict[Node, list[Any]] = {}
    queue: list[tuple[float, int, Node]] = []

    def is_wanted(node: Node | None) -> bool:
        return node is not None and (needed is None or node in needed or node in target_nodes)

    def send(edges: Sequence[Edge], values: Gradients) -> None:
        for (node, index), grad in zip(edges, values, strict=True):
            if node is None or (needed is not None and not is_wanted(node)):
                continue
            if (sums := waiting.get(node)) is None:
                sums = waiting[node] = [None] * len(node._results)
                heapq.heappush(queue, (-this.turn(node), node._sequence, node))
            if grad is not None and (result := node._results[index]) is not None:
                fitted = _fitted(grad, *result)
                sums[index] = fitted if sums[index] is None else sums[index] + fitted

    def step(node: Node) -> None:
        incoming = waiting.pop(node)
        is_plain_leaf = type(node) is AccumulateGrad and node._hooks is None and needed is None
        if is_plain_leaf and not anomaly.settings.enabled:
            node.take(incoming)  # type: ignore[attr-defined]
            return
        if node._hooks is not None:
            _apply_result_hooks(node._hooks, incoming)
        if node in target_nodes and not accumulates:
            arrived.update({(node, i): g for i, g in enumerate(incoming) if (node, i) in arrived})
        if needed is None or node in needed:
            needs = []
            for each, _ in node.next_functions:
                needs.append(each is not None and (needed is None or is_wanted(each)))
            send(node.next_functions, _run_node(node, incoming, needs))
            if not retain_graph:
                node._release()

    outer, this = _running.innermost, Pass(starts, arrived.keys(), is_wanted)
    try:
        _running.innermost = this
        send(roots, grads)
        while queue:
            node = heapq.heappop(queue)[-1]
            if (line := timeline.current) is None:
                step(node)
            else:
                with line.span(f"autograd::engine::evaluate_function: {node.name()}", "cpu_op"):
                    step(node)
        for callback in this.callbacks:
            callback()
    finally:
        _running.innermost = outer
    return arrived
