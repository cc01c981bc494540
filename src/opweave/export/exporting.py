"""`export`: a model and example inputs to an `ExportedProgram`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opweave.export.decompositions import Expansion
from opweave.export.dynamic_shapes import dynamic_axes, for_leaves, is_unnamed
from opweave.export.exploring import explore
from opweave.export.program import ExportedProgram
from opweave.export.tracing import Example, Subject
from opweave.nn.modules.module import Module


def export(
    mod: Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    strict: bool = False,  # noqa: ARG001  # changes no result
) -> ExportedProgram:
    """Trace `mod(*args, **kwargs)` into one graph without writes.

    `dynamic_shapes` mirrors the arguments, by position or by name, with `{axis: Dim}` for each
    tensor whose sizes may vary. Inputs that are not tensors are fixed. The program is the same
    with or without `strict`.
    """
    if not isinstance(mod, Module):
        raise ValueError(f"export needs an nn.Module, not {type(mod).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of example inputs, not {type(args).__name__}")
    example = Example.of(mod, args, kwargs := kwargs or {})
    axes = dynamic_axes(
        example.leaves, example.names, for_leaves(mod, args, kwargs, dynamic_shapes)
    )
    return ExportedProgram(explore(Subject.of(mod, example, Expansion()), axes, is_unnamed))
