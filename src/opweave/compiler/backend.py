"""The default backend of `compile`: from a graph to a callable that runs it natively."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from opweave.capture.config import config
from opweave.capture.faults import report_fault
from opweave.compiler.aot import Compiled
from opweave.compiler.attention import share_heads, use_flash_attention
from opweave.compiler.folding import fold_into_weights
from opweave.compiler.fusion import fuse
from opweave.compiler.hoisting import hoist, mark_steady
from opweave.compiler.ir import Function, UnsupportedGraphError, buffer_of
from opweave.compiler.layouts import choose_layouts
from opweave.compiler.lowering import lower
from opweave.compiler.overwriting import overwrite
from opweave.compiler.placement import drop_copies
from opweave.compiler.plans import plan_later
from opweave.compiler.preparation import Prepared, is_watchable
from opweave.compiler.program import Program, below_autograd
from opweave.compiler.reading import read_graph
from opweave.compiler.sizes import Sizes
from opweave.compiler.spreading import spread_rows
from opweave.compiler.tracing import Pass
from opweave.compiler.updating import update_in_place
from opweave.core import flags
from opweave.core.dispatch.arguments import keys_of, tensors_in_tree
from opweave.core.keys import SIGNS
from opweave.fx import GraphModule


def _optimised(function: Function, updates: Mapping[int, int]) -> Function:
    mark_steady(function)
    if flags.flash_attention.get():
        use_flash_attention(function)
    share_heads(function)
    function.drop_dead_code()
    fold_into_weights(function)
    choose_layouts(function)
    overwrite(function, updates)
    lower(function)
    drop_copies(function)
    fuse(function)
    spread_rows(function)
    return function


def _program(
    graph: Pass, sizes: Sizes, inputs: Sequence[Any], prepares: bool = True
) -> Callable[..., Any]:
    try:
        return _native(graph, sizes, inputs, prepares)
    except UnsupportedGraphError as error:
        return _Interpreted(graph, len(inputs), str(error))
    except Exception as error:  # noqa: BLE001
        return _Interpreted(graph, len(inputs), report_fault(error))


def _check_signs(graph: Pass) -> None:
    """A `Ref` has no signs, so a conjugate or negative view may only be flipped back."""
    for node in graph.graph.nodes:
        if keys_of(tensors_in_tree(node.meta.get("val"))) & SIGNS:
            names = {getattr(each.target, "_opname", None) for each in (node, *node.users)}
            if not names <= {"_conj", "_neg_view"}:
                raise UnsupportedGraphError(
                    "a conjugate or negative view enters or leaves the graph"
                )


def _native(graph: Pass, sizes: Sizes, inputs: Sequence[Any], prepares: bool) -> Callable[..., Any]:
    _check_signs(graph)
    function = read_graph(graph, sizes)
    for position in graph.weights if prepares and config.prepare_weights else ():
        if is_watchable(inputs[position]):
            buffer_of(function.inputs[position]).is_steady = True
    recipe = hoist(_optimised(function, graph.updates))
    update_in_place(function, graph.updates)
    if recipe is None:
        return Program(function)
    plain = plan_later(graph, sizes, partial(_program, prepares=False))
    return Prepared(Program(function), recipe, plain)


class _Interpreted:
    """Stands in for a program that could not be made."""

    def __init__(self, graph: Pass, input_count: int, reason: str) -> None:
        self._graph, self._input_count, self.kernels = graph, input_count, [f"eager: {reason}"]

    def __call__(self, *args: Any) -> Any:
        with below_autograd():
            return self._graph.module.forward(*args[: self._input_count])


def compile_graph(gm: GraphModule, example_inputs: Sequence[Any]) -> Compiled:
    """A callable like `gm`. Its `kernels` describe the steps that it runs."""
    return Compiled(gm, example_inputs, _program)
