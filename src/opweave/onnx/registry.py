"""How each operator reaches ONNX: by a lowering, by its formula, or as other operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.namespaces import OpOverloadPacket
from opweave.core.dispatch.overload import OpOverload
from opweave.core.keys import Key
from opweave.export.decompositions import Expansion
from opweave.operators.declare.primitive import Composite

Rule = TypeVar("Rule", bound=Callable[..., Any])
OPSETS = range(14, 24)


class Lowering(NamedTuple):
    function: Callable[..., Any]
    since: int
    # These two get the call's arguments with fake tensors: whether it applies, and its fake
    # results where running the operator would fix sizes.
    when: Callable[..., Any] | None = None
    results: Callable[..., Any] | None = None
    # For complex tensors: "parts" to lower each part alone, or "whole" to be given both.
    complex: str | None = None


# By an operator's name, with or without its overload. Later entries come first.
lowerings: dict[str, list[Lowering]] = {}
rewrites: dict[str, list[Callable[..., Any]]] = {}


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def lowering(*names: str, since: int = OPSETS[0], **options: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in map(_qualified, names):
            lowerings.setdefault(name, []).insert(0, Lowering(function, since, **options))
        return function

    return register


def register_lowering(op: Any, *, since: int = OPSETS[0]) -> Callable[[Rule], Rule]:
    """Decorate `function(graph, *args)`, which adds the nodes for an operator from opset `since`.

    `op` is an operator, an overload or a name such as "aten::gelu". The arguments come in the
    schema's order, with tensors as values of the graph. Later registrations win.
    """
    if isinstance(op, OpOverload):
        op = f"{op._schema.name}.{op._overloadname}"
    elif isinstance(op, OpOverloadPacket):
        op = str(op).replace(".", "::")
    if not isinstance(op, str):
        raise TypeError(f"expected an operator or its name, not {type(op).__name__}")
    if since not in OPSETS:
        raise ValueError(f"since must be from {OPSETS[0]} to {OPSETS[-1]}, not {since}")
    return lowering(op, since=since)


def rewrite(*names: str) -> Callable[[Rule], Rule]:
    """Declare an operator in terms of others, for calls that no lowering takes."""

    def register(function: Rule) -> Rule:
        for name in map(_qualified, names):
            rewrites.setdefault(name, []).append(function)
        return function

    return register


def _entries(table: dict[str, list[Any]], op: OpOverload) -> list[Any]:
    name = op._schema.name
    return [*table.get(f"{name}.{op._overloadname}", ()), *table.get(name, ())]


def find(op: OpOverload, args: Sequence[Any], opset: int) -> Lowering | None:
    for each in () if op.written else _entries(lowerings, op):
        fits = each.complex or not any(x._dtype.kind == "c" for x in tensors_in(args))
        if each.since <= opset and fits and (each.when is None or each.when(*args)):
            return each
    return None


def first_opset(op: OpOverload, args: Sequence[Any]) -> int | None:
    return next((opset for opset in OPSETS if find(op, args, opset)), None)


class OnnxExpansion(Expansion):
    """Keeps the operators that have a lowering, and expands the others as far as they go."""

    freezes_state = True

    def __init__(self, opset: int) -> None:
        super().__init__()
        self.opset = opset

    def expand(self, op: OpOverload, args: Sequence[Any]) -> Any:
        if op.written or find(op, args, self.opset):
            return NotImplemented
        for rule in _entries(rewrites, op):
            if (result := rule(*args)) is not NotImplemented:
                return result
        body = op.kernels.get(Key.CompositeImplicitAutograd)
        if body is None and isinstance(op.declaration, Composite):
            body = op.kernels.get(Key.CompositeExplicitAutograd)
        body = body or getattr(op.declaration, "decomposed", None)
        return body(*args) if callable(body) else NotImplemented

    def describe(self, op: OpOverload, args: Sequence[Any]) -> Any:
        found = find(op, args, self.opset)
        return found.results(*args) if found and found.results else NotImplemented
