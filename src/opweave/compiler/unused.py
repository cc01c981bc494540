"""The operators that must run though nothing uses their values, since their data can be wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core.dispatch.overload import OpOverload
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor
from opweave.fx import Node
from opweave.operators.declare.pointwise import Pointwise
from opweave.operators.declare.view import View

_CHECKS_FLOATS = ("linalg", "_linalg", "cholesky", "hist", "binary_cross_entropy")
_CHECKS_INTEGERS = ("div", "floor_divide", "_trunc_divide", "remainder", "fmod")
_TAKES_ONLY_A_SHAPE = ("sym_", "new_", "empty_like", "full_like")


def _name(node: Node) -> str:
    return node.target._opname if isinstance(node.target, OpOverload) else ""


def may_raise(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    declaration, name = getattr(node.target, "declaration", None), _name(node)
    if node.target.is_view or isinstance(declaration, View) or name.startswith("sym_"):
        return False
    operands = [each.meta.get("val") for each in node.all_input_nodes]
    if isinstance(declaration, Pointwise):
        if declaration.checks and any(isinstance(each, Symbolic) for each in operands):
            return True
        return name in _CHECKS_INTEGERS and node.meta["val"]._dtype.kind in "iu"
    if declaration is None or name.startswith(_CHECKS_FLOATS):
        return True
    has_indices = any(isinstance(x, Tensor) and x._dtype.kind in "iub" for x in operands)
    return has_indices and not name.startswith(_TAKES_ONLY_A_SHAPE)


def unused_checks(nodes: Sequence[Node], results: Sequence[Any]) -> list[Node]:
    """Those of `nodes` that may raise, and whose values lead to no result or effect."""
    read, found = {each for each in results if isinstance(each, Node)}, list[Node]()
    for node in reversed(nodes):
        if node not in read and not node.is_impure():
            if not may_raise(node):
                continue
            found.append(node)
        read.update(node.all_input_nodes[_name(node).startswith(_TAKES_ONLY_A_SHAPE) :])
    return found
