"""`make_fx`: runs a function, and keeps the operators that it called as a graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from opweave.control_flow.base import active_tracer as get_proxy_mode
from opweave.core import pytree
from opweave.core.dispatch.interpreters import surviving
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.script_objects import ScriptObject
from opweave.core.keys import Key
from opweave.core.state import changed_keys
from opweave.core.symbolic import ShapeEnv, Symbolic, evaluate
from opweave.core.tensor import Tensor
from opweave.fake import FakeTensorMode, detect_fake_mode
from opweave.fx.codegen import TreeSignature
from opweave.fx.experimental.key_tracer import PythonKeyTracer
from opweave.fx.experimental.proxy_mode import Decompositions, ProxyTorchDispatchMode
from opweave.fx.experimental.selections import check_selections
from opweave.fx.graph_module import GraphModule
from opweave.nn.modules.module import Module

__all__ = [
    "ProxyTorchDispatchMode",
    "PythonKeyTracer",
    "disable_proxy_modes_tracing",
    "get_proxy_mode",
    "make_fx",
]


def disable_proxy_modes_tracing() -> changed_keys:
    """Inside, operator calls are not recorded."""
    return changed_keys(exclude=Key.Python.bit)


def _argument_names(function: Any, count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):  # not every callable has a signature
        signature = inspect.signature(
            function.forward if isinstance(function, Module) else function
        )
        names = [n for n, p in signature.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [f"{names[index] if index < len(names) else f'arg{index}'}_1" for index in range(count)]


def _is_literal(spec: pytree.TreeSpec) -> bool:
    """Whether generated code can spell out a tree of this structure."""
    is_plain = spec.is_leaf() or spec.type in (tuple, list, dict)
    return is_plain and all(map(_is_literal, spec.children()))


def _inputs(leaves: Sequence[Any], mode: ProxyTorchDispatchMode) -> list[Any]:
    fake_mode, is_symbolic = mode.tracer.fake_mode, mode.tracing_mode == "symbolic"
    inputs, seen = [], set()
    for leaf in leaves:
        # A tensor that is given twice may be two tensors in the next call.
        value = aten.alias(leaf) if isinstance(leaf, Tensor) and id(leaf) in seen else leaf
        seen.add(id(leaf))
        if mode.tracing_mode != "real" and isinstance(value, Tensor):
            value = fake_mode.from_tensor(value, static_shapes=None if is_symbolic else True)
        elif mode.tracing_mode != "real" and isinstance(value, ScriptObject):
            value = mode.faked(value)
        elif is_symbolic and type(value) is int and fake_mode.shape_env is not None:
            value = fake_mode.shape_env.create_size(value, min=None)
        inputs.append(value)
    return inputs


def _check_guards(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse sizes that would have taken the function another way."""
    nodes, leaves = module.graph.find_nodes(op="placeholder"), pytree.tree_leaves(args)
    sizes = {}
    for place, node in enumerate(nodes):
        given = leaves[place] if place < len(leaves) else kwargs.get(node.name)
        example, given = (
            x._shape if isinstance(x, Tensor) else (x,) for x in (node.meta.get("val"), given)
        )
        for symbol, size in zip(example, given, strict=False):
            if isinstance(symbol, Symbolic) and type(size) is int:
                sizes[symbol.node.original] = size
    for guard in module.shape_env.guards if sizes else ():
        if guard.expr.free_symbols <= sizes.keys() and not evaluate(guard.expr, sizes):
            raise RuntimeError(f"the trace assumes that {guard}, but the sizes are {sizes}")


def make_fx(
    f: Callable[..., Any],
    decomposition_table: Decompositions | None = None,
    tracing_mode: str = "real",
    _allow_non_fake_inputs: bool = True,
    *,
    pre_dispatch: bool = False,
    _error_on_data_dependent_ops: bool = True,
) -> Callable[..., GraphModule]:
    """A function that takes example arguments of `f`, and returns the module that it traced.

    "real" runs on the examples, and "fake" on their shapes. "symbolic" makes a symbol of each
    size and each int: the module then checks its `shape_env.guards`. Fakes are traced
    as they are. `decomposition_table` maps operators to functions that are traced instead.
    """

    @functools.wraps(f, updated=())
    def trace(*args: Any) -> GraphModule:
        given = detect_fake_mode(args)
        fake_mode = given or FakeTensorMode(
            allow_non_fake_inputs=_allow_non_fake_inputs,
            shape_env=ShapeEnv(),
            static_shapes=tracing_mode != "symbolic",
        )
        tracer = PythonKeyTracer(fake_mode)
        mode = ProxyTorchDispatchMode(
            tracer,
            "fake" if given and tracing_mode == "real" else tracing_mode,
            pre_dispatch,
            decomposition_table=decomposition_table,
            _error_on_data_dependent_ops=_error_on_data_dependent_ops,
        )
        leaves, in_spec = pytree.tree_flatten(args)
        inputs, names = _inputs(leaves, mode), _argument_names(f, len(args))
        owners = [
            n for n, c in zip(names, in_spec.children(), strict=True) for _ in range(c.num_leaves)
        ]
        for value, name in zip(inputs, owners, strict=True):
            tracer.add_input(value, name)
        try:
            with nullcontext() if mode.tracing_mode == "real" else fake_mode, mode:
                result = pytree.tree_map_only(Tensor, surviving, f(*in_spec.unflatten(inputs)))
        finally:
            tracer.restore_grads()
        outputs, out_spec = pytree.tree_flatten(result)
        if not (all(each.is_leaf() for each in in_spec.children()) and _is_literal(out_spec)):
            tracer.graph.trees, result = TreeSignature(tuple(names), in_spec, out_spec), outputs
        tracer.graph.output(tracer.create_arg(result))
        check_selections(tracer.graph)
        module = GraphModule(tracer.root, tracer.graph, getattr(f, "__name__", type(f).__name__))
        if mode.tracing_mode != "real":
            module.shape_env = fake_mode.shape_env
            if fake_mode.shape_env and fake_mode.shape_env.guards:
                module.register_forward_pre_hook(_check_guards, with_kwargs=True)
        return module

    return trace
