"""Replaces calls with native kernels. What has no rule is left to Python."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from opweave.compiler import loops
from opweave.compiler.ir import Buffer, Call, Function, Ref
from opweave.compiler.lowering import (
    attention,
    convolution,
    indexing,
    products,
    rows,
    spatial,
    spatial_backward,
    sums,
    training,
)
from opweave.compiler.lowering.rules import Prelude
from opweave.operators.declare.pointwise import Pointwise

_FAMILIES = (
    attention,
    convolution,
    indexing,
    products,
    rows,
    spatial,
    spatial_backward,
    sums,
    training,
)
_RULES = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}


def _lowered(call: Call, needed: Container[Buffer]) -> Any:
    op = call.target
    if not (call.is_builtin and call.is_pure) or call.is_steady:
        return None
    name = op.name().removeprefix("aten::")
    for each in (*call.reads, *call.writes):
        if not isinstance(each, Ref) or not loops.is_native(each):
            return None
        if not each.numel and (name != "cat" or each is call.results):
            return None
    if isinstance(op.declaration, Pointwise):
        return loops.pointwise(call)
    if name in loops.RULES and (found := loops.RULES[name](call.results, *call.bound)):
        return found
    before = Prelude(needed)
    launch = _RULES[name](before, call.results, *call.bound) if name in _RULES else None
    return launch and [*before, launch]


def lower(function: Function) -> None:
    needed = function.uses()
    function.body = [item for call in function.body for item in _lowered(call, needed) or [call]]
    function.drop_dead_code()  # such as what only gave `full_like` its shape
