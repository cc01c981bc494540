"""Runs the graphs of a trace so that the caller sees what eager calls would have done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.autograd.function import Function
from opweave.compiler.ir import UnsupportedGraphError, span
from opweave.compiler.program import below_autograd
from opweave.compiler.sizes import Sizes
from opweave.compiler.tracing import Output, Pass, Trace
from opweave.core.dispatch.namespaces import aten
from opweave.core.keys import GRAD_MODE
from opweave.core.state import is_grad_enabled, set_included
from opweave.core.tensor import Tensor
from opweave.native.locks import cached_property

# Gives a callable for a graph at given sizes, and for inputs like the given ones.
Specialise = Callable[[Pass, Sizes, Sequence[Any]], Callable[..., Any]]


class CompiledFunction(Function):
    """A whole graph as one step of autograd."""

    @staticmethod
    def forward(ctx: Any, runner: Runner, *args: Any) -> Any:
        trace, values = runner.trace, runner.forward(*args)
        count = trace.result_count + len(trace.written)
        results, saved = tuple(values[:count]), values[count:]
        ctx.runner, ctx.objects = runner, [None if isinstance(x, Tensor) else x for x in saved]
        ctx.layouts = [(results[i]._shape, results[i]._dtype) for i in trace.differentiable]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in saved])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[i] for i in runner.constant_results])
        return results

    @staticmethod
    def vjp(ctx: Any, *grads: Any) -> Any:
        if is_grad_enabled():
            raise RuntimeError(
                "a compiled graph can't be differentiated twice: call it without compile to use "
                "create_graph=True"
            )
        runner, trace = ctx.runner, ctx.runner.trace
        pairs = zip(ctx.saved_tensors, ctx.objects, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        given = [grads[position] for position in trace.differentiable]
        seeds = [
            aten.zeros(shape, dtype=dtype, device="cpu") if grad is None else grad.contiguous()
            for grad, (shape, dtype) in zip(given, ctx.layouts, strict=True)
        ]
        found: list[Any] = [None] * len(trace.inputs)
        gradients = runner.backward(*saved, *seeds)
        for position, gradient, sources in zip(
            trace.trained, gradients, trace.sources, strict=True
        ):
            if not sources or any(given[each] is not None for each in sources):
                found[position] = gradient
        return None, *found


class Runner:
    """A trace at one set of sizes."""

    def __init__(
        self, trace: Trace, sizes: Sizes, specialise: Specialise, args: Sequence[Any]
    ) -> None:
        self.trace, self._sizes, self._specialise = trace, sizes, specialise
        self.forward = specialise(trace.forward, sizes, args)
        self._backward: Callable[..., Any] | None = None
        self._outputs = [self._maker(output) for output in trace.outputs]
        self._extents = [
            (i, span(x._shape, x.stride()) * x._dtype.itemsize)
            for i, x in enumerate(args)
            if isinstance(x, Tensor) and x.numel()
        ]

    @cached_property
    def constant_results(self) -> list[int]:
        count = self.trace.result_count + len(self.trace.written)
        return sorted({*range(count)} - {*self.trace.differentiable})

    @property
    def kernels(self) -> list[str]:
        return [*getattr(self.forward, "kernels", ()), *getattr(self._backward, "kernels", ())]

    def backward(self, *args: Any) -> Any:
        assert self.trace.backward is not None
        with below_autograd():
            if self._backward is None:
                self._backward = self._specialise(self.trace.backward, self._sizes, args)
            # Hooks may have given the saved tensors other layouts.
            return getattr(self._backward, "checked", self._backward)(*args)

    def _maker(self, output: Output) -> Callable[[Sequence[Any], Sequence[Any]], Any]:
        is_input, position, window = output
        if window is None:
            return lambda args, results: (args if is_input else results)[position]
        shown, source = window
        try:
            layout = self._sizes.layout(shown)
            distance = self._sizes(shown._offset) - self._sizes(source._offset)
        except KeyError:
            raise UnsupportedGraphError("an output is a view that depends on data") from None
        detaches = shown._base is None or (source.requires_grad and not shown.requires_grad)

        def view(args: Sequence[Any], results: Sequence[Any]) -> Any:
            base = (args if is_input else results)[position]
            offset = base._offset + distance
            return (base.detach() if detaches else base).as_strided(*layout, offset)

        return view

    def writes_to_shared_memory(self, args: Sequence[Any]) -> bool:
        """Whether an input that is written to may overlap another, which the trace can't know."""
        written, reach, written_reach = set(self.trace.written), 0, 0
        for start, size, position in sorted((args[i].data_ptr(), n, i) for i, n in self._extents):
            if start < (reach if position in written else written_reach):
                return True
            reach = max(reach, start + size)
            if position in written:
                written_reach = max(written_reach, start + size)
        return False

    def __call__(self, *args: Any) -> Any:
        trace = self.trace
        if trace.differentiable:
            results = CompiledFunction.apply(self, *args)
        else:
            results = self.forward(*args)
        if trace.written:
            with below_autograd():
                for position, value in zip(
                    trace.written, results[trace.result_count :], strict=True
                ):
                    args[position].copy_(value)
        leaves = [make(args, results) for make in self._outputs]
        if trace.grad_mode is not None:
            set_included(GRAD_MODE, trace.grad_mode)
        return trace.structure.unflatten(leaves)
