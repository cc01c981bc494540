"""The default backend of `compile`: from a graph to a callable that runs it natively."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.compiler.aot import aot_graph
from opweave.fx import GraphModule


def compile_graph(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A callable like `gm`. Its `kernels` describe the steps that it runs."""
    return aot_graph(gm, example_inputs, lambda graph, inputs: graph)
