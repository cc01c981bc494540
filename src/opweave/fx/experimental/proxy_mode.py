"""`ProxyTorchDispatchMode`: runs each operator, and adds its call to a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

from opweave.autograd.saved import saved_tensors_hooks
from opweave.control_flow import ControlFlow, cond_op, scan_op, while_loop_op
from opweave.control_flow.base import active_tracer
from opweave.core import pytree
from opweave.core.dispatch.arguments import map_tensors, tensors_in, tensors_in_tree
from opweave.core.dispatch.modes import ModeKey, TorchDispatchMode
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload, TorchBindOpOverload
from opweave.core.dispatch.script_objects import FakeScriptObject, ScriptObject, fake_object
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import AUTOCAST, Key, effective
from opweave.core.state import changed_keys, is_grad_enabled, state
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor
from opweave.fake import unset_fake_temporarily
from opweave.fx.experimental import subgraphs
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.naming import name_for
from opweave.fx.node import has_side_effect
from opweave.operators.declare import Spec

TRACING_MODES = ("real", "fake", "symbolic")
Decompositions = Mapping[Any, Callable[..., Any]]


@has_side_effect
def call_script_method(obj: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """How a graph calls a method of a script object, whose state makes every call matter."""
    return getattr(obj, method)(*args, **kwargs)


class ProxyTorchDispatchMode(TorchDispatchMode):
    """Inside `with`, operator calls become nodes of the tracer's graph.

    With `pre_dispatch` they are seen before autograd, with composites whole.
    """

    _mode_key = ModeKey.PROXY

    def __init__(
        self,
        tracer: PythonKeyTracer,
        tracing_mode: str,
        pre_dispatch: bool = False,
        *,
        decomposition_table: Decompositions | None = None,
        _error_on_data_dependent_ops: bool = True,
    ) -> None:
        if tracing_mode not in TRACING_MODES:
            raise AssertionError(f"tracing_mode is one of {TRACING_MODES}, not {tracing_mode!r}")
        super().__init__(Key.PreDispatch if pre_dispatch else None)
        self.tracer, self.tracing_mode, self.pre_dispatch = tracer, tracing_mode, pre_dispatch
        self.decomposition_table = decomposition_table or {}
        self._watches_data = tracing_mode == "real" and _error_on_data_dependent_ops
        # With real tensors: the storages whose values are the same whenever the graph runs.
        self._constant: WeakSet[UntypedStorage] = WeakSet()
        self._fake_objects: dict[int, FakeScriptObject] = {}
        self._had_grad, self._autocast = is_grad_enabled(), effective(state.keys) & AUTOCAST

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if types and not all(
            self.tracer.is_tracked(each)
            for each in tensors_in_tree((args, kwargs))
            if type(each) in types
        ):
            return NotImplemented  # the subclass calls operators on what it holds
        if (result := self._decomposed(func, args, kwargs)) is not NotImplemented:
            return result
        if func is aten.lift_fresh.default and not self.tracer.is_tracked(args[0]):
            return self._literal(args[0])
        if isinstance(func, TorchBindOpOverload) and self.tracing_mode != "real":
            args, kwargs = pytree.tree_map_only(ScriptObject, self.faked, (args, kwargs))
        if self.pre_dispatch and effective(state.keys) & AUTOCAST != self._autocast:
            raise NotImplementedError("a pre-dispatch graph can't switch autocast on or off")
        is_constant = self._watches_data and self._is_constant(func, args, kwargs)
        result = self._record(func, args, kwargs, partial(self._run, func, args, kwargs))
        if self._watches_data:
            self._note_constancy(func, args, kwargs, result, is_constant)
        if self.pre_dispatch and self._had_grad and not is_grad_enabled():
            self._cut_gradient(func, args, kwargs, result)
        return result

    def _run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not (self.pre_dispatch and is_grad_enabled()) or state.saved_tensor_hooks:
            return op(*args, **kwargs)

        def note(tensor: Tensor) -> Tensor:
            self.tracer.saved_inside.add(tensor.untyped_storage())
            return tensor

        with saved_tensors_hooks(note, lambda same: same):
            return op(*args, **kwargs)

    def _decomposed(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = NotImplemented
        if rule := self.decomposition_table.get(op):
            with self:
                result = rule(*args, **kwargs)
        if result is NotImplemented and op._can_decompose() and Key.CPU not in op.kernels:
            gives_tensors = any(each.type.is_tensor_like() for each in op._schema.returns)
            if not (self.pre_dispatch and gives_tensors):
                with self:
                    result = op.decompose(*args, **kwargs)
        return result

    def _record(self, target: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        tracer = self.tracer
        node_args, node_kwargs = tracer.create_arg(tuple(args)), tracer.create_arg(kwargs)
        result = run()
        name = name_for(getattr(target, "overloadpacket", target))
        tracer.track(
            result, tracer.create_node("call_function", target, node_args, node_kwargs, name)
        )
        return result

    def _literal(self, tensor: Tensor) -> Tensor:
        """Record what `tensor(...)` made. Each run gets a copy, since it may be written to."""
        kept = Spec(tensor._shape, tensor._dtype).realize(tensor._array.copy())
        source = self.tracer.add_constant(kept)
        result = aten.lift_fresh.default(tensor)
        self.tracer.track(result, self.tracer.graph.call_function(aten.clone.default, (source,)))
        self._constant.add(result.untyped_storage())
        return result

    def _is_constant(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        operands = tensors_in_tree((args, kwargs))
        is_constant = all(each.untyped_storage() in self._constant for each in operands)
        if not is_constant and Tag.data_dependent_output in op.tags and op._schema.returns:
            raise RuntimeError(
                f"{op} would fix a value from the example's data in the graph: use "
                "tracing_mode='symbolic' to record it, or torch.cond to branch on it"
            )
        is_pure = op.declaration is not None and Tag.nondeterministic_seeded not in op.tags
        return is_constant and is_pure

    def _note_constancy(
        self, op: OpOverload, args: Any, kwargs: Any, result: Any, is_constant: bool
    ) -> None:
        bound = op._forms.bind(args, kwargs) if op.written else ()
        for tensor in (*tensors_in_tree(result), *tensors_in([bound[i] for i in op.written])):
            (self._constant.add if is_constant else self._constant.discard)(
                tensor.untyped_storage()
            )

    def _cut_gradient(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        """The graph has no grad mode, so what was computed under `no_grad` is detached."""
        operands = tensors_in_tree((args, kwargs))
        if not op.written and any(each.requires_grad for each in operands):
            for tensor in tensors_in_tree(result):
                if not any(tensor is each for each in operands):
                    self._record(aten.detach.default, (tensor,), {}, lambda same=tensor: same)  # type: ignore[misc]

    def faked(self, real: ScriptObject) -> FakeScriptObject:
        """The one stand-in for a script object, with methods whose calls are recorded."""
        if id(real) not in self._fake_objects:
            convert = partial(self.tracer.fake_mode.from_tensor, static_shapes=True)
            with changed_keys(exclude=Key.Python.bit), unset_fake_temporarily():
                fake = fake_object(real, partial(map_tensors, convert))
            for name, method in list(vars(fake).items()):
                if name not in ("wrapped_obj", "real_obj") and callable(method):
                    setattr(fake, name, partial(self._call_method, fake, name, method))
            self._fake_objects[id(real)] = fake
        return self._fake_objects[id(real)]

    def _call_method(
        self, fake: FakeScriptObject, name: str, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # An operator's fake rule may call it too, and then the operator is what gets recorded.
        if active_tracer() is self:
            with changed_keys(exclude=Key.Python.bit):
                run = partial(method, *args, **kwargs)
                return self._record(call_script_method, (fake, name, *args), kwargs, run)
        return method(*args, **kwargs)

    def close(self, op: ControlFlow, args: Sequence[Any], *, pre_dispatch: bool) -> list[Any]:
        """The arguments of a control-flow operator, with its functions traced into modules."""
        table = self.decomposition_table if pre_dispatch == self.pre_dispatch else None

        def record(tracer: PythonKeyTracer) -> ProxyTorchDispatchMode:
            return ProxyTorchDispatchMode(tracer, "fake", pre_dispatch, decomposition_table=table)

        return subgraphs.close(op, args, self.tracer.fake_mode, record)

    def _control_flow(self, op: ControlFlow, names: Sequence[str], args: Sequence[Any]) -> Any:
        closed = self.close(op, args, pre_dispatch=self.pre_dispatch)
        for place, name in zip(op.functions, names, strict=True):
            self.tracer.path_of(closed[place], f"{name}_graph_")
        return self._record(op, closed, {}, partial(op, *closed))


def _add_rule(op: ControlFlow, *names: str) -> None:
    op.py_impl(ProxyTorchDispatchMode)(lambda mode, *args: mode._control_flow(op, names, args))


_add_rule(cond_op, "true", "false")
_add_rule(while_loop_op, "while_loop_cond", "while_loop_body")
_add_rule(scan_op, "scan_combine")
