"""`Recorder`: runs operators on fakes, and keeps their calls as a graph."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Sequence
from typing import Any

from opweave.capture import modes
from opweave.capture.config import config
from opweave.capture.errors import Break, Location, is_interrupt
from opweave.capture.guards import Source
from opweave.capture.hazards import Watcher, memory_of
from opweave.core import pytree
from opweave.core.state import state
from opweave.core.symbolic import GuardOnDataDependentSymNode, ShapeEnv, Symbolic
from opweave.core.tensor import Tensor
from opweave.fake import FakeTensorMode
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Node, map_aggregate
from opweave.operators.predicates import _check

_NEEDS_DATA = "Python needs a value that depends on a tensor's data"


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return str(tensor._shape), str(tensor._strides), str(tensor._offset), id(tensor._storage)


class Recorder:
    def __init__(self, fullgraph: bool) -> None:
        # Whether numbers, and sizes, that depend on data may stay in the graph.
        self.keeps_numbers = fullgraph or config.capture_scalar_outputs
        self._keeps_sizes = fullgraph or config.capture_dynamic_output_shape_ops
        self.env = ShapeEnv()
        self.env.exact_layouts = True
        self.fake_mode = FakeTensorMode(shape_env=self.env, static_shapes=True)
        self.nodes = PythonKeyTracer(self.fake_mode)
        self.graph = self.nodes.graph
        self.watcher = Watcher()
        self.inputs: dict[Node, tuple[Source, Any]] = {}
        self._layouts: dict[int, tuple[Tensor, Any]] = {}
        self.calls = 0
        # Inside a function of a control-flow operator, whose own tracer records the operators.
        self.is_nested = False
        self.first_modes = self._modes = modes.current()
        self._checked = 0

    def add_input(self, value: Any, source: Source, example: Any) -> None:
        name = re.sub(r"[^0-9A-Za-z]+", "_", source.path).strip("_")[-60:]
        node = self.nodes.add_input(value, name if name[:1].isalpha() else f"input_{name}")
        node.meta["source"] = source.path
        self.inputs[node] = source, example
        if isinstance(value, Tensor):
            node.meta["static"] = source.is_state or type(example) is not Tensor
            self._layouts[id(value)] = value, _layout(value)

    def _argument(self, value: Any) -> Any:
        return self.nodes.create_arg(value) if isinstance(value, Tensor | Symbolic) else value

    def _switch_modes(self, wanted: modes.Modes) -> None:
        if wanted != self._modes:
            self.graph.call_function(modes.set_modes, wanted).meta["val"] = None
            self._modes = wanted

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Call a function on fakes. Its errors are for the real call to raise."""
        outer, state.capturing = state.capturing, True
        try:
            with self.fake_mode:
                return function(*args, **kwargs)
        except GuardOnDataDependentSymNode:
            raise Break(_NEEDS_DATA) from None
        except Exception as error:
            if is_interrupt(error):
                raise
            name = getattr(function, "__name__", type(function).__name__)
            raise Break(f"{name} raised {type(error).__name__}: {error}") from error
        finally:
            state.capturing = outer

    def call(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        where: Location,
        method: str | None = None,
    ) -> Any:
        if self.is_nested:
            return self.run(function, args, kwargs)
        acts, symbols = self.watcher.acts, len(self.env.symbols)
        with self.watcher:
            result = self.run(function, args, kwargs)
        reads_data = len(self.env.symbols) > symbols
        gives_tensors = isinstance(result, Tensor) or any(
            isinstance(each, Tensor) for each in pytree.tree_iter(result)
        )
        if reads_data and not (self._keeps_sizes if gives_tensors else self.keeps_numbers):
            raise Break(_NEEDS_DATA)
        while self.watcher.reshaped:
            given = self._layouts.get(self.watcher.reshaped.pop())
            if given and _layout(given[0]) != given[1]:
                raise Break("an operator changes the sizes or strides of an input")
        if gives_tensors or reads_data or self.watcher.acts > acts:
            self._switch_modes(modes.current())
            arguments = map_aggregate((tuple(args), kwargs), self._argument)
            op = "call_function" if method is None else "call_method"
            self.nodes.track(result, self.graph.create_node(op, method or function, *arguments))
            self.finish_call(where)
        return result

    def start_call(self) -> None:
        self._switch_modes(modes.current())

    def finish_call(self, where: Location) -> None:
        """Check what was assumed about data, and give the new nodes their line."""
        self.calls += 1
        self._check_assumptions()
        node = self.graph._root.prev
        while node is not self.graph._root and "location" not in node.meta:
            node.meta["location"], node = where, node.prev

    def _check_assumptions(self) -> None:
        for assumed in self.env.runtime_asserts[self._checked :]:
            # Unsimplified, since the trace now takes it for true.
            condition = self.nodes.sizes._compute(assumed.expr, self.env)
            condition.meta["val"] = True
            self.watcher.hazards += 1
            self.graph.call_function(_check, (condition,)).meta["val"] = None
        self._checked = len(self.env.runtime_asserts)

    def written_inputs(self) -> list[Node]:
        return [
            node
            for node in self.inputs
            if isinstance(value := node.meta["val"], Tensor)
            and memory_of(value) in self.watcher.written
        ]

    def finish(self, outputs: Sequence[Any], where: Location) -> GraphModule:
        """The module, which leaves the thread's modes as it finds them."""
        self._check_assumptions()
        self._switch_modes(self.first_modes)
        self.graph.output(tuple(map(self._argument, outputs))).meta["val"] = tuple(
            map(self.nodes.described, outputs)
        )
        for node in [each for each in self.inputs if not each.users]:
            self.graph.erase_node(node)
            del self.inputs[node]
        for node in reversed(self.graph.nodes):
            first_user = next(iter(node.users), None)
            known = first_user.meta["location"] if first_user else where
            if node.op == "placeholder":
                node.meta["location"] = known
            filename, line, function = node.meta.setdefault("location", known)
            text = linecache.getline(filename, line).strip()
            node.meta["stack_trace"] = f'File "{filename}", line {line}, in {function}\n    {text}'
        module = GraphModule(self.nodes.root, self.graph)
        module.shape_env = self.env
        return module
