"""`while_loop`: a body that repeats for as long as a tensor says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.control_flow import base
from opweave.control_flow.base import Body, ControlFlow, Flat, Structure
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.symbolic import SymBool
from opweave.core.tensor import Tensor
from opweave.func.batched import VmapInterpreter

_ROLES = "the carried inputs of while_loop and the results of its body"


def _predicate(value: Any) -> Tensor:
    if isinstance(value, bool | SymBool):
        return aten.scalar_tensor(value, dtype=dtypes.bool)
    base.check_predicate(value, "the result of cond_fn")
    return value.reshape(()).to(dtypes.bool)


def _step(body_fn: Body, carried: Flat, extra: Flat, only_where: Tensor | None) -> Flat:
    results = body_fn(*carried, *extra)
    base.check_alike(carried, results, _ROLES)
    if only_where is not None:
        results = [aten.where(only_where, *pair) for pair in zip(results, carried, strict=True)]
    return tuple(each.contiguous() for each in results)


class WhileLoopOp(ControlFlow):
    """`while_loop(cond_fn, body_fn, carried_inputs, additional_inputs)`"""

    functions = (0, 1)

    def run(self, *args: Any) -> Flat:
        cond_fn, body_fn, carried, extra = args
        carried = tuple(each.contiguous() for each in carried)
        while base.has_data(pred := _predicate(cond_fn(*carried, *extra))):
            if True not in (taken := base.outcomes(pred)):
                return carried
            carried = _step(body_fn, carried, extra, pred if False in taken else None)
        return _step(body_fn, carried, extra, base.blurred(pred))

    def examples(self, like: Callable[..., Any], *args: Any) -> Flat:
        return [*(like(each, each.shape) for each in args[2]), *map(like, args[3])]

    def check(self, examples: Flat, results: Sequence[Flat], *args: Any) -> None:
        if not isinstance(results[0], bool | SymBool):
            base.check_predicate(results[0], "the result of cond_fn")
        base.check_alike(examples[: len(args[2])], results[1], _ROLES)

    def batched(self, level: VmapInterpreter, *args: Any) -> Flat:
        cond_fn, body_fn, carried, extra = args
        count = len(carried)

        def goes_on(*values: Any) -> Tensor:
            return _predicate(cond_fn(*values))

        def advance(*values: Any) -> Flat:
            return _step(body_fn, values[:count], values[count:], goes_on(*values))

        with level.lower():
            ask, body = (base.mapped(level, each, count, extra) for each in (goes_on, advance))
            inputs = tuple(map(level.stacked, carried)), tuple(map(level.unwrap, extra))
            results = self(lambda *values: ask(*values).any(), body, *inputs)
        return tuple(map(level.wrap, results))


while_loop_op = WhileLoopOp("while_loop")


def while_loop(cond_fn: Body, body_fn: Body, carried_inputs: Sequence[Any]) -> Any:
    """Replace the inputs with `body_fn(*inputs)` while `cond_fn(*inputs)` holds, and return them.

    The inputs are tensors, which keep their structure, dtypes and sizes.
    """
    if not (callable(cond_fn) and callable(body_fn)):
        raise RuntimeError("cond_fn and body_fn must be callable")
    if not isinstance(carried_inputs, tuple | list):
        found = type(carried_inputs).__name__
        raise RuntimeError(f"carried_inputs must be a tuple or list, not {found}")
    carry = Structure(_ROLES)
    base.check_tensors(leaves := carry.flatten(tuple(carried_inputs)), "carried_inputs")

    def ask(*values: Any) -> Any:
        return cond_fn(*carry.unflatten(values))

    def body(*values: Any) -> Flat:
        results = body_fn(*carry.unflatten(values))
        return carry.flatten(tuple(results) if isinstance(results, list) else results)

    return carry.unflatten(while_loop_op.invoke(ask, body, leaves, ()))
