"""Hooks on the gradients that enter and leave one call of a module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.autograd.inplace import rebase_history
from opweave.autograd.nodes import Gradients, Node, edge_of, set_history
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.base.members import Hook


class ModuleBoundary(Node):
    """Gathers the gradients of a module's arguments or results, and lets `visit` change them."""

    def __init__(self, values: Sequence[Any], visit: Callable[[Gradients], Gradients]) -> None:
        super().__init__(tuple(map(edge_of, values)))
        self._visit = visit

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        return self._visit((*grads, *[None] * (len(needs) - len(grads))))


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _through_boundary(values: Sequence[Any], visit: Hook, stand_in: Hook) -> list[Any]:
    node, results = ModuleBoundary(values, visit), list(values)
    for position, value in enumerate(values):
        if _is_tracked(value):
            results[position] = stand_in(value)
            set_history(results[position], node, position)
    return results


def _stand_in(argument: Tensor) -> Tensor:
    """On the same memory. Only that of a leaf is a view, so that writes to it are refused."""
    root = argument if argument._base is None else argument._base
    return aten.alias(argument) if root.is_leaf else aten.detach(argument)


class BackwardWatch:
    """Stands around one call: `enter` takes its arguments, and `leave` its result."""

    def __init__(self, module: Any, before: list[Hook], after: list[Hook]) -> None:
        self._module, self._before, self._after = module, before, after
        self._argument_count = 0
        self._reaches_arguments = False
        self._grad_outputs: Gradients | None = None
        # Each argument that has a gradient, its stand-in, and that one's node and version.
        self._watched: list[tuple[Tensor, Tensor, Node | None, int]] = []

    def enter(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        stand_ins = tuple(_through_boundary(args, self._at_arguments, _stand_in))
        pairs = [pair for pair in zip(args, stand_ins, strict=True) if _is_tracked(pair[0])]
        self._watched = [(given, own, own.grad_fn, own._version) for given, own in pairs]
        self._argument_count, self._reaches_arguments = len(args), bool(self._watched)
        return stand_ins

    def _pass_on_writes(self) -> None:
        """Give each argument the history of what the module wrote to its stand-in."""
        watched, self._watched = self._watched, []
        written = [entry for entry in watched if entry[1]._version != entry[3]]
        memories = {id(given.untyped_storage()) for given, *_ in written}
        if len(memories) < len(written) or any(own.grad_fn is node for _, own, node, _ in written):
            raise RuntimeError(
                f"{type(self._module).__name__} has backward hooks, so it may modify an argument "
                "in place only with gradients enabled, and if no other argument shares its memory"
            )
        for given, own, _, _ in written:
            rebase_history(given, ModuleBoundary([given, own], lambda grads: (None, grads[0])))

    def leave(self, result: Any) -> Any:
        self._pass_on_writes()
        # Copies: an in-place write to a view would cut the boundary out of the graph.
        if not isinstance(result, tuple):
            return _through_boundary([result], self._at_results, aten.clone)[0]
        results = _through_boundary(result, self._at_results, aten.clone)
        return getattr(result, "_make", type(result))(results)

    def _run(self, hooks: list[Hook], grads: Gradients, *extra: Any) -> Gradients:
        for hook in hooks:
            if (changed := hook(self._module, grads, *extra)) is not None:
                if len(changed) != len(grads):
                    raise RuntimeError(
                        f"a backward hook returned {len(changed)} gradients, expected {len(grads)}"
                    )
                grads = tuple(changed)
        return grads

    def _at_results(self, grads: Gradients) -> Gradients:
        grads = self._run(self._before, grads)
        if self._reaches_arguments:
            self._grad_outputs = grads
        else:
            self._run(self._after, (None,) * self._argument_count, grads)
        return grads

    def _at_arguments(self, grads: Gradients) -> Gradients:
        grad_outputs, self._grad_outputs = self._grad_outputs, None
        return grads if grad_outputs is None else self._run(self._after, grads, grad_outputs)


def hook_last_operation(module: Any, result: Any, hooks: list[Hook]) -> None:
    """The older kind of hook, which sees only the operation that made the first result."""
    while isinstance(result, tuple | list | dict) and result:
        result = next(iter(result.values() if isinstance(result, dict) else result))
    if isinstance(result, Tensor) and (node := result.grad_fn) is not None:
        for hook in hooks:
            node.register_hook(lambda *grads, hook=hook: hook(module, *grads))
