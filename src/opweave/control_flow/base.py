"""What the control-flow operators share.

Outside a trace, each is its `run`: ordinary Python, which autograd and the transforms follow like
any other code. Inside one, its functions first become graphs that capture nothing, so a transform
can hand the whole call to the level below with its functions transformed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, Self

from opweave.autograd.function import Function
from opweave.autograd.recording import below_autograd
from opweave.core import devices, dtypes, pytree
from opweave.core.dispatch.arguments import is_inexact, tensors_in_tree
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.higher_order import HigherOrderOperator
from opweave.core.dispatch.interpreters import Wrapper
from opweave.core.dispatch.modes import ModeKey, modes_are_on, stack_for
from opweave.core.dispatch.namespaces import aten, ops
from opweave.core.keys import Key
from opweave.core.state import is_grad_enabled, state
from opweave.core.symbolic import expect_true
from opweave.core.tensor import Tensor
from opweave.func.batched import VmapInterpreter
from opweave.func.functionalization import FunctionalizeInterpreter
from opweave.func.mapping import vmap
from opweave.func.reverse import vjp

Flat = Sequence[Any]
Body = Callable[..., Any]


def active_tracer() -> Any:
    """The proxy mode that would record a call made now."""
    keys = filter(modes_are_on, (Key.PreDispatch, Key.Python))
    return next(filter(None, (stack_for(key).find(ModeKey.PROXY) for key in keys)), None)


class ControlFlow(HigherOrderOperator):
    """An operator whose functions take flat values and return a tuple of tensors.

    Its last argument is a tuple of values that every function gets last, as they are.
    """

    # Which arguments are functions.
    functions: ClassVar[tuple[int, ...]]

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.py_impl(Key.CompositeExplicitAutograd)(self._eager)
        self.py_impl(Key.Autograd)(self._autograd)
        self.py_impl(TransformType.Grad)(self._grad)
        self.py_impl(TransformType.Vmap)(self._vmap)
        self.py_functionalize_impl(self._functionalize)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _published, (self.name(),)

    def run(self, *args: Any) -> Flat:
        """The operator in Python, for tensors with or without data."""
        raise NotImplementedError

    def examples(self, like: Callable[..., Any], *args: Any) -> Flat:
        """Arguments to trace the functions with. `like(value, shape=None)` makes each."""
        raise NotImplementedError

    def check(self, examples: Flat, results: Sequence[Flat], *args: Any) -> None:
        """Refuse functions that gave these results for those examples."""
        raise NotImplementedError

    def backward(self, grads: Flat, *args: Any) -> Flat:
        """The gradients of the floating-point arguments, from those of such results."""
        raise NotImplementedError(
            f"the derivative of {self} can't be traced: use scan, or differentiate eagerly"
        )

    def batched(self, level: VmapInterpreter, *args: Any) -> Flat:
        """The results for arguments of which `level` maps some."""
        raise NotImplementedError

    def invoke(self, *args: Any) -> Flat:
        """Call the operator with functions that may capture tensors."""
        if (tracer := active_tracer()) is None:
            return self.run(*args)
        return self(*tracer.close(self, args, pre_dispatch=True))

    def _eager(self, *args: Any) -> Flat:
        # A graph was traced for results that are contiguous and share no memory.
        seen = {id(each._storage) for each in tensors_in_tree(args) if each._storage is not None}
        results = []
        for each in self.run(*args):
            is_shared = id(each.untyped_storage()) in seen or any(
                each is t for t in tensors_in_tree(args)
            )
            if is_shared or each._strides is not None or each._offset:
                each = each.clone(memory_format=devices.contiguous_format)
            seen.add(id(each.untyped_storage()))
            results.append(each)
        return tuple(results)

    def _autograd(self, *args: Any) -> Flat:
        if not (is_grad_enabled() and any(each.requires_grad for each in tensors_in_tree(args))):
            with below_autograd():
                return self(*args)
        return self._eager(*args) if active_tracer() is None else self._grad(None, *args)

    def _grad(self, level: object, *args: Any) -> Flat:
        if active_tracer() is None:
            return self.run(*args)
        leaves, spec = pytree.tree_flatten(args)
        return _Differentiated.apply(self, spec.unflatten, *leaves)

    def _vmap(self, level: VmapInterpreter, *args: Any) -> Flat:
        if active_tracer() is None:
            return self.run(*args)
        if any(map(level.owns, tensors_in_tree(args))):
            return self.batched(level, *args)
        with level.lower():
            return self(*args)

    def _functionalize(self, ctx: FunctionalizeInterpreter, *args: Any) -> Flat:
        if active_tracer() is None:
            return self.run(*args)
        values = list(ctx.unwrap_tensors(args))
        for place in self.functions:
            values[place] = ctx.functionalize(values[place])
        with ctx.redispatch_to_next():
            return ctx.wrap_tensors(self(*values))


def _published(name: str) -> ControlFlow:
    return getattr(ops.higher_order, name)


class _Differentiated(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: ControlFlow, unflatten: Body, *leaves: Any) -> Flat:
        return tuple(op(*unflatten(leaves)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Flat) -> None:
        ctx.constants = [None if isinstance(each, Tensor) else each for each in inputs]
        ctx.has_gradient = [is_inexact(each) for each in output]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))

    @staticmethod
    def vjp(ctx: Any, *grads: Any) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        op, unflatten, *leaves = (other if tensor is None else tensor for tensor, other in pairs)
        given = [each for each, has in zip(grads, ctx.has_gradient, strict=True) if has]
        found = iter(op.backward(given, *unflatten(leaves)))
        return None, None, *(next(found) if is_inexact(each) else None for each in leaves)


def pull_back(function: Body, values: Flat, grads: Flat) -> Flat:
    """The gradients of the floating-point `values`, from those of such results of `function`."""

    def on_floats(*floats: Tensor) -> Flat:
        remaining = iter(floats)
        results = function(*(next(remaining) if is_inexact(each) else each for each in values))
        return tuple(filter(is_inexact, results))

    return vjp(on_floats, *filter(is_inexact, values))[1](tuple(grads))


def mapped(level: VmapInterpreter, function: Body, leading: int, rest: Flat) -> Body:
    """`function` for the level below: its `leading` arguments are mapped, and some of the rest."""
    dims = (0,) * leading + tuple(0 if level.owns(each) else None for each in rest)
    return vmap(function, dims, randomness=level.randomness())


def has_data(tensor: Tensor) -> bool:
    while isinstance(tensor, Wrapper):
        tensor = tensor._inner
    return tensor._array is not None and not state.fake_modes


def outcomes(pred: Tensor) -> set[bool]:
    """The values that a predicate with data has: under `vmap`, perhaps both."""
    with ExitStack() as lowered:
        for level in state.interpreters[::-1]:
            lowered.enter_context(level.lower())
            pred = level.unwrap(pred)
        return set(map(bool, pred.reshape(-1).tolist()))


def blurred(tensor: Tensor) -> Tensor:
    """A fake like `tensor`, in the same autograd graph, whose value is not taken for a constant."""
    return aten.where(tensor.new_empty((), dtype=dtypes.bool), tensor, tensor)


def check_predicate(pred: Any, role: str) -> None:
    if not (isinstance(pred, Tensor) and expect_true(pred.numel() == 1)):
        found = pred.shape if isinstance(pred, Tensor) else type(pred).__name__
        raise RuntimeError(f"{role} must be a bool or a tensor of one element, not {found}")


def check_tensors(values: Flat, role: str) -> None:
    if not isinstance(values, tuple | list):
        raise RuntimeError(f"{role} must be a tuple of tensors, not {type(values).__name__}")
    for each in values:
        if not isinstance(each, Tensor):
            raise RuntimeError(f"{role} must be tensors, not {type(each).__name__}")


def check_alike(first: Flat, second: Flat, roles: str, *, sizes: bool = True) -> None:
    """Refuse two lists of tensors that differ in length, dtypes, ranks or sizes."""
    check_tensors(first, roles)
    check_tensors(second, roles)
    if len(first) != len(second):
        raise RuntimeError(f"{roles} must be as many, but are {len(first)} and {len(second)}")
    for index, (a, b) in enumerate(zip(first, second, strict=True)):
        is_alike = (a.dtype, a.ndim, a.device) == (b.dtype, b.ndim, b.device)
        if not is_alike or (
            sizes and not all(expect_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))
        ):
            raise RuntimeError(
                f"{roles} must agree, but tensor {index} is {a.dtype} {list(a.shape)} in one and "
                f"{b.dtype} {list(b.shape)} in the other"
            )


class Structure:
    """The one tree structure that several flattened values must have."""

    def __init__(self, roles: str) -> None:
        self.roles = roles
        self.spec: Any = None

    def flatten(self, tree: Any) -> tuple[Any, ...]:
        leaves, spec = pytree.tree_flatten(tree)
        if self.spec not in (None, spec):
            raise RuntimeError(f"{self.roles} must have one structure, not {self.spec} and {spec}")
        self.spec = spec
        return tuple(leaves)

    def unflatten(self, leaves: Flat) -> Any:
        return self.spec.unflatten(leaves)
