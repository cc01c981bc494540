"""The graph IR: graphs of calls, the modules that run them, and symbolic tracing."""

from opweave.fx import node, passes
from opweave.fx._symbolic_trace import PH, Tracer, symbolic_trace, wrap
from opweave.fx.graph import Graph
from opweave.fx.graph_module import GraphModule
from opweave.fx.interpreter import Interpreter, Transformer
from opweave.fx.node import Node, has_side_effect, map_arg
from opweave.fx.proxy import Proxy

__all__ = [
    "PH",
    "Graph",
    "GraphModule",
    "Interpreter",
    "Node",
    "Proxy",
    "Tracer",
    "Transformer",
    "has_side_effect",
    "map_arg",
    "node",
    "passes",
    "symbolic_trace",
    "wrap",
]
