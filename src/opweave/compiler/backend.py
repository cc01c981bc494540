"""The default backend of `compile`: from a graph to a callable that runs it natively."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.compiler.aot import Compiled
from opweave.compiler.attention import share_heads, use_flash_attention
from opweave.compiler.fusion import fuse
from opweave.compiler.ir import UnsupportedGraphError
from opweave.compiler.lowering import lower
from opweave.compiler.program import Program, below_autograd
from opweave.compiler.reading import read_graph
from opweave.compiler.sizes import Sizes
from opweave.compiler.tracing import Pass
from opweave.core import flags
from opweave.fx import GraphModule


def _program(graph: Pass, sizes: Sizes, inputs: Sequence[Any]) -> Callable[..., Any]:
    try:
        function = read_graph(graph, sizes)
    except UnsupportedGraphError:
        return _interpreted(graph, len(inputs))
    if flags.flash_attention.get():
        use_flash_attention(function)
    share_heads(function)
    lower(function)
    fuse(function)
    return Program(function)


def _interpreted(graph: Pass, count: int) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        with below_autograd():
            return graph.module.forward(*args[:count])

    return run


def compile_graph(gm: GraphModule, example_inputs: Sequence[Any]) -> Compiled:
    """A callable like `gm`. Its `kernels` describe the steps that it runs."""
    return Compiled(gm, example_inputs, _program)
