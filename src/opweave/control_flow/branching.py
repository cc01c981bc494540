"""`cond`: one of two functions, chosen by a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.control_flow import base
from opweave.control_flow.base import Body, ControlFlow, Flat, Structure
from opweave.core import dtypes, pytree
from opweave.core.dispatch.arguments import is_inexact
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import SymBool
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.fake import detect_fake_mode
from opweave.func.batched import VmapInterpreter

_ROLES = "the results of cond's branches"


def _either(pred: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`first` where `pred` holds. For fakes, a size in which the two differ depends on data."""
    pairs = list(zip(first.shape, second.shape, strict=True))
    if all(known(m == n) for m, n in pairs):
        return aten.where(pred, first, second)
    mode = detect_fake_mode((pred, first, second))
    if mode is None or mode.shape_env is None or base.active_tracer() is not None:
        base.check_alike([first], [second], _ROLES)
        return aten.where(pred, first, second)
    sizes = [m if known(m == n) else mode.unknown_size() for m, n in pairs]
    return aten.where(pred, first.sum(), second.sum()).to(first.dtype).expand(sizes).contiguous()


class CondOp(ControlFlow):
    """`cond(pred, true_fn, false_fn, operands)`"""

    functions = (1, 2)

    def run(self, *args: Any) -> Flat:
        pred, true_fn, false_fn, operands = args
        if isinstance(pred, SymBool):
            pred = aten.scalar_tensor(pred, dtype=dtypes.bool)
        elif not isinstance(pred, Tensor):
            return (true_fn if pred else false_fn)(*operands)
        if not base.has_data(pred):
            pred = pred if base.active_tracer() else base.blurred(pred)
        elif not base.active_tracer() and len(taken := base.outcomes(pred)) == 1:
            return (true_fn if True in taken else false_fn)(*operands)
        results = true_fn(*operands), false_fn(*operands)
        self.check(operands, results)
        pred = pred.reshape(()).to(dtypes.bool)
        return tuple(_either(pred, *pair) for pair in zip(*results, strict=True))

    def examples(self, like: Callable[..., Any], *args: Any) -> Flat:
        return [like(each) for each in args[-1]]

    def check(self, examples: Flat, results: Sequence[Flat], *args: Any) -> None:
        base.check_alike(results[0], results[1], _ROLES, sizes=False)

    def backward(self, grads: Flat, *args: Any) -> Flat:
        pred, true_fn, false_fn, operands = args
        count = len(operands)

        def reverse(branch: Body) -> Body:
            return lambda *values: base.pull_back(branch, values[:count], values[count:])

        found = self.invoke(pred, reverse(true_fn), reverse(false_fn), (*operands, *grads))
        return (*[None] * is_inexact(pred), *found)

    def batched(self, level: VmapInterpreter, *args: Any) -> Flat:
        pred, *branches, operands = args
        if level.owns(pred):
            return self.run(*args)
        with level.lower():
            branches = [base.mapped(level, each, 0, operands) for each in branches]
            results = self(pred, *branches, tuple(map(level.unwrap, operands)))
        return tuple(map(level.wrap, results))


cond_op = CondOp("cond")


def cond(pred: Any, true_fn: Body, false_fn: Body, operands: Sequence[Any] = ()) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, with both branches kept by a trace.

    The branches must return tensors of the same structure, dtypes and ranks, and must not write
    to tensors from outside. Where `vmap` maps `pred`, both run.
    """
    if not (callable(true_fn) and callable(false_fn)):
        raise RuntimeError("cond's branches must be callable")
    if not isinstance(operands, tuple | list):
        raise RuntimeError(f"operands must be a tuple or list, not {type(operands).__name__}")
    is_decided = isinstance(pred, SymBool) and pred.node.shape_env.decides_branches
    if isinstance(pred, bool | int | float) or (is_decided and pred.node.hint is not None):
        return (true_fn if pred else false_fn)(*operands)
    if not isinstance(pred, SymBool):
        base.check_predicate(pred, "cond's predicate")
    leaves, spec = pytree.tree_flatten(operands)
    results = Structure(_ROLES)

    def flat(branch: Body) -> Body:
        return lambda *values: results.flatten(branch(*spec.unflatten(values)))

    return results.unflatten(cond_op.invoke(pred, flat(true_fn), flat(false_fn), tuple(leaves)))
