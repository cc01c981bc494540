"""Running a graph one node at a time, for its values or to build another graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opweave.fx._symbolic_trace import Tracer
from opweave.fx.graph import Graph
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Argument, Node, Target, fetch, map_arg
from opweave.fx.proxy import Proxy
from opweave.nn.modules.module import Module

Args = Sequence[Any]
Kwargs = Mapping[str, Any]


class Interpreter:
    """Runs a graph. Override `run_node`, or the method named after a kind of node."""

    def __init__(
        self, module: Module, garbage_collect_values: bool = True, graph: Graph | None = None
    ) -> None:
        self.module = module
        self.graph: Graph = module.graph if graph is None else graph
        self.garbage_collect_values = garbage_collect_values
        self.env: dict[Node, Any] = {}
        self.args_iter: Iterator[Any] = iter(())

    def run(
        self,
        *args: Any,
        initial_env: dict[Node, Any] | None = None,
        enable_io_processing: bool = True,
    ) -> Any:
        """The graph's result. Nodes in `initial_env` take their values from it."""
        self.env = {} if initial_env is None else initial_env
        self.args_iter = iter(self.graph.process_inputs(*args) if enable_io_processing else args)
        last_use = {used: node for node in self.graph.nodes for used in node.all_input_nodes}
        for node in self.graph.nodes:
            if node not in self.env:
                try:
                    self.env[node] = self.run_node(node)
                except Exception as error:
                    error.add_note(f"While executing {node.format_node()}")
                    raise
            if node.op == "output":
                result = self.env[node]
                return self.graph.process_outputs(result) if enable_io_processing else result
            if self.garbage_collect_values:
                for used in node.all_input_nodes:
                    if last_use.get(used) is node:
                        del self.env[used]
        return None

    def run_node(self, n: Node) -> Any:
        return getattr(self, n.op)(n.target, *self.fetch_args_kwargs_from_env(n))

    def placeholder(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        if target.startswith("*"):
            return {} if target.startswith("**") else tuple(self.args_iter)
        for value in self.args_iter:
            return value
        if not args:
            raise RuntimeError(f"no value was given for the parameter {target!r}")
        return args[0]

    def get_attr(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return self.fetch_attr(target)

    def call_function(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return target(*args, **kwargs)

    def call_method(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return getattr(args[0], target)(*args[1:], **kwargs)

    def call_module(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return self.fetch_attr(target)(*args, **kwargs)

    def output(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return args[0]

    def fetch_attr(self, target: str) -> Any:
        return fetch(self.module, target)

    def fetch_args_kwargs_from_env(self, n: Node) -> tuple[Args, Kwargs]:
        return self.map_nodes_to_values((n.args, n.kwargs), n)

    def map_nodes_to_values(self, args: Argument, n: Node) -> Argument:
        def value_of(used: Node) -> Any:
            if used not in self.env:
                raise RuntimeError(f"{n} uses {used}, which has no value: check with graph.lint()")
            return self.env[used]

        return map_arg(args, value_of)


class Transformer(Interpreter):
    """An interpreter whose values are proxies: what its methods do becomes a new module."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.tracer = Tracer()
        self.tracer._set_root(module)
        self.new_graph = self.tracer.graph = Graph()
        self.new_graph.trees = self.graph.trees

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if n.op == "placeholder" and isinstance(result, Proxy):
            result.node.meta.update(n.meta)
        return result

    def placeholder(self, target: Target, args: Args, kwargs: Kwargs) -> Proxy:
        return self.tracer.proxy(self.new_graph.placeholder(target, None, *args))

    def get_attr(self, target: Target, args: Args, kwargs: Kwargs) -> Proxy:
        return self.tracer.create_proxy("get_attr", target, args, kwargs)

    def call_function(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return self.tracer.create_proxy("call_function", target, args, kwargs)

    def call_method(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return self.tracer.create_proxy("call_method", target, args, kwargs)

    def call_module(self, target: Target, args: Args, kwargs: Kwargs) -> Any:
        return self.tracer.create_proxy("call_module", target, args, kwargs)

    def transform(self) -> GraphModule:
        result = self.run(enable_io_processing=False)
        self.new_graph.output(self.tracer.create_arg(result))
        return GraphModule(self.module, self.new_graph)
