"""Chooses the values that a backward pass computes again, instead of having them saved."""

from __future__ import annotations

from collections.abc import Sequence

from opweave.fx import Node
from opweave.operators.declare.pointwise import Pointwise

# Inside a fused loop, these cost less than storing their result and loading it again.
_CHEAP = frozenset({"add", "sub", "rsub", "mul", "neg", "relu", "eq", "ne", "lt", "le", "gt", "ge"})
_CONSTANT = frozenset({"arange", "full"})


def _name(node: Node) -> str | None:
    return node.target._opname if getattr(node.target, "declaration", None) else None


def _is_pointwise(node: Node) -> bool:
    return isinstance(getattr(node.target, "declaration", None), Pointwise)


def split_needed(forward: Sequence[Node], needed: set[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes to save, and those to compute again from them, so that all `needed` are at hand.

    Only needed memory is saved, so no new tensor must stay unchanged until the backward pass.
    """
    own = set(forward)
    aliases = {node for node in needed & own if _name(node) in ("detach", "alias")}
    known = needed | {source for node in aliases for source in node.all_input_nodes}
    again = set(aliases)
    for node in needed & own:
        readers = (user for user in node.users if user in known and user not in own)
        is_fused = _name(node) in _CHEAP and all(map(_is_pointwise, readers))
        is_free = (is_fused and aliases.isdisjoint(node.users)) or _name(node) in _CONSTANT
        if is_free and known.issuperset(node.all_input_nodes):
            again.add(node)
    return known - again, again
