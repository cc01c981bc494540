"""`scan`: a loop along a dimension that carries a state and stacks its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from opweave.control_flow import base
from opweave.control_flow.base import Body, ControlFlow, Flat, Structure
from opweave.core.dispatch.arguments import is_inexact
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import expect_true
from opweave.func.batched import VmapInterpreter

_ROLES = "scan's init and the carry that combine_fn returns"


def _split(values: Flat, *counts: int) -> list[tuple[Any, ...]]:
    """Groups of the given lengths, and then the rest."""
    remaining = iter(values)
    return [*(tuple(islice(remaining, count)) for count in counts), tuple(remaining)]


def _step(combine_fn: Body, carry: Flat, row: Flat, extra: Flat) -> list[tuple[Any, ...]]:
    results = combine_fn(*(each.contiguous() for each in (*carry, *row)), *extra)
    base.check_tensors(results, "the results of combine_fn")
    base.check_alike(carry, results[: len(carry)], _ROLES)
    return _split(results, len(carry))


class ScanOp(ControlFlow):
    """`scan(combine_fn, init, xs, additional_inputs)`, along the first dimension."""

    functions = (0,)

    def run(self, *args: Any) -> Flat:
        combine_fn, carry, xs, extra = args
        length, has_data = xs[0].shape[0], all(map(base.has_data, xs))
        if not has_data or length == 0:
            # One step on a made-up row gives the shapes.
            row = tuple(each.sum(0).to(each.dtype) for each in xs)
            carry = carry if has_data else tuple(map(base.blurred, carry))
            stepped, ys = _step(combine_fn, carry, [*map(base.blurred, row)], extra)
            stacks = (base.blurred(y).expand(length, *y.shape).contiguous() for y in ys)
            return (*(carry if has_data else map(base.blurred, stepped)), *stacks)
        outputs = []
        for row in zip(*(each.unbind() for each in xs), strict=True):
            carry, ys = _step(combine_fn, carry, row, extra)
            outputs.append(ys)
        return (*carry, *(aten.stack(list(column)) for column in zip(*outputs, strict=True)))

    def examples(self, like: Callable[..., Any], *args: Any) -> Flat:
        _, init, xs, extra = args
        rows = (like(each, each.shape[1:]) for each in xs)
        return [*(like(each, each.shape) for each in init), *rows, *map(like, extra)]

    def check(self, examples: Flat, results: Sequence[Flat], *args: Any) -> None:
        count = len(args[1])
        base.check_tensors(results[0], "the results of combine_fn")
        base.check_alike(examples[:count], results[0][:count], _ROLES)

    def backward(self, grads: Flat, *args: Any) -> Flat:
        """Runs the loop again for the carry at each step, and then once more from its end."""
        combine_fn, init, xs, extra = args
        count, inputs = len(init), len(init) + len(xs)
        carried, scanned, shared = (sum(map(is_inexact, each)) for each in (init, xs, extra))

        def keep_carries(*values: Any) -> Flat:
            return (*combine_fn(*values)[:count], *values[:count])

        def step_back(*values: Any) -> Flat:
            seeds, totals, row, outputs, rest = _split(
                values, carried, shared, inputs, len(grads) - carried
            )
            found = base.pull_back(combine_fn, (*row, *rest), (*seeds, *outputs))
            of_carry, of_row, of_extra = _split(found, carried, scanned)
            return (*of_carry, *map(aten.add, totals, of_extra), *of_row)

        history = self.invoke(keep_carries, init, xs, extra)[count:]
        start = (*grads[:carried], *map(aten.zeros_like, filter(is_inexact, extra)))
        rows = tuple(each.flip(0) for each in (*history, *xs, *grads[carried:]))
        of_init, of_extra, of_xs = _split(
            self.invoke(step_back, start, rows, extra), carried, shared
        )
        return (*of_init, *(each.flip(0) for each in of_xs), *of_extra)

    def batched(self, level: VmapInterpreter, *args: Any) -> Flat:
        combine_fn, init, xs, extra = args
        with level.lower():
            results = self(
                base.mapped(level, combine_fn, len(init) + len(xs), extra),
                tuple(map(level.stacked, init)),
                tuple(level.stacked(each).transpose(0, 1) for each in xs),
                tuple(map(level.unwrap, extra)),
            )
            carry, ys = _split(results, len(init))
            return tuple(map(level.wrap, (*carry, *(each.transpose(0, 1) for each in ys))))


scan_op = ScanOp("scan")


def scan(combine_fn: Body, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    """Run `carry, y = combine_fn(carry, x)` for each slice `x` of `xs` along `dim`.

    Returns the last carry, and each `y` stacked along the first dimension in the order of `xs`.
    """
    if not callable(combine_fn):
        raise RuntimeError(f"combine_fn must be callable, not {type(combine_fn).__name__}")
    carry, row, output = Structure(_ROLES), Structure("xs"), Structure("the outputs of combine_fn")
    base.check_tensors(start := carry.flatten(init), "init")
    base.check_tensors(columns := row.flatten(xs), "xs")
    if not columns or not all(-each.ndim <= dim < each.ndim for each in columns):
        raise RuntimeError(f"xs must be one or more tensors that have a dimension {dim}")
    lengths = [each.shape[dim] for each in columns]
    if not all(expect_true(each == lengths[0]) for each in lengths):
        raise RuntimeError(f"xs must have one length along dimension {dim}, not {lengths}")

    def combine(*values: Any) -> Flat:
        state, x = _split(values, len(start))
        result = combine_fn(carry.unflatten(state), row.unflatten(x))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise RuntimeError("combine_fn must return a pair: the next carry and an output")
        return (*carry.flatten(result[0]), *output.flatten(result[1]))

    def ordered(tensors: Flat) -> tuple[Any, ...]:
        return tuple(each.flip(0) if reverse else each for each in tensors)

    columns = ordered([each.movedim(dim, 0) if dim else each for each in columns])
    last, ys = _split(scan_op.invoke(combine, start, columns, ()), len(start))
    return carry.unflatten(last), output.unflatten(ordered(ys))
