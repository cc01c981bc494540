"""`export`: a model and example inputs to an `ExportedProgram`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opweave.autograd import no_grad
from opweave.export import probing
from opweave.export.decompositions import Expansion
from opweave.export.dynamic_shapes import Dim, for_leaves
from opweave.export.program import ExportedProgram
from opweave.export.tracing import Example, trace_model
from opweave.nn.modules.module import Module


def export(
    mod: Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    strict: bool = False,
) -> ExportedProgram:
    """Trace `mod(*args, **kwargs)` into one graph without writes.

    `dynamic_shapes` mirrors the arguments, by position or by name, with `{axis: Dim}` for each
    tensor whose sizes may vary. Inputs that are not tensors are fixed. `strict` changes nothing.
    """
    if not isinstance(mod, Module):
        raise ValueError(f"export needs an nn.Module, not {type(mod).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    kwargs = kwargs or {}
    entries = for_leaves(mod, args, kwargs, dynamic_shapes)
    trace = trace_model(mod, Example.of(mod, args, kwargs), entries, Expansion())

    def run(leaves: list[Any]) -> list[Any]:
        with no_grad():
            return trace.user_outputs(trace.graph_module(*trace.state(), *leaves))

    if not any(each.is_meta for each in trace.state()):
        for guard, bindings in probing.violations(trace, mod, run):
            # `module()` checks the guards that remain, but a `Dim` has promised its whole range.
            axes = (trace.sizes.sources[symbol] for symbol in guard.expr.free_symbols)
            if any(isinstance(axis.request, Dim) for axis in axes):
                raise probing.refuse(guard, bindings)
            trace.violations.append((guard, bindings))
    return ExportedProgram(trace)
