"""The `Autograd` layer: records operator calls, using the derivatives declared beside them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from opweave.autograd import inplace, saved
from opweave.autograd.nodes import Edge, Gradients, Node, edge_of, set_history
from opweave.autograd.saved import SavedTensor
from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import AUTOGRAD, EXCLUDED_SHIFT, GRAD_MODE, MAY_REQUIRE_GRAD, Key
from opweave.core.state import changed_keys, state
from opweave.core.tensor import Tensor
from opweave.operators.declare.declaration import Derivative
from opweave.schema import SchemaKind

_UNSEEN = AUTOGRAD | Key.ADInplaceOrView.bit
_BELOW = _UNSEEN << EXCLUDED_SHIFT
_SUPPLIED = ("grad", "grads", "given_grads", "needs")
_FACTS: dict[str, Callable[[Tensor], Any]] = {
    "shape": attrgetter("_shape"),
    "dtype": attrgetter("_dtype"),
    "strides": Tensor.stride,
    "offset": Tensor.storage_offset,
}


def below_autograd() -> changed_keys:
    """Inside, operators are neither recorded nor tracked as views and writes."""
    return changed_keys(exclude=_UNSEEN)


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


class _Plan:
    """What to save and run, given where the edges are of each argument that needs a gradient."""

    def __init__(self, formulas: Sequence[Formula], slots: Mapping[int, int | slice]) -> None:
        used = [each for each in formulas if not slots.keys().isdisjoint(each.positions)]
        self.steps = [(each, [slots.get(at) for at in each.positions]) for each in used]
        self.facts = list({k: v for each in used for k, v in each.facts.items()}.items())
        self.arguments = list({k: v for each in used for k, v in each.arguments.items()}.items())
        self.results = list({k: v for each in used for k, v in each.results.items()}.items())


class OperatorBackward(Node):
    """The backward step of one operator call. Each operator has a subclass, for its name."""

    # Tensor arguments that may be numbers. These count as saved tensors, as they do in PyTorch.
    _numbers: frozenset[str]
    _plan: _Plan
    _has_tensors = False
    saved: dict[str, Any] | None

    def save_arguments(self, plan: _Plan, args: Sequence[Any], overwritten: Tensor | None) -> None:
        self._plan = plan
        self.saved = values = {}
        for name, (position, field) in plan.facts:
            values[name] = _fact(args[position], field)
        for name, position in plan.arguments:
            value = args[position]
            if isinstance(value, Tensor):
                value = SavedTensor(value.clone() if value is overwritten else value, self)
                self._has_tensors = True
            elif type(value) is list:
                value = self._kept(value)
            elif name in self._numbers:
                self._has_tensors = True
            values[name] = value

    def save_results(self, results: Sequence[Any]) -> None:
        assert self.saved is not None
        for name, index in self._plan.results:
            self.saved[name] = self._kept(results[index])

    def _kept(self, value: Any) -> Any:
        if tensors_in((value,)):
            self._has_tensors = True
        return saved.save(value, self)

    def _backward(self, grads: Gradients, needs: Sequence[bool]) -> Gradients:
        if (values := self.saved) is None:
            raise saved.freed_error(self)
        found: list[Any] = [None] * len(needs)
        for formula, slots in self._plan.steps:
            wanted = []
            for slot in slots:
                if isinstance(slot, slice):
                    wanted.append(any(needs[slot]))
                else:
                    wanted.append(slot is not None and needs[slot])
            if True not in wanted:
                continue
            given = []
            for name in formula.parameters:
                if name in values:
                    given.append(saved.restore(values[name], self))
                else:
                    given.append(grads[0] if name == "grad" else self._supply(name, grads, wanted))
            made = formula.rule(*given)
            for slot, value in zip(slots, made if len(slots) > 1 else (made,), strict=True):
                if slot is not None and value is not None:
                    found[slot] = value
        return found

    def _supply(self, name: str, grads: Gradients, needs: Sequence[bool]) -> Any:
        if name != "grads":
            return tuple(needs) if name == "needs" else grads
        device = next(each for each in grads if each is not None).device
        return [
            aten.zeros(result[0], dtype=result[1], device=device)
            if grad is None and result
            else grad
            for grad, result in zip(grads, self._results, strict=True)
        ]

    def _release(self) -> None:
        if self._has_tensors:
            self.saved = None


def _edges_with_lists(
    args: Sequence[Any], positions: Sequence[int]
) -> tuple[list[Edge], dict[int, int | slice]]:
    """The edges, and for each argument that needs a gradient, its edge or those of its list."""
    edges: list[Edge] = []
    slots: dict[int, int | slice] = {}
    for position in positions:
        value, start = args[position], len(edges)
        edges += map(edge_of, value if type(value) is list else [value])
        if any(node is not None for node, _ in edges[start:]):
            slots[position] = slice(start, len(edges)) if type(value) is list else start
    return edges, slots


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


def _refuse_out(op: OpOverload, below: Kernel) -> Kernel:  # noqa: ARG001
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

    has_lists = any(op._schema.arguments[each].type.is_list_like() for each in positions)
    plans: dict[int, _Plan] = {}  # by a bit for each argument that needs a gradient

    def linked(args: Sequence[Any]) -> tuple[list[Edge], _Plan | None]:
        if has_lists:
            edges, slots = _edges_with_lists(args, positions)
            return edges, _Plan(formulas, slots) if slots else None
        edges, pattern = [], 0
        for position in positions:
            edges.append(edge := edge_of(args[position]))
            pattern += pattern + (edge[0] is not None)
        if pattern and pattern not in plans:
            plans[pattern] = _Plan(formulas, _edges_with_lists(args, positions)[1])
        return edges, plans.get(pattern)

    def kernel(*args: Any) -> Any:
        if in_place:
            if not any(each.requires_grad for each in tensors_in([args[i] for i in positions])):
                return below(*args)
            if args[0]._dtype.kind not in "fc":
                with below_autograd():
                    return below(*args)
            inplace.check_may_write(args[0])
        edges, plan = linked(args)
        if plan is None:
            return below(*args)
        node = node_class(tuple(edges))
        node.save_arguments(plan, args, args[0] if in_place else None)
        # As `with below_autograd()`, which would cost a tenth of a small call.
        keys = state.keys
        state.keys = keys | _BELOW
        try:
            result = below(*args)
        finally:
            state.keys = state.keys & ~_BELOW | keys & _BELOW
        results = result if type(result) is tuple else (result,)
        if changes_data:
            inplace.rebase_history(result, node)
        else:
            outputs = result if type(result) is list else results if all_results else results[:1]
            node._results = [None] * len(outputs)
            for index, output in enumerate(outputs):
                if isinstance(output, Tensor) and output._dtype.kind in "fc":
                    set_history(output, node, index)
        if plan.results:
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
