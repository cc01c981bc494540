"""Forward-mode derivatives and whole Jacobians, from `vjp` and `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from opweave.core import pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.func.mapping import vmap
from opweave.func.reverse import ArgNums, GradInterpreter, choose_arguments, record, vjp


def _linearize(func: Callable[..., Any], primals: Any, has_aux: bool) -> tuple[Any, Any, list[Any]]:
    """The results of `func`, and the function from tangents of `primals` to theirs.

    A pullback is linear, and its own pullback is the pushforward. So one set of derivative rules
    serves both modes.
    """
    result, pullback, *aux = record(GradInterpreter(for_jvp=True), func, primals, has_aux)
    outputs, spec = pytree.tree_flatten(result)
    # An integer result has no derivative, and a real number stands in for it.
    seeds = [aten.zeros_like(y, dtype=None if y.dtype.kind in "fc" else float) for y in outputs]
    _, transposed = vjp(lambda *seeds: pullback(pytree.tree_unflatten(seeds, spec)), *seeds)

    def pushforward(tangents: Any) -> Any:
        pairs = zip(transposed(tangents), outputs, strict=True)
        return pytree.tree_unflatten([tangent.to(y.dtype) for tangent, y in pairs], spec)

    return result, pushforward, aux


def linearize(func: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[..., Any]]:
    """`func(*primals)`, and a function from tangents of `primals` to those of the result."""
    result, pushforward, _ = _linearize(func, primals, has_aux=False)
    return result, lambda *tangents: pushforward(tangents)


def jvp(
    func: Callable[..., Any],
    primals: Any,
    tangents: Any,
    *,
    strict: bool = False,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`func(*primals)`, and its derivative in the direction of `tangents`."""
    if strict:
        raise NotImplementedError("jvp does not support strict=True")
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp expects its primals as a tuple, not {type(primals).__name__}")
    result, pushforward, aux = _linearize(func, primals, has_aux)
    return result, pushforward(tangents), *aux


def _basis(model: Any) -> Any:
    """A tree like `model` with a first dimension more, along which each element is 1 in turn."""
    leaves, spec = pytree.tree_flatten(model)
    if any(each.is_complex() for each in leaves):
        raise RuntimeError("Jacobians are of real functions of real tensors, not of complex ones")
    total, blocks = sum(each.numel() for each in leaves), []
    for leaf, start in zip(leaves, _starts(leaves), strict=False):
        rows = aten.arange(total, device=leaf.device).unsqueeze(1)
        columns = aten.arange(leaf.numel(), device=leaf.device) + start
        blocks.append((rows == columns).to(leaf.dtype).view(total, *leaf.shape))
    return pytree.tree_unflatten(blocks, spec)


def _starts(leaves: Sequence[Tensor]) -> list[int]:
    return list(accumulate((each.numel() for each in leaves), initial=0))


def _blocks(stacked: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """The parts of a result mapped over `_basis`, each with its leaf's shape in front."""
    return [
        stacked.narrow(0, start, leaf.numel()).reshape((*leaf.shape, *stacked.shape[1:]))
        for leaf, start in zip(leaves, _starts(leaves), strict=False)
    ]


def _assemble(rows: Any, result: Any, primals: Any, argnums: ArgNums, aux: list[Any]) -> Any:
    """A block for each result and argument, as a tree of results that holds trees of arguments."""
    inputs = pytree.tree_structure(primals if isinstance(argnums, tuple) else primals[0])
    trees = [pytree.tree_unflatten(list(row), inputs) for row in rows]
    jacobian = pytree.tree_unflatten(trees, pytree.tree_structure(result))
    return (jacobian, *aux) if aux else jacobian


def jacrev(
    func: Callable[..., Any],
    argnums: ArgNums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `func`, row by row."""

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, primals = choose_arguments(func, argnums, args, kwargs)
        result, pullback, *aux = vjp(chosen, *primals, has_aux=has_aux)
        stacks = pytree.tree_leaves(vmap(pullback, chunk_size=chunk_size)(_basis(result)))
        columns = [_blocks(each, pytree.tree_leaves(result)) for each in stacks]
        return _assemble(zip(*columns, strict=True), result, primals, argnums, aux)

    return jacobian


def jacfwd(
    func: Callable[..., Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `func`, column by column."""
    if randomness not in ("error", "same"):
        raise NotImplementedError(f"jacfwd runs its function once: no randomness={randomness!r}")

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen, primals = choose_arguments(func, argnums, args, kwargs)
        result, pushforward, aux = _linearize(chosen, primals, has_aux)
        inputs, rows = pytree.tree_leaves(primals), []
        for stacked in pytree.tree_leaves(vmap(pushforward)(_basis(primals))):
            pairs = zip(_blocks(stacked, inputs), inputs, strict=True)
            rows.append(
                [block.permute((*range(x.ndim, block.ndim), *range(x.ndim))) for block, x in pairs]
            )
        return _assemble(rows, result, primals, argnums, aux)

    return jacobian


def hessian(func: Callable[..., Any], argnums: ArgNums = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives of `func`."""
    return jacrev(jacrev(func, argnums), argnums)
