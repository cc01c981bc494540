"""`Repeats`: records a call that is like an earlier one without working out its result again.

A model's layers make the same calls on tensors of the same sizes. What such a call asks of the
sizes has been asked, and what it gives is known, so only its node is new.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from opweave.core import devices, dtypes
from opweave.core.dispatch.arguments import split_arguments, tensors_in
from opweave.core.dispatch.modes import TorchDispatchMode, stack_for
from opweave.core.dispatch.overload import OpOverload
from opweave.core.keys import Key
from opweave.core.state import is_grad_enabled, state
from opweave.core.symbolic import ShapeEnv, SymInt
from opweave.fake.tensor import FakeTensor, fake_of
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.naming import name_for

_OPTIONS = dtypes.dtype, devices.device, devices.layout, devices.memory_format
_PLAIN = frozenset((type(None), bool, int, float, str, *_OPTIONS))


class _Unique(Exception):
    """A result may depend on more than the description of an argument."""


def _described(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind is FakeTensor:
        known, needs_grad = getattr(value._storage, "known", None), value.requires_grad
        if (known is not None and known._nbytes) or (needs_grad and is_grad_enabled()):
            raise _Unique
        sizes = (*value._shape, None, *(value._strides or ()), value._offset)
        terms = [each.node.original if type(each) is SymInt else each for each in sizes]
        return value._dtype, value._keys, needs_grad, known is None, *terms
    if kind in _PLAIN:
        return kind, value
    if kind is SymInt:
        return value.node.original
    if kind is tuple or kind is list:
        return tuple([_described(each) for each in value])
    raise _Unique


class Repeats:
    """The calls of one trace that became a single node, each with its result."""

    def __init__(self, recorder: TorchDispatchMode, tracer: PythonKeyTracer, env: ShapeEnv) -> None:
        self._tracer, self._env = tracer, env
        self._modes, self._expected = stack_for(Key.PreDispatch).modes, [recorder]
        self._results: dict[Hashable, tuple[FakeTensor, str]] = {}

    def call(self, op: OpOverload, args: Sequence[Any]) -> Any:
        try:
            key = op, self._circumstances(op), _described(args)
        except _Unique:
            return op.call(args)
        if (earlier := self._results.get(key)) is None:
            result = op.call(args)
            if self._circumstances(op) == key[1] and self._is_one_node(op, args, result):
                model = fake_of(result, result.fake_mode, result._keys)
                model._storage, model._keys = None, result._keys
                self._results[key] = model, name_for(op.overloadpacket)
            return result
        model, name = earlier
        result = fake_of(model, model.fake_mode, model._keys)
        result._keys = model._keys
        if op.is_view:
            result._storage = args[0].untyped_storage()
        node = self._tracer.create_node("call_function", op, *self._arguments(op, args), name)
        self._tracer.track_tensor(result, node)
        return result

    def _circumstances(self, op: OpOverload) -> Hashable:
        """All else that decides a result. A new fact may simplify it, and a new size is its own."""
        is_watched = self._modes != self._expected or state.keys & Key.Python.bit
        if is_watched or state.interpreters or state.dual_level or op.written or not op.declaration:
            raise _Unique
        env = self._env
        known = len(env.guards), len(env.runtime_asserts), len(env.symbols)
        defaults = dtypes.get_default_dtype(), state.default_device
        return known, defaults, state.keys, state.fresh_keys, *state.flags.items()

    def _arguments(self, op: OpOverload, args: Sequence[Any]) -> tuple[Any, Any]:
        positional, keywords = split_arguments(op._schema, args)
        return self._tracer.create_arg(positional), keywords and self._tracer.create_arg(keywords)

    def _is_one_node(self, op: OpOverload, args: Sequence[Any], result: Any) -> bool:
        """Whether a call was recorded as it was made, and gave a new tensor of unknown values."""
        if type(result) is not FakeTensor or result.requires_grad:
            return False
        operands, storage = tensors_in(args), result.untyped_storage()
        if storage.known is not None or any(each is result for each in operands):
            return False
        shared = [each._storage is storage for each in operands]
        if not (shared[0] if op.is_view else not any(shared)):
            return False
        node = self._tracer.create_arg(result)
        return node.target is op and (node.args, node.kwargs) == self._arguments(op, args)
