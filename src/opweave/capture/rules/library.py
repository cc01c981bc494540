"""The parts of opweave that are neither operators nor ordinary Python."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from opweave.amp import autocast_mode
from opweave.autograd.function import Function
from opweave.autograd.grad_mode import no_grad
from opweave.capture import marks, values
from opweave.capture.errors import Break
from opweave.capture.rules.operations import truth
from opweave.capture.tracer import Tracer, rule
from opweave.capture.values import SYMBOLIC, is_a
from opweave.control_flow import cond, scan, while_loop
from opweave.core import pytree
from opweave.core.dispatch.namespaces import OpOverloadPacket, ops
from opweave.core.dispatch.overrides import has_torch_function
from opweave.core.symbolic import expect_true
from opweave.core.tensor import Tensor
from opweave.distributed import collectives, objects, pairs
from opweave.distributed.work import Work
from opweave.fake import FakeTensor
from opweave.fx.experimental.proxy_mode import ProxyTorchDispatchMode
from opweave.nn.base import calling
from opweave.nn.parallel import DistributedDataParallel
from opweave.operators import predicates
from opweave.profiler.labels import start_label

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(calling, f"global{name}") for name in _HOOK_TABLES]

# Communication happens in Python, between graphs.
_COMMUNICATING = [Work.wait, Work.is_completed, DistributedDataParallel._before_forward] + [
    each
    for module in (collectives, objects, pairs)
    for each in vars(module).values()
    if type(each) is FunctionType and each.__globals__ is vars(module)
]
for _function in _COMMUNICATING:
    marks.treatments[_function] = marks.Treatment.SKIP


@rule(marks.is_capturing)
def _is_capturing(tracer: Tracer) -> bool:
    return True


@rule(start_label)
def _start_label(tracer: Tracer, name: Any) -> None:
    """Fusion mixes what is inside a label with what is not, so a graph keeps none."""


@rule(predicates.is_tensor)
def _is_tensor(tracer: Tracer, obj: Any) -> bool:
    return issubclass(tracer.type_of(obj), Tensor)


@rule(has_torch_function)
def _has_torch_function(tracer: Tracer, relevant_args: Any) -> bool:
    return has_torch_function(tracer.operand(tuple(tracer.iterate(relevant_args))))


@rule(autocast_mode.clear_autocast_cache)
def _clear_autocast_cache(tracer: Tracer) -> None:
    """`set_modes` does it when the graph leaves the region."""


def _assume(tracer: Tracer, condition: Any, *message: Any, **named: Any) -> None:
    if not (expect_true(condition) if type(condition) in SYMBOLIC else truth(tracer, condition)):
        raise Break("a check fails")


rule(predicates._check, predicates._assert)(_assume)


@rule(predicates._check_with)
def _assume_or_raise(tracer: Tracer, error_type: Any, *args: Any, **kwargs: Any) -> None:
    _assume(tracer, *args, **kwargs)


@rule(type(ops).__getattr__, type(ops.aten).__getattr__, OpOverloadPacket.__getattr__)
def _operator_by_name(tracer: Tracer, owner: Any, name: str) -> Any:
    tracer.pin(owner)
    return tracer.evaluated(getattr, (owner, name), f"ops.{name}")


@rule(calling.Calling.__call__)
def _call_module(tracer: Tracer, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One guard says that a module has no hooks, where interpreting would take eight."""
    fields = tracer.fields(module)
    handle = tracer.handles.get(id(fields))
    tables = [fields.get(name, True) for name in _HOOK_TABLES]
    if (
        handle is None
        or any(tables)
        or any(id(each) in tracer.changed for each in (fields, *tables))
        or tracer.has(fields, "_compiled_call_impl")
        or not all(
            tracer.is_empty(tracer.fix(each, "a global hook table")) for each in _GLOBAL_HOOKS
        )
    ):
        return tracer.interpret(calling.Calling.__call__, (module, *args), kwargs)
    name, path, _ = handle.source
    any_hook = " or ".join(f"{name}[{table!r}]" for table in _HOOK_TABLES)
    tracer.guards.require(f"not ({any_hook})", f"{path.removesuffix('.__dict__')} has no hooks")
    return tracer.enter(tracer.attribute(module, "forward"), args, kwargs)


class _Context:
    """The `ctx` of an `autograd.Function` whose `backward` will never run."""

    def __init__(self, count: int) -> None:
        self.needs_input_grad = (False,) * count

    def save_for_backward(self, *tensors: Any) -> None:
        """Nothing will ask for them."""

    mark_non_differentiable = set_materialize_grads = save_for_forward = save_for_backward


def _forward_only(kind: Any, *args: Any) -> Any:
    with no_grad():
        if kind.setup_context is Function.setup_context:
            return kind.forward(_Context(len(args)), *args)
        result = kind.forward(*args)
        kind.setup_context(_Context(len(args)), args, result)
        return result


@rule(vars(Function)["apply"].__func__)
def _apply_function(tracer: Tracer, kind: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in args if issubclass(tracer.type_of(each), Tensor)]
    if kwargs or any(tracer.attribute(each, "requires_grad") for each in tensors):
        raise Break(f"{kind.__name__} is an autograd.Function, and may need its backward")
    result = tracer.do(_forward_only, kind, *args)
    for each in result if type(result) is tuple else (result,):
        if type(each) is FakeTensor and (tracer.original(each) or id(each) in map(id, args)):
            raise Break(f"{kind.__name__} is an autograd.Function that returns an input")
    return result


def _reachable(tracer: Tracer, roots: Any) -> set[int]:
    """The trace's own objects that these lead to."""
    found: set[int] = set()
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        is_leaf = type(value) is FakeTensor or type(value) in SYMBOLIC or values.is_constant(value)
        if not (is_leaf or id(value) in found or id(value) in tracer.handles):
            found.add(id(value))
            if type(value) is FunctionType:
                waiting += (value.__closure__, value.__defaults__, value.__kwdefaults__)
            elif type(value) in (CellType, MethodType, partial) or not hasattr(value, "__next__"):
                waiting += gc.get_referents(value)
    return found


def _control_flow(operator: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """The operator traces its functions into graphs, while the tracer interprets them."""
    recorder, where = tracer.recorder, tracer.location()

    def interpreted(function: Any) -> Callable[..., Any]:
        return lambda *values: _tree(tracer, tracer.do(function, *values))

    def converted(value: Any) -> Any:
        return interpreted(value) if tracer.do(callable, value) else _tree(tracer, value)

    given = [*map(converted, args)], {name: converted(each) for name, each in kwargs.items()}
    if operator is cond and args and type(args[0]) in (bool, int, float):
        return (
            recorder.run(operator, *given)
            if recorder.is_nested
            else _taken(tracer, *args, **kwargs)
        )
    if recorder.is_nested:
        return recorder.run(operator, *given)
    # The watcher does not see what its functions do.
    recorder.watcher.draws()
    tracer.note_hazard(where)
    recorder.start_call()
    written = [each.written for each in tracer.changed.values()], tracer.effects
    tracer.frozen, recorder.is_nested = _reachable(tracer, (args, kwargs, written)), True
    with ProxyTorchDispatchMode(recorder.nodes, "fake", pre_dispatch=True):
        result = recorder.run(operator, *given)
    tracer.frozen, recorder.is_nested = None, False
    recorder.finish_call(where)
    return result


def _taken(tracer: Tracer, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return tracer.enter(true_fn if pred else false_fn, tuple(tracer.iterate(operands)), {})


def _tree(tracer: Tracer, value: Any) -> Any:
    if is_a(value, tuple) and pytree.is_namedtuple_instance(value):
        return tuple.__new__(type(value), [_tree(tracer, each) for each in value])
    return tracer.operand(value)


for _operator in (cond, while_loop, scan):
    rule(_operator)(partial(_control_flow, _operator))
