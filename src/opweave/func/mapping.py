"""`vmap`: run a function of one example on a batch of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opweave.core import pytree
from opweave.core.dispatch.interpreters import surviving
from opweave.core.dispatch.namespaces import aten
from opweave.core.generator import default_generator
from opweave.core.geometry import wrap_dim
from opweave.core.tensor import Tensor
from opweave.func.batched import VmapInterpreter


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


def _dims_for(dims: Any, spec: pytree.TreeSpec, name: str) -> list[Any]:
    flat = pytree._broadcast_to_and_flatten(dims, spec)
    if flat is None or not all(each is None or type(each) is int for each in flat):
        raise ValueError(f"vmap: {name}={dims!r} must be ints or None, in the structure {spec}")
    return flat


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    same = wrap_dim(source, tensor.ndim) == wrap_dim(destination, tensor.ndim)
    return tensor if same else tensor.movedim(source, destination)


def _batch_first(leaves: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], int]:
    moved, sizes = [], []
    for leaf, dim in zip(leaves, dims, strict=True):
        if dim is not None:
            if not isinstance(leaf, Tensor) or not -leaf.ndim <= dim < leaf.ndim:
                found = leaf.shape if isinstance(leaf, Tensor) else type(leaf).__name__
                raise ValueError(f"vmap: can't map over dimension {dim} of {found}")
            leaf = _moved(surviving(leaf), dim, 0)
            sizes.append(leaf.shape[0])
        moved.append(leaf)
    if not sizes or any(size != sizes[0] for size in sizes):
        raise ValueError(f"vmap: expected mapped dimensions of one size, but got sizes {sizes}")
    return moved, sizes[0]


def _unwrapped(level: VmapInterpreter, output: Any, dim: int | None) -> Any:
    if dim is None:
        if level.owns(output):
            raise ValueError("vmap: a result that differs between examples can't have out_dim None")
        return output
    if not isinstance(output, Tensor):
        raise ValueError(f"vmap: the function must return tensors, not {type(output).__name__}")
    return _moved(level.stacked(output), 0, dim)


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that maps `func` over dimensions `in_dims` of its positional arguments."""
    if randomness not in ("error", "same", "different"):
        raise RuntimeError(f"randomness is 'error', 'same' or 'different', not {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size must be at least 1, not {chunk_size}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, spec = pytree.tree_flatten(args)
        dims = _dims_for(in_dims, spec, "in_dims")
        leaves, size = _batch_first(leaves, dims)

        def run(start: int, length: int) -> tuple[list[Any], list[Any], pytree.TreeSpec]:
            level = VmapInterpreter(length, randomness)
            wrapped = [
                x
                if dim is None
                else level.wrap(x if length is size else x.narrow(0, start, length))
                for x, dim in zip(leaves, dims, strict=True)
            ]
            with level:
                result = func(*pytree.tree_unflatten(wrapped, spec), **kwargs)
            outputs, tree = pytree.tree_flatten(result)
            lone = isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1
            places = _dims_for(out_dims[0] if lone else out_dims, tree, "out_dims")
            return [*map(functools.partial(_unwrapped, level), outputs, places)], places, tree

        if chunk_size is None or size <= chunk_size:
            outputs, _, tree = run(0, size)
            return pytree.tree_unflatten(outputs, tree)
        seed, chunks = default_generator.get_state() if randomness == "same" else None, []
        for start in range(0, size, chunk_size):
            if seed is not None:
                default_generator.set_state(seed)
            outputs, places, tree = run(start, min(chunk_size, size - start))
            chunks.append(outputs)
        columns = zip(zip(*chunks, strict=True), places, strict=True)
        return pytree.tree_unflatten(
            [c[0] if d is None else aten.cat(c, d) for c, d in columns], tree
        )

    return mapped


def call_vmap_rule(
    level: VmapInterpreter,
    rule: Callable[..., Any],
    op: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Serve a call with a user's `rule(info, in_dims, *args)`, which returns `(out, out_dims)`."""
    in_dims = pytree.tree_map(lambda leaf: 0 if level.owns(leaf) else None, args)
    with level.lower():
        if all(each is None for each in pytree.tree_leaves(in_dims)):
            return op(*args, **kwargs)
        info = VmapInfo(level.batch_size(), level.randomness())
        returned = rule(info, in_dims, *pytree.tree_map_only(Tensor, level.unwrap, args), **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise RuntimeError("a vmap rule must return a tuple (outputs, out_dims)")
        outputs, tree = pytree.tree_flatten(returned[0])
        pairs = zip(outputs, _dims_for(returned[1], tree, "out_dims"), strict=True)
        wrapped = [
            level.wrap(_moved(y, dim, 0)) if dim is not None and isinstance(y, Tensor) else y
            for y, dim in pairs
        ]
    return pytree.tree_unflatten(wrapped, tree)
