"""`x[i]` with a tensor `i` is a view. A trace, which has no value for `i`, makes it a copy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.fx import Node


def _storage(node: Node) -> Any:
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, Tensor) else None


def _is_selection(node: Node) -> bool:
    if node.target is not aten.index.Tensor:
        return False
    indices: Any = node.args[1]
    return not any(each.meta["val"].ndim for each in indices if each is not None)


def copies_would_show(
    nodes: Sequence[Node], results: Collection[Node], written_by: Callable[[Node], list[Node]]
) -> bool:
    """Whether a write, in the graph or after it, could tell such a copy from the view."""
    if not (selections := [(t, node) for t, node in enumerate(nodes) if _is_selection(node)]):
        return False
    last_write = {_storage(x): t for t, node in enumerate(nodes) for x in written_by(node)}
    returned = set(map(_storage, results))
    seen = returned | {_storage(node) for node in nodes if node.op in ("placeholder", "get_attr")}
    origins: dict[Any, Any] = {}
    for time, node in selections:
        copy, source = _storage(node), _storage(node.all_input_nodes[0])
        origin = origins[copy] = origins.get(source, source)
        if max(last_write.get(copy, -1), last_write.get(origin, -1)) > time:
            return True
        if copy in returned:
            if origin in seen:
                return True
            seen.add(origin)
    return False
