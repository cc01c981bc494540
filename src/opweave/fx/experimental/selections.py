"""`x[i]` with a tensor `i` is a view. A trace, which has no value for `i`, makes it a copy."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.fx.graph import Graph
from opweave.fx.node import Node, written_by


def _storage(node: Node) -> Any:
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, Tensor) else None


def _is_selection(node: Node) -> bool:
    if node.target is not aten.index.Tensor:
        return False
    indices: Any = node.args[1]
    return not any(each.meta["val"].ndim for each in indices if each is not None)


def _is_view(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view and _storage(node) is _storage(node.all_input_nodes[0])


def _origins(nodes: Sequence[Node]) -> dict[Any, Any]:
    """For the storage of each copy, the one that it stands for a part of."""
    origins: dict[Any, Any] = {}
    for node in filter(_is_selection, nodes):
        source = _storage(node.all_input_nodes[0])
        origins[_storage(node)] = origins.get(source, source)
    return origins


def _are_alike(left: Any, right: Any) -> bool:
    """Whether two arguments are the same, or the same views of the same."""
    if left is right or not (isinstance(left, Node) and isinstance(right, Node)):
        return bool(left == right)
    if not (left.target is right.target and _is_view(left) and left.args[1:] == right.args[1:]):
        return False
    return _are_alike(left.args[0], right.args[0])


def _stores_back(node: Node, write: Node) -> bool:
    """Whether the two are the steps of `x[i] += y`."""
    selection: Any = write.args[0]
    if node.target is not aten.index_put_.default or not _is_selection(selection):
        return False
    target, indices, value, *accumulates = node.args
    is_whole = value is write and not any(accumulates)
    return is_whole and indices == selection.args[1] and _are_alike(target, selection.args[0])


def writes_would_show(nodes: Sequence[Node], results: Collection[Node]) -> bool:
    """Whether a write in the graph could tell such a copy from the view."""
    if not (origins := _origins(nodes)):
        return False
    fresh: dict[Any, set[Any]] = {}  # by origin: the copies that were made since its last write
    stale: set[Any] = set()
    unstored: Node | None = None  # a write to a copy
    for node in nodes:
        if _is_view(node):
            continue
        if not stale.isdisjoint(map(_storage, node.all_input_nodes)):
            return True
        if unstored is not None and not _stores_back(node, unstored):
            return True
        unstored = None
        for storage in map(_storage, written_by(node)):
            stale |= fresh.pop(origins.get(storage, storage), set()) - {storage}
            if storage in origins:
                unstored, fresh[origins[storage]] = node, {storage}
        if _is_selection(node):
            fresh.setdefault(origins[_storage(node)], set()).add(_storage(node))
    return unstored is not None or not stale.isdisjoint(map(_storage, results))


def results_would_show(nodes: Sequence[Node], results: Collection[Node]) -> bool:
    """Whether a write after the graph could."""
    origins, returned = _origins(nodes), set(map(_storage, results))
    given = {_storage(node) for node in nodes if node.op in ("placeholder", "get_attr")}
    shown = [origins[each] for each in returned if each in origins]
    return len(set(shown) - returned - given) < len(shown)


def check_selections(graph: Graph) -> None:
    """Refuse a finished graph that would lose a write."""
    if writes_would_show(list(graph.nodes), ()):
        raise RuntimeError(
            "x[i] with a tensor i is traced as a copy, so a write to it or to x would be missed: "
            "write with x[i] = value, and clone() what is read after that"
        )
