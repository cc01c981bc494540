"""How each transform treats an `autograd.Function`."""

from __future__ import annotations

from typing import Any

from opweave.autograd.function import (
    Function,
    FunctionBackward,
    FunctionCtx,
    backward_class,
    function_call,
)
from opweave.autograd.grad_mode import no_grad
from opweave.core.dispatch.arguments import map_tensors
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.func.batched import VmapInterpreter
from opweave.func.functionalization import FunctionalizeInterpreter
from opweave.func.mapping import VmapInfo, call_vmap_rule, vmap
from opweave.func.reverse import GradInterpreter, vjp


@function_call.py_impl(TransformType.Grad)
def _(level: GradInterpreter, function: type[Function], *given: Any) -> Any:
    args = map_tensors(level.lift, given)
    has_jvp = level.for_jvp and function.jvp is not Function.jvp
    ctx = (_transposed_jvp(function, args) if has_jvp else function._backward_cls)(args)
    with level.lower(), level.outer_mode():
        result = function.apply(*map_tensors(level.unwrap, args))
    # An argument that comes back, written or not, must come back as itself.
    own = {id(level.unwrap(each)): each for each in args if isinstance(each, Tensor)}
    result = map_tensors(lambda y: own[id(y)] if id(y) in own else level.wrap(y), result)
    with no_grad():
        function.setup_context(ctx, args, result)
    if has_jvp:
        ctx._to_save = ctx._for_forward
    return ctx.attach(args, result)


def _transposed_jvp(function: type[Function], args: Any) -> type[FunctionBackward]:
    """The node whose backward step, once transposed again, is the `jvp` of `function`."""
    tensors = {i: (x._shape, x._dtype) for i, x in enumerate(args) if isinstance(x, Tensor)}
    places, count = [i for i in tensors if tensors[i][1].kind in "fc"], len(args)

    def backward(ctx: Any, *grads: Any) -> Any:
        model = next(each for each in grads if each is not None)
        zeros = {i: aten.zeros(s, dtype=d, device=model.device) for i, (s, d) in tensors.items()}
        used: list[int] = []

        def pushed(*tangents: Tensor) -> list[Tensor]:
            given = zeros | dict(zip(places, tangents, strict=True))
            found = function.jvp(ctx, *map(given.get, range(count)))
            listed = found if isinstance(found, tuple) else (found,)
            pairs = enumerate(zip(listed, grads, ctx._results, strict=True))
            used.extend(i for i, parts in pairs if all(each is not None for each in parts))
            return [listed[i] for i in used]

        _, pullback = vjp(pushed, *(zeros[i] for i in places))
        found = dict(zip(places, pullback([grads[i] for i in used]), strict=True))
        return tuple(map(found.get, range(count)))

    return backward_class(function.__name__, backward)


@function_call.py_impl(TransformType.Vmap)
def _(level: VmapInterpreter, function: type[Function], *args: Any) -> Any:
    def rule(info: VmapInfo, in_dims: Any, *values: Any) -> Any:
        if function.generate_vmap_rule:
            return _mapped(function, info, in_dims).apply(*values), 0
        if function.vmap is Function.vmap:
            raise RuntimeError(
                f"to be used with vmap, {function.__name__} must define a vmap staticmethod or set "
                "generate_vmap_rule = True"
            )
        return function.vmap(info, in_dims, *values)

    return call_vmap_rule(level, rule, function.apply, *args)


@function_call.py_functionalize_impl
def _(ctx: FunctionalizeInterpreter, function: type[Function], *args: Any) -> Any:
    values = ctx.unwrap_tensors(args)
    with ctx.redispatch_to_next():
        versions = [(each, each._version) for each in values if isinstance(each, Tensor)]
        result = function.apply(*values)
    if any(tensor._version != version for tensor, version in versions):
        raise NotImplementedError(f"functionalize can't follow the writes of {function.__name__}")
    return ctx.wrap_tensors(result)


def _given(found: Any) -> dict[int, Tensor]:
    listed = found if isinstance(found, tuple) else (found,)
    return {index: each for index, each in enumerate(listed) if each is not None}


def _mapped(function: type[Function], info: VmapInfo, in_dims: tuple[Any, ...]) -> type[Function]:
    """`function` for a whole batch, with its forward and backward each under `vmap`."""

    def example_backward(inputs: Any, output: Any, grads: Any) -> dict[int, Tensor]:
        ctx = FunctionCtx()
        ctx.needs_input_grad = tuple(
            isinstance(x, Tensor) and x.is_floating_point() for x in inputs
        )
        function.setup_context(ctx, inputs, output)
        return _given(function.backward(ctx, *grads))

    def example_jvp(inputs: Any, output: Any, tangents: Any) -> dict[int, Tensor]:
        ctx = FunctionCtx()
        function.setup_context(ctx, inputs, output)
        ctx._to_save = ctx._for_forward
        return _given(function.jvp(ctx, *tangents))

    def restored(ctx: Any) -> tuple[tuple[Any, ...], Any]:
        kept, count = ctx.saved_tensors, len(ctx.constants)
        inputs = tuple(c if x is None else x for x, c in zip(kept, ctx.constants, strict=False))
        return inputs, kept[count:] if ctx.has_many else kept[count]

    def mapped_jvp(ctx: Any, *tangents: Any) -> Any:
        forward = vmap(example_jvp, (in_dims, 0, in_dims), randomness=info.randomness)
        return tuple(map(forward(*restored(ctx), tangents).get, range(len(ctx._results))))

    class Mapped(Function):
        generate_vmap_rule = True
        jvp = staticmethod(Function.jvp if function.jvp is Function.jvp else mapped_jvp)

        @staticmethod
        def forward(*args: Any) -> Any:
            return vmap(function.forward, in_dims, randomness=info.randomness)(*args)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.constants = [None if isinstance(each, Tensor) else each for each in inputs]
            ctx.has_many = isinstance(output, tuple)
            tensors = (each if isinstance(each, Tensor) else None for each in inputs)
            ctx.save_for_backward(*tensors, *(output if ctx.has_many else (output,)))
            ctx.save_for_forward(*ctx._to_save)

        @staticmethod
        def vjp(ctx: Any, *grads: Any) -> Any:
            backward = vmap(example_backward, (in_dims, 0, 0), randomness=info.randomness)
            found = backward(*restored(ctx), grads)
            # Autograd sums the gradient of an argument that was not mapped over the batch.
            return tuple(map(found.get, range(len(ctx.constants))))

    return Mapped
