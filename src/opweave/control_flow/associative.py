"""Running totals under any associative function, in a logarithmic number of steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.func import vmap


def associative_scan(
    combine_fn: Callable[[Any, Any], Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    """Each slice of `xs` along `dim`, combined with all before it or, with `reverse`, after it.

    `xs` is a tree of tensors. `combine_fn(total, next)` gets trees of slices, without `dim`. Both
    modes give the same result. A trace holds the unrolled steps, so it fixes the size of `dim`.
    """
    if combine_mode not in ("pointwise", "generic"):
        raise ValueError(f"combine_mode must be 'pointwise' or 'generic', not {combine_mode!r}")
    leaves, structure = pytree.tree_flatten(xs)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise ValueError("xs must be a tree of one tensor or more")
    totals = [leaf.movedim(dim, 0) for leaf in leaves]
    length = totals[0].size(0)
    if any(each.size(0) != length for each in totals):
        raise ValueError(f"xs differ along dimension {dim}: {[each.size(0) for each in totals]}")
    totals = [each.flip(0) if reverse else each.clone() for each in totals]
    reach = 1  # Each total covers this many slices, or all that there are before it.
    while reach < length:
        earlier = pytree.tree_unflatten([each[:-reach] for each in totals], structure)
        later = pytree.tree_unflatten([each[reach:] for each in totals], structure)
        combined = pytree.tree_leaves(vmap(combine_fn)(earlier, later))
        if len(combined) != len(totals):
            raise RuntimeError(f"combine_fn gave {len(combined)} tensors, not {len(totals)}")
        totals = [aten.cat([old[:reach], new]) for old, new in zip(totals, combined, strict=True)]
        reach *= 2
    totals = [(each.flip(0) if reverse else each).movedim(0, dim) for each in totals]
    return pytree.tree_unflatten(totals, structure)
