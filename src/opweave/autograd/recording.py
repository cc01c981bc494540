"""The `Autograd` layer: records operator calls, using the derivatives declared beside them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from opweave.autograd import inplace, saved
from opweave.autograd.nodes import Edge, Gradients, Node, edge_of, set_history
from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import AUTOGRAD, GRAD_MODE, MAY_REQUIRE_GRAD, Key
from opweave.core.state import changed_keys
from opweave.core.tensor import Tensor
from opweave.operators.declare.declaration import Derivative
from opweave.schema import SchemaKind

_SUPPLIED = ("grad", "grads", "given_grads", "needs")
_FACTS: dict[str, Callable[[Tensor], Any]] = {
    "shape": attrgetter("_shape"),
    "dtype": attrgetter("_dtype"),
    "strides": Tensor.stride,
    "offset": Tensor.storage_offset,
}


def below_autograd() -> changed_keys:
    """Inside, operators are neither recorded nor tracked as views and writes."""
    return changed_keys(exclude=AUTOGRAD | Key.ADInplaceOrView.bit)


def _fact(value: Any, field: str) -> Any:
    if type(value) is list:
        return [_fact(item, field) for item in value]
    return _FACTS[field](value) if isinstance(value, Tensor) else None


class Formula:
    """A derivative rule, with its parameters traced to the arguments and results of one schema."""

    def __init__(self, derivative: Derivative, names: Sequence[str]) -> None:
        code = derivative.rule.__code__
        self.rule = derivative.rule
        self.parameters = derivative.parameters or code.co_varnames[: code.co_argcount]
        self.positions = [names.index(each) for each in derivative.arguments]
        self.arguments: dict[str, int] = {}
        self.facts: dict[str, tuple[int, str]] = {}
        self.results: dict[str, int] = {}
        for name in self.parameters:
            owner, _, fact = name.rpartition("_")
            if name in names and name not in _SUPPLIED:
                self.arguments[name] = names.index(name)
            elif owner in names and fact in _FACTS:
                self.facts[name] = (names.index(owner), fact)
            elif name not in _SUPPLIED:
                self.results[name] = int(name.removeprefix("result") or 0)


class OperatorBackward(Node):
    """The backward step of one operator call. Each operator has a subclass, for its name."""

    # Tensor arguments that may be numbers. These count as saved tensors, as they do in PyTorch.
    _numbers: frozenset[str]

    def __init__(
        self, args: Sequence[Any], positions: Sequence[int], formulas: list[Formula]
    ) -> None:
        edges: list[Edge] = []
        # For each argument that needs a gradient, its edge, or the edges of its list.
        self.slots: dict[int, int | slice] = {}
        for position in positions:
            value, start = args[position], len(edges)
            edges += [edge_of(each) for each in (value if type(value) is list else [value])]
            if any(node is not None for node, _ in edges[start:]):
                self.slots[position] = slice(start, len(edges)) if type(value) is list else start
        super().__init__(tuple(edges))
        self.formulas = [f for f in formulas if not self.slots.keys().isdisjoint(f.positions)]
        self.saved: dict[str, Any] | None = {}

    def save_arguments(self, args: Sequence[Any], overwritten: Tensor | None) -> None:
        assert self.saved is not None
        for formula in self.formulas:
            for name, (position, field) in formula.facts.items():
                self.saved[name] = _fact(args[position], field)
            for name, position in formula.arguments.items():
                if name not in self.saved:
                    value = args[position]
                    kept = value.clone() if value is overwritten and value is not None else value
                    self.saved[name] = saved.save(kept, self)

    def save_results(self, results: Sequence[Any]) -> None:
        assert self.saved is not None
        for formula in self.formulas:
            for name, index in formula.results.items():
                self.saved[name] = saved.save(results[index], self)

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        if self.saved is None:
            raise saved.freed_error(self)
        found: list[Any] = [None] * len(needs)
        for formula in self.formulas:
            slots = [self.slots.get(position) for position in formula.positions]
            wanted = tuple(
                slot is not None and (any(needs[slot]) if isinstance(slot, slice) else needs[slot])
                for slot in slots
            )
            if any(wanted):
                values = formula.rule(*[self._supply(n, grads, wanted) for n in formula.parameters])
                for slot, value in zip(slots, values if len(slots) > 1 else [values], strict=True):
                    if slot is not None and value is not None:
                        found[slot] = value
        return found

    def _supply(self, name: str, grads: Gradients, needs: tuple[bool, ...]) -> Any:
        if name == "grad":
            return grads[0]
        if name == "given_grads":
            return grads
        if name == "grads":
            device = next(each for each in grads if each is not None).device
            return [
                aten.zeros(result[0], dtype=result[1], device=device)
                if grad is None and result
                else grad
                for grad, result in zip(grads, self._results, strict=True)
            ]
        assert self.saved is not None
        return needs if name == "needs" else saved.restore(self.saved[name], self)

    def _release(self) -> None:
        values = (self.saved or {}).values()
        if not self._numbers.isdisjoint(self.saved or ()) or any(
            type(each) is saved.SavedTensor
            for v in values
            for each in (v if type(v) is list else [v])
        ):
            self.saved = None


def _missing(op: OpOverload, names: Sequence[str]) -> Derivative:
    def rule(grads: Any) -> Any:
        raise NotImplementedError(f"the derivative of {op} is not implemented")

    return Derivative(tuple(names), rule)


class NotImplementedBackward(Node):
    """Stands for a write whose derivative nobody declared."""

    def __init__(self, op: OpOverload, edges: Sequence[Edge]) -> None:
        super().__init__(tuple(edges))
        self.op = op

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        raise NotImplementedError(f"the derivative of {self.op} is not implemented")


def _taint_writes(op: OpOverload, below: Kernel) -> Kernel:
    """Give what a custom operator writes a history that raises, so no gradient is lost unseen."""

    def kernel(*args: Any) -> Any:
        edges = [edge_of(each) for each in tensors_in(args) if each.requires_grad]
        if not edges:
            return below(*args)
        targets = [x for x in tensors_in([args[i] for i in op.written]) if x._dtype.kind in "fc"]
        for target in targets:
            inplace.check_may_write(target)
        with below_autograd():
            result = below(*args)
        for target in targets:
            inplace.rebase_history(target, NotImplementedBackward(op, [edge_of(target), *edges]))
        for output in tensors_in(result if type(result) is tuple else (result,)):
            if output._dtype.kind in "fc" and not any(output is each for each in targets):
                set_history(output, NotImplementedBackward(op, edges))
        return result

    return kernel


def _refuse_out(op: OpOverload, below: Kernel) -> Kernel:
    def kernel(*args: Any) -> Any:
        if any(each.requires_grad for each in tensors_in(args)):
            raise RuntimeError(
                "functions with out=... arguments don't support automatic differentiation, but "
                "one of the arguments requires grad"
            )
        return below(*args)

    return kernel


def _through(decomposition: Kernel, below: Kernel) -> Kernel:
    def kernel(*args: Any) -> Any:
        recording = any(each.requires_grad for each in tensors_in(args))
        return decomposition(*args) if recording else below(*args)

    return kernel


def _saved_properties(formulas: Sequence[Formula]) -> dict[str, property]:
    """Attributes such as `_saved_self`, through which users inspect a node."""

    def read(name: str, node: OperatorBackward) -> Any:
        if node.saved is None:
            raise saved.freed_error(node)
        return saved.restore(node.saved.get(name), node)

    names = (name for each in formulas for name in (*each.arguments, *each.results))
    return {f"_saved_{name}": property(partial(read, name)) for name in names}


def _record(op: OpOverload, derivatives: Sequence[Derivative], below: Kernel) -> Callable[..., Any]:
    names = [each.name for each in op._schema.arguments]
    formulas = [Formula(each, names) for each in derivatives]
    in_place = op._schema.declared.kind() is SchemaKind.inplace and len(op._schema.returns) == 1
    changes_data = in_place and Tag.inplace_view not in op.tags
    differentiable = {position for each in formulas for position in each.positions}
    positions = sorted(differentiable | {0} if in_place else differentiable)
    all_results = any({"grads", "given_grads"} & {*each.parameters} for each in formulas)
    title = "".join(word.capitalize() for word in op._opname.split("_"))
    members = {"_numbers": op.number_arguments, **_saved_properties(formulas)}
    node_class = type(f"{title}Backward0", (OperatorBackward,), members)

    def kernel(*args: Any) -> Any:
        if not any(each.requires_grad for each in tensors_in([args[i] for i in positions])):
            return below(*args)
        if in_place:
            if args[0]._dtype.kind not in "fc":
                with below_autograd():
                    return below(*args)
            inplace.check_may_write(args[0])
        node = node_class(args, positions, formulas)
        node.save_arguments(args, args[0] if in_place else None)
        with below_autograd():
            result = below(*args)
        results = result if type(result) is tuple else (result,)
        if changes_data:
            inplace.rebase_history(result, node)
        else:
            outputs = result if type(result) is list else results if all_results else results[:1]
            node._results = [None] * len(outputs)
            for index, output in enumerate(outputs):
                if isinstance(output, Tensor) and output._dtype.kind in "fc":
                    set_history(output, node, index)
        node.save_results(results)
        return result

    return kernel


def _build(op: OpOverload, keys: int) -> Kernel | None:
    if not (keys & GRAD_MODE and keys & MAY_REQUIRE_GRAD):
        return None
    below, declaration = op.routes[keys], op.declaration
    if op._schema.declared.kind() is SchemaKind.out:
        return _refuse_out(op, below)
    if declaration is not None and declaration.gradients is not None:
        return _record(op, declaration.gradients, below)
    if declaration is not None and declaration.decomposed is not None and not op.written:
        return _through(declaration.expanded, below)
    if declaration is None and op.written:
        return _taint_writes(op, below)
    tensors = [each.name for each in op._schema.arguments if each.type.is_tensor_like()]
    return _record(op, [_missing(op, tensors)], below)


register_fallback(AUTOGRAD, Layer(_build))
