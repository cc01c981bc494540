"""Traces the functions of a control-flow operator into graphs that capture nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from opweave.autograd.function import function_call
from opweave.control_flow import ControlFlow
from opweave.core import pytree
from opweave.core.dispatch.arguments import map_tensors
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.interpreters import TRANSFORMED, Interpreter, Wrapper, may_need_grad
from opweave.core.dispatch.overload import OpOverload
from opweave.core.geometry import Shape
from opweave.core.keys import AUTOGRAD, Key, bits
from opweave.core.state import changed_keys, state
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor, meta_tensor
from opweave.fake import FakeTensorMode
from opweave.fake.tensor import fake_of
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.experimental.selections import check_selections
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Node


def _key(value: Any) -> Any:
    return value.node.original if isinstance(value, Symbolic) else id(value)


class _BranchTracer(PythonKeyTracer):
    """Makes an input of whatever its function captures."""

    def __init__(self, fake_mode: FakeTensorMode, captured: dict[Any, Any]) -> None:
        super().__init__(fake_mode)
        self.captured = captured
        self.lifted: dict[Any, Node] = {}
        self.versions: list[tuple[Tensor, int]] = []

    def add_input(self, value: Any, name: str) -> Node:
        if isinstance(value, Tensor):
            self.versions.append((value, value._version))
        return super().add_input(value, name)

    def from_outside(self, value: Any) -> Node:
        if (key := _key(value)) not in self.lifted:
            self.captured[key] = value
            self.lifted[key] = self.add_input(value, "captured")
        return self.lifted[key]

    def finish(self) -> GraphModule:
        """The module, which takes what any of the operator's functions captured, in one order."""
        inputs = [self.from_outside(value) for value in list(self.captured.values())]
        first_call = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in inputs:
            first_call.prepend(node)
        return GraphModule(self.root, self.graph)


class _StandIns(Interpreter):
    """Swaps fakes for the captured wrappers of the transforms that were set aside."""

    transform = TransformType.Torch

    def __init__(self, like: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._like = like
        self._fakes: dict[int, Tensor] = {}
        self.wrappers: dict[int, Tensor] = {}

    def unwrap(self, tensor: Any) -> Tensor:
        if isinstance(tensor, Wrapper) and id(tensor) not in self._fakes:
            fake = self._fakes[id(tensor)] = self._like(tensor)
            self.wrappers[id(fake)] = tensor
        return self._fakes.get(id(tensor), tensor)

    def process(self, op: OpOverload, args: Sequence[Any]) -> Any:
        with self.lower():
            return op.call(map_tensors(self.unwrap, args))

    def process_higher_order(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self.unwrap, (args, kwargs))
        with self.lower():
            return args[0].apply(*args[1:]) if op is function_call else op(*args, **kwargs)


@contextmanager
def afresh(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Set the thread's transforms and dispatch modes aside, and let fakes take real operands."""
    outer = state.interpreters, state.mode_stacks, fake_mode.allow_non_fake_inputs
    state.interpreters, state.mode_stacks, fake_mode.allow_non_fake_inputs = [], {}, True
    try:
        with changed_keys(
            drop=TRANSFORMED | bits(Key.Python, Key.PreDispatch),
            admit=AUTOGRAD | Key.ADInplaceOrView.bit,
        ):
            yield
    finally:
        state.interpreters, state.mode_stacks, fake_mode.allow_non_fake_inputs = outer


def close(
    op: ControlFlow,
    args: Sequence[Any],
    fake_mode: FakeTensorMode,
    record: Callable[[PythonKeyTracer], Any],
) -> list[Any]:
    """`args` with a module for each function, and what those captured added to the last.

    `record(tracer)` gives the mode to trace under.
    """

    def like(value: Any, shape: Shape | None = None) -> Any:
        if not isinstance(value, Tensor):
            return value
        layout = value._strides if shape is None else None
        model = meta_tensor(tuple(value._shape if shape is None else shape), value._dtype, layout)
        fake = fake_of(model, fake_mode, value._keys)
        return fake.requires_grad_(may_need_grad(value) and not fake.is_inference())

    captured: dict[Any, Any] = {}
    tracers, results, closed = [], [], list(args)
    is_transformed = bool(state.interpreters)
    inlines_functions = is_transformed and state.interpreters[-1].inlines_functions
    with afresh(fake_mode), fake_mode:
        examples, stand_ins = op.examples(like, *args), _StandIns(like)
        stand_ins.inlines_functions = inlines_functions
        for place in op.functions:
            tracers.append(tracer := _BranchTracer(fake_mode, captured))
            for index, example in enumerate(examples):
                tracer.add_input(example, f"arg{index}")
            with record(tracer), stand_ins if is_transformed else nullcontext():
                result = args[place](*examples)
            if any(tensor._version != version for tensor, version in tracer.versions):
                raise RuntimeError(
                    f"a function given to {op} writes to a tensor from outside it: clone it first"
                )
            results.append(pytree.tree_map_only(Tensor, stand_ins.unwrap, result))
            tracer.graph.output(tracer.create_arg(results[-1]))
            check_selections(tracer.graph)
        op.check(examples, results, *args)
    for place, tracer in zip(op.functions, tracers, strict=True):
        closed[place] = tracer.finish()
    closed[-1] = (*args[-1], *(stand_ins.wrappers.get(id(v), v) for v in captured.values()))
    return closed
