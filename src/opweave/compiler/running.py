"""Runs the graphs of a trace so that the caller sees what eager calls would have done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.autograd.function import Function
from opweave.autograd.saved import freed_error
from opweave.capture.script import Script, listed
from opweave.compiler.ir import UnsupportedGraphError, span
from opweave.compiler.plans import Plan, Plans, Specialise
from opweave.compiler.program import below_autograd
from opweave.compiler.relays import Visit, hang_from_relays
from opweave.compiler.replaying import Repeatability, Replay
from opweave.compiler.seeds import without_seeds
from opweave.compiler.sizes import Sizes
from opweave.compiler.tracing import Trace
from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.keys import GRAD_MODE
from opweave.core.state import is_grad_enabled, set_included
from opweave.core.symbolic import Symbol, Symbolic
from opweave.core.tensor import Tensor, note_write
from opweave.kernels.placing import overlap_kernel
from opweave.native.locks import cached_property

_Values = tuple[Any, ...]  # those of a trace's symbols in one call


class CompiledFunction(Function):
    """A whole graph as one step of autograd."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Runner, _Values, Plan], *args: Any) -> Any:
        runner, ctx.sizes, (program, numbers) = call
        ctx._held = Replay(runner.repeatability, args)
        trace, values = runner.trace, program(*args, *numbers)
        count = trace.result_count + len(trace.written)
        results, saved = tuple(values[:count]), values[count + trace.check_count :]
        ctx.runner, ctx.objects = runner, [None if isinstance(x, Tensor) else x for x in saved]
        ctx.layouts = [(results[i]._shape, results[i]._dtype) for i in trace.differentiable]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in saved])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[i] for i in runner.constant_results])
        return results

    @staticmethod
    def vjp(ctx: Any, *grads: Any) -> Any:
        runner, trace = ctx.runner, ctx.runner.trace
        given = [grads[position] for position in trace.differentiable]
        pairs = zip(ctx.saved_tensors, ctx.objects, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        completed = Visit.of(ctx).completed if trace.tiers else ()
        if is_grad_enabled() or completed:
            if ctx._held is None:
                raise freed_error(ctx)
            gradients = ctx._held.gradients(ctx, grads)
        else:
            seeds = [
                aten.zeros(shape, dtype=dtype, device="cpu") if grad is None else grad.contiguous()
                for grad, (shape, dtype) in zip(given, ctx.layouts, strict=True)
            ]
            absent = tuple([position for position, grad in enumerate(given) if grad is None])
            gradients = runner.backward(absent, ctx.sizes, [*saved, *seeds])
        found: list[Any] = [None] * len(trace.inputs)
        for position, gradient, sources in zip(
            trace.trained, gradients, trace.sources, strict=True
        ):
            if completed or not sources or any(given[each] is not None for each in sources):
                found[position] = gradient
        return None, *found


def is_symbolic(value: Any) -> bool:
    numbers = (*value._shape, *(value._strides or ())) if isinstance(value, Tensor) else (value,)
    return any(isinstance(each, Symbolic) for each in numbers)


def _extent(value: Any) -> int:
    if not isinstance(value, Tensor):
        return 0
    return span(value._shape, value.stride()) * value._dtype.itemsize


class Runner:
    """A trace, at any sizes that it is valid for. `sizes` has bound its symbols once."""

    def __init__(
        self, trace: Trace, sizes: Sizes, specialise: Specialise, args: Sequence[Any]
    ) -> None:
        self.trace, self._symbols = trace, list[Symbol](sizes.bindings)
        script = Script()
        script.lines.append(f"return {listed(sizes.sources.values())}")
        self.sizes_of: Callable[[Sequence[Any]], _Values] = script.function("sizes", "args")
        self.forward = Plans(trace.forward, self._symbols, specialise)
        self._specialise = specialise
        self._backward: dict[tuple[int, ...], Plans] = {}  # by the results that get no gradient
        self._windows: tuple[str, dict[int, Any]] = "", {}
        self._windows_at(self.sizes_of(args))
        self._written = np.array(trace.written, np.int64)
        self._extents = np.array([_extent(each) for each in args if trace.written], np.int64)
        self._resized = [i for i, x in enumerate(trace.inputs) if trace.written and is_symbolic(x)]
        # Usually the results are the outputs already.
        wanted = [(False, position, None) for position in range(trace.result_count)]
        self._is_direct = not (self._windows[1] or trace.tiers) and trace.outputs == wanted
        self._gives_tuple = trace.structure == pytree.tree_flatten((0,) * len(trace.outputs))[1]

    @cached_property
    def repeatability(self) -> Repeatability:
        return Repeatability(self.trace)

    @cached_property
    def constant_results(self) -> list[int]:
        count = self.trace.result_count + len(self.trace.written)
        return sorted({*range(count)} - {*self.trace.differentiable})

    @property
    def kernels(self) -> list[str]:
        programs = (plans.latest for plans in (self.forward, *self._backward.values()))
        return [name for each in programs for name in getattr(each, "kernels", ())]

    def backward(self, absent: tuple[int, ...], sizes: _Values, args: Sequence[Any]) -> Any:
        if (plans := self._backward.get(absent)) is None:
            graph = without_seeds(self.trace, absent)
            plans = self._backward[absent] = Plans(graph, self._symbols, self._specialise)
        program, numbers = plans.find(sizes) or plans.make(sizes, args)
        with below_autograd():
            # Hooks may have given the saved tensors other layouts.
            return getattr(program, "checked", program)(*args, *numbers)

    def _windows_at(self, values: _Values) -> dict[int, Any]:
        """How to make each output that is a view: its layout, distance, and whether to detach."""
        if (known := self._windows)[0] == repr(values):
            return known[1]
        sizes, found = Sizes(dict(zip(self._symbols, values, strict=True))), {}
        for position, output in enumerate(self.trace.outputs):
            if output.window is not None:
                shown, source = output.window
                try:
                    place = sizes.layout(shown), sizes(shown._offset) - sizes(source._offset)
                except KeyError:
                    reason = "an output is a view that depends on data"
                    raise UnsupportedGraphError(reason) from None
                detaches = shown._base is None or (source.requires_grad and not shown.requires_grad)
                found[position] = *place, detaches
        self._windows = repr(values), found
        return found

    def _outputs(self, values: _Values, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        leaves = [(args if x.is_input else results)[x.position] for x in self.trace.outputs]
        unmade = dict(self._windows_at(values)) if self._windows[1] else {}

        def view_at(position: int) -> Any:
            if position in unmade:
                base, (layout, distance, detaches) = leaves[position], unmade.pop(position)
                offset = base._offset + distance
                if position in self.trace.parents:
                    base = view_at(self.trace.parents[position])
                leaves[position] = (base.detach() if detaches else base).as_strided(*layout, offset)
            return leaves[position]

        if tiers := self.trace.tiers:
            hang_from_relays(results[tiers[0].results[0]].grad_fn, tiers, results, view_at)
        for position in list(unmade):
            view_at(position)
        return leaves

    def cannot_write(self, args: Sequence[Any]) -> bool:
        """Whether an input that is written to is read-only or may overlap another.

        The trace can't know.
        """
        extents = self._extents.copy() if self._resized else self._extents
        for position in self._resized:
            extents[position] = _extent(args[position])
        arrays: list[Any] = [getattr(each, "_array", None) for each in args]
        if not all(arrays[position].flags.writeable for position in self.trace.written):
            return True
        return bool(overlap_kernel()(arrays, extents, self._written))

    def __call__(self, values: _Values, plan: Plan, args: Sequence[Any]) -> Any:
        trace = self.trace
        if trace.differentiable:
            results = CompiledFunction.apply((self, values, plan), *args)
        else:
            try:
                results = plan[0](*args, *plan[1])
            except BaseException:
                for position in trace.written:
                    note_write(args[position])
                raise
        if trace.written:
            with below_autograd():
                updates = zip(trace.written, results[trace.result_count :], strict=False)
                for position, value in updates:
                    if value is args[position]:
                        note_write(value)
                    else:
                        args[position].copy_(value)
        if self._is_direct:
            leaves = results[: trace.result_count]
        else:
            leaves = self._outputs(values, args, results)
        if trace.grad_mode is not None:
            set_included(GRAD_MODE, trace.grad_mode)
        return tuple(leaves) if self._gives_tuple else trace.structure.unflatten(leaves)
