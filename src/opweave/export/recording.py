"""Runs a function on fake tensors, and records it as a graph without writes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import FrameType
from typing import Any

from opweave._interrupts import scope
from opweave.control_flow import ControlFlow, cond_op, scan_op, while_loop_op
from opweave.control_flow.base import active_tracer
from opweave.core import dtypes, pytree
from opweave.core.dispatch.arguments import map_tensors
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.keys import AUTOCAST, SIGNS, Key, effective
from opweave.core.state import state
from opweave.core.symbolic import Symbolic, SymBool
from opweave.core.tensor import Tensor
from opweave.export.decompositions import Expansion, writes_statistics
from opweave.export.questions import PathEnv
from opweave.export.repeats import Repeats
from opweave.fake import FakeTensorMode, unset_fake_temporarily
from opweave.fake.layer import _remember
from opweave.fake.tensor import fake_of
from opweave.func.functionalization import FunctionalizeInterpreter
from opweave.fx.experimental import subgraphs
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.experimental.proxy_mode import ProxyTorchDispatchMode
from opweave.fx.interpreter import Interpreter
from opweave.fx.node import Node
from opweave.nn.modules.module import Module

_ORIGIN = ("location", "stack_trace", "nn_module_stack")
_RUN_NODE, _MODULE_CALL = Interpreter.run_node.__code__, Module.__call__.__code__
_ModuleStack = dict[str, tuple[str, str]]
# Whether these give a view depends on the sizes.
_COPYING_VIEWS = ("reshape", "contiguous")


@functools.cache
def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == "opweave"


class OriginTracer(PythonKeyTracer):
    """Notes for each call the user's line, and the modules that were running."""

    def __init__(self, fake_mode: FakeTensorMode, model: Any) -> None:
        super().__init__(fake_mode)
        modules = model.named_modules() if isinstance(model, Module) else ()
        self._module_paths = {id(module): path for path, module in modules}
        # For each running call of a module, so that the frames outside it are read once.
        self._stacks: dict[FrameType, _ModuleStack] = {}

    def create_node(self, kind: str, *args: Any, **kwargs: Any) -> Node:
        node = super().create_node(kind, *args, **kwargs)
        if kind == "call_function":
            node.meta.update(self._origin())
        return node

    def _origin(self) -> dict[str, Any]:
        frame: FrameType | None = sys._getframe()
        origin: dict[str, Any] = {}
        calls: list[FrameType] = []
        stack: _ModuleStack = {}
        while frame is not None:
            code = frame.f_code
            if code is _RUN_NODE and "location" in frame.f_locals["n"].meta:
                return {key: frame.f_locals["n"].meta[key] for key in _ORIGIN}
            if code is _MODULE_CALL:
                if origin and frame in self._stacks:
                    stack = self._stacks[frame]
                    break
                calls.append(frame)
            elif not origin and not _is_ours(frame.f_globals.get("__name__")):
                file, line = origin["location"] = code.co_filename, frame.f_lineno
                origin["stack_trace"] = f'File "{file}", line {line}, in {code.co_name}'
            frame = frame.f_back
        while self._stacks and next(reversed(self._stacks)) is not frame:
            self._stacks.popitem()  # a frame would keep its tensors alive
        for call in reversed(calls):
            if (path := self._module_paths.get(id(module := call.f_locals["self"]))) is not None:
                stack = stack | {path: (path, type(module).__qualname__)}
            self._stacks[call] = stack
        origin["nn_module_stack"] = stack
        return origin


class _Functionalizer(FunctionalizeInterpreter):
    """Also expands operators, and swaps the real tensors that the function holds for inputs."""

    inlines_functions = True

    def __init__(
        self,
        expansion: Expansion,
        lift: Callable[[Any], Tensor] = lambda x: x,
        repeats: Repeats | None = None,
    ) -> None:
        super().__init__(keeps_composites=True)
        self.expansion, self.lift, self.repeats = expansion, lift, repeats
        self.copies: list[tuple[Any, int]] = []
        self._default_dtype = dtypes.get_default_dtype()

    def unwrap(self, tensor: Any) -> Tensor:
        return super().unwrap(self.lift(tensor))

    def process(self, op: OpOverload, args: Sequence[Any]) -> Any:
        if dtypes.get_default_dtype() is not self._default_dtype:
            raise NotImplementedError("export can't record set_default_dtype: pass dtype= instead")
        if op is aten.lift_fresh.default and not self.owns(args[0]):
            with self.lower():
                return self.wrap(op.call(args))
        args = map_tensors(self.lift, args)
        # A view must stay one until its writes are gone, so it is expanded further down.
        result = NotImplemented if op.is_view else self.expansion.expand(op, args)
        if result is NotImplemented:
            result = super().process(op, args)
            if writes_statistics(op, args):  # the call is kept whole, which shows no write
                op.declaration.body(*args)
        if op.is_view and self.owns(result) and self.owns(args[0]):
            self._note_copy(op, args[0], result)
        return result

    def _call(self, op: OpOverload, args: Sequence[Any]) -> Any:
        return op.call(args) if self.repeats is None else self.repeats.call(op, args)

    def _note_copy(self, op: OpOverload, source: Any, result: Any) -> None:
        is_copy = result._memory is not source._memory and op._opname in _COPYING_VIEWS
        if is_copy and any(isinstance(size, Symbolic) for size in source._shape):
            self.copies += ((each._memory, each._memory.writes) for each in (source, result))

    def wrote_to_a_copy(self) -> bool:
        """Whether a write would reach another tensor at sizes, such as 1, that need no copy."""
        return any(memory.writes > writes for memory, writes in self.copies)

    def inline(self, function: Any, args: Sequence[Any], forward: Callable[[], Any]) -> Any:
        if (call := self.expansion.whole(function, args)) is None:
            return forward()
        leaves = pytree.tree_leaves(tuple(args))
        operands = self.unwrap_tensors([x for x in leaves if isinstance(x, Tensor | Symbolic)])
        recorder = active_tracer()
        mode = recorder.tracer.fake_mode
        if (described := call.describe(operands, mode.shape_env, forward)) is NotImplemented:
            return forward()
        leaves, spec = pytree.tree_flatten(described)
        fakes = tuple(fake_of(each, mode, Key.CPU.bit) for each in leaves)
        return spec.unflatten(
            self.wrap_tensors(recorder._record(call, operands, {}, lambda: fakes))
        )

    def functionalize(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def branch(*args: Any) -> Any:
            with _Functionalizer(self.expansion) as level:
                return level.unwrap_tensors(function(*level.wrap_tensors(args)))

        return branch


class _Recorder(ProxyTorchDispatchMode):
    def __init__(self, tracer: PythonKeyTracer, expansion: Expansion) -> None:
        super().__init__(tracer, "symbolic", pre_dispatch=True)
        self.expansion = expansion

    def _decomposed(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # What the functionalizer calls in place of a write has not been offered yet.
        with self:
            result = self.expansion.expand(op, op._forms.bind(args, kwargs))
        return super()._decomposed(op, args, kwargs) if result is NotImplemented else result

    def _record(self, target: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        env: Any = self.tracer.fake_mode.shape_env
        with env.steering(False):
            return super()._record(target, args, kwargs, run)

    def _run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = self.expansion.describe(op, op._forms.bind(args, kwargs))
        return super()._run(op, args, kwargs) if result is NotImplemented else result

    def close(self, op: ControlFlow, args: Sequence[Any], *, pre_dispatch: bool) -> list[Any]:
        env: Any = self.tracer.fake_mode.shape_env
        asked, is_clean = len(env.decisions), False
        try:
            closed = super().close(op, args, pre_dispatch=pre_dispatch)
            is_clean = len(env.decisions) == asked
            return closed
        finally:
            # What one branch needs of the sizes must not be asked of those that take the other.
            env.needs_branches |= isinstance(args[0], SymBool) and not is_clean

    def _control_flow(self, op: ControlFlow, names: Sequence[str], args: Sequence[Any]) -> Any:
        closed = subgraphs.close(
            op, args, self.tracer.fake_mode, lambda tracer: _Recorder(tracer, self.expansion)
        )
        for place, name in zip(op.functions, names, strict=True):
            self.tracer.path_of(closed[place], f"{name}_graph_")
        return self._record(op, closed, {}, lambda: op(*closed))


for _op in (cond_op, while_loop_op, scan_op):
    _op.py_impl(_Recorder)(_op.python_key_table[ProxyTorchDispatchMode])


@scope
def untraced() -> Iterator[None]:
    """Inside a trace, run code on real tensors and record nothing."""
    with subgraphs.afresh(state.fake_modes[-1]), unset_fake_temporarily():
        yield


class Recording:
    """One trace. Each real tensor that the traced code uses becomes an input of the graph."""

    def __init__(self, model: Any, env: PathEnv, expansion: Expansion, thawed: Set[int]) -> None:
        self.fake_mode = FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=env, static_shapes=True
        )
        self.env, self.tracer = env, OriginTracer(self.fake_mode, model)
        self._recorder = _Recorder(self.tracer, expansion)
        repeats = Repeats(self._recorder, self.tracer, env)
        self.level = _Functionalizer(expansion, self._lift, repeats)
        # By identity: the real tensor, its placeholder, and what stands for it in the trace.
        self.lifted: dict[int, tuple[Tensor, Node, Tensor]] = {}
        # Of those, the ones whose values the code may read. That excludes the `thawed` ones.
        self.frozen: set[int] = set()
        # The float copies that the code was given of quantized weights.
        self.stand_ins: list[Tensor] = []
        self._thawed, self._fakes = thawed, dict[int, Tensor]()

    def add_input(self, value: Any, name: str) -> tuple[Node, Any]:
        node = self.tracer.add_input(value, name)
        return node, self.level.wrap(value) if isinstance(value, Tensor) else value

    def add_state(self, tensor: Tensor, name: str) -> Node:
        if id(tensor) not in self.lifted:
            fake = self._fakes[id(tensor)] = self.fake_mode.from_tensor(tensor, sizes=tensor._shape)
            if self.level.expansion.freezes_state and id(tensor) not in self._thawed:
                _remember(fake, tensor)
                if fake.constant is not None:
                    self.frozen.add(id(tensor))
            self.lifted[id(tensor)] = tensor, *self.add_input(fake, name)
        return self.lifted[id(tensor)][1]

    def forget_writes(self) -> None:
        """Give the real tensors their first values again."""
        for key, (tensor, node, _) in self.lifted.items():
            self.lifted[key] = tensor, node, self.level.wrap(self._fakes[key])

    def _lift(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if tensor._array is None and not (tensor.is_meta or tensor._keys & SIGNS):
            return tensor
        if self.level.owns(tensor) or self.fake_mode.is_our_fake(tensor):
            return tensor
        self.add_state(tensor, "c_lifted_tensor")
        return self.lifted[id(tensor)][2]

    @scope
    def running(self) -> Iterator[None]:
        if effective(state.keys) & AUTOCAST:
            raise NotImplementedError("export can't record autocast: convert the model's dtype")
        before, default_dtype = (state.exporting, state.stand_ins), dtypes.get_default_dtype()
        try:
            state.exporting, state.stand_ins = True, self.stand_ins
            with self.fake_mode, self._recorder, self.level, self.env.steering(True):
                yield
        finally:
            state.exporting, state.stand_ins = before
            dtypes.set_default_dtype(default_dtype)

    def nodes_for(self, values: Any) -> Any:
        """The nodes that hold `values` now. Call it while running."""
        return pytree.tree_map(self.tracer.create_arg, self.level.unwrap_tensors(values))
