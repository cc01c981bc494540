"""Walks a traced graph: folds what is constant, and lowers the rest."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from opweave.control_flow import cond_op, scan_op, while_loop_op
from opweave.core import dtypes, pytree
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.signs import resolved
from opweave.core.dispatch.tags import Tag
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor
from opweave.export.tracing import Trace
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Node, fetch, map_aggregate, map_arg
from opweave.onnx import registry
from opweave.onnx.builder import SMALL, Builder, Scope, compact
from opweave.onnx.errors import OnnxExporterError, UnsupportedOperatorError
from opweave.onnx.lowerings.pointwise import by_formula
from opweave.onnx.values import Complex, Value
from opweave.operators.declare.pointwise import Pointwise

# Folding may make a constant of this many elements out of smaller ones.
_LARGEST_GROWTH = SMALL**2 // 16


@dataclass(eq=False)
class _Known:
    """A tensor that does not depend on the inputs."""

    tensor: Tensor
    name: str | None = None
    value: Any = None


def _plain(value: Any) -> Any:
    return value.node.shape_env.wrap(value.node.expr) if isinstance(value, Symbolic) else value


def _is_empty(fake: Any) -> bool:
    sizes = [*map(_plain, fake._shape)] if isinstance(fake, Tensor) else []
    return all(type(size) is int for size in sizes) and 0 in sizes


def _fakes(args: Any) -> Any:
    return map_arg(args, lambda node: _plain(node.meta.get("val")))


def _leaves(tree: Any, kind: Any) -> list[Any]:
    return [each for each in pytree.tree_iter(tree) if isinstance(each, kind)]


class Translation:
    """The ONNX graph of a trace. `values` has what each call of the main graph became."""

    def __init__(self, trace: Trace, opset: int, *, folds_weights: bool = True) -> None:
        self.trace, self.graph = trace, Builder(opset, trace.sizes.env)
        self.weights: list[Value] = []
        self._unsupported: dict[str, None] = {}
        self._location = "<unknown>"
        module, state = trace.graph_module, trace.state()
        placeholders = module.graph.find_nodes(op="placeholder")
        inputs = [
            self._weight(node, tensor, spec.target, folds_weights)
            for node, tensor, spec in zip(
                placeholders, state, trace.signature.input_specs, strict=False
            )
        ]
        inputs += [self._input(node.meta["val"]) for node in placeholders[len(state) :]]
        self.values: dict[Node, Any] = {}
        results = trace.user_outputs(self._run(module, inputs, self.values))
        # None for a result that a file can't hold, such as a string.
        self.results = [self._output(each) for each in results]
        self.graph.scope.outputs = [each for each in self.results if each is not None]
        if self._unsupported:
            raise UnsupportedOperatorError(
                "\n  ".join([f"opset {opset} can't express these calls:", *self._unsupported])
                + "\nAdd a lowering with onnx.register_lowering."
            )

    def _weight(self, node: Node, tensor: Tensor, path: Any, folds: bool) -> Any:
        if tensor.is_meta:
            raise OnnxExporterError(f"{path} is on the meta device, so it has no values to export")
        is_literal = path.startswith("lifted_tensor_")
        known = _Known(tensor.detach(), None if is_literal else path)
        # Folding a weight that has several uses would store it several times.
        if is_literal or (folds and (len(node.users) < 2 or tensor.numel() <= SMALL)):
            return known
        for part in _parts(value := self._stored(known)):
            part.constant = None
            self.weights.append(part)
        return value

    def _input(self, fake: Any) -> Any:
        if not isinstance(fake, Tensor):
            return fake
        self.graph.scope.inputs.append(value := Value(self.graph, fake._dtype.to_real()))
        self.graph.note_shape(value, [*map(_plain, fake._shape), *[2] * fake.is_complex()])
        return self._described(self.graph.unpacked(value), fake) if fake.is_complex() else value

    def _output(self, result: Any) -> Value | None:
        if result is None or isinstance(result, str):
            return None
        if isinstance(result, Symbolic | int | float):
            kind = result.node.original.kind if isinstance(result, Symbolic) else type(result)
            value = self.graph.tensor(
                result, {int: dtypes.int64, bool: dtypes.bool}.get(kind, dtypes.float32)
            )
            value.shape = ()
            return value
        if isinstance(value := self._stored(result), Complex):
            shape, value = (*value.shape, 2), self.graph.packed(value)
            value.shape = shape
        return value

    def _stored(self, value: Any) -> Any:
        if not isinstance(value, _Known):
            return value
        if value.value is None or any(part.node for part in _parts(value.value)):
            array, name = resolved(value.tensor)._array, value.name
            if value.tensor.is_complex():
                parts = {"real": array.real, "imag": array.imag}.items()
                value.value = Complex(
                    *(self.graph.constant(x, name=name and f"{name}.{k}") for k, x in parts)
                )
            else:
                value.value = self.graph.constant(array, name=name)
        return value.value

    def _run(self, module: GraphModule, inputs: Sequence[Any], values: dict[Node, Any]) -> Any:
        remaining = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                found = fetch(module, node.target)
                values[node] = _Known(found) if isinstance(found, Tensor) else found
            elif node.op == "output":
                return map_arg(node.args[0], values.__getitem__)
            else:
                values[node] = self._call(node, values)

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        op, fake = node.target, map_aggregate(node.meta.get("val"), _plain)
        if op is operator.getitem:
            return values[node.args[0]][node.args[1]]
        is_operator = isinstance(op, OpOverload)
        # Sizes are computed where they are used, and ONNX has no assertions.
        if fake is None or (is_operator and op._opname.startswith("sym_")):
            if not (is_operator and op.namespace not in ("aten", "profiler")):
                return fake
        elif not is_operator and not isinstance(fake, tuple | list):
            return fake
        if "location" in node.meta:
            self._location = "{}:{}".format(*node.meta["location"])
            self.graph.owner = next(reversed(node.meta["nn_module_stack"]), "")
        if fake is not None and all(map(_is_empty, pytree.tree_leaves(fake))):
            # Runtimes refuse some calls with such results, and get others wrong.
            return map_aggregate(
                fake, lambda x: _Known(aten.empty([*map(_plain, x._shape)], dtype=x._dtype))
            )
        self.graph.result = fake
        args = map_arg(node.args, values.__getitem__)
        try:
            if not is_operator:
                result = self._control_flow(op, *map_aggregate(args, self._stored))
            elif _folds(op, (args, kwargs := map_arg(node.kwargs, values.__getitem__)), fake):
                return _folded(op, args, kwargs, fake, self.graph)
            else:
                result = self._lower(node, op, args, kwargs)
            return self._described(result, fake)
        except NotImplementedError as error:
            self._unsupported[f"{op} at {self._location}: {error}"] = None
            return self._described(map_aggregate(fake, self._stand_in), fake)

    def _stand_in(self, fake: Any) -> Any:
        return Value(self.graph, getattr(fake, "_dtype", dtypes.int64).to_real())

    def _lower(self, node: Node, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        graph, fakes = self.graph, op._forms.bind(_fakes(node.args), _fakes(node.kwargs))
        bound = _bound(op, fakes, args, kwargs)
        bound = map_aggregate(bound, self._stored)
        if (found := registry.find(op, fakes, graph.opset)) is None:
            if isinstance(op.declaration, Pointwise):
                return by_formula(graph, op, fakes, bound)
            since = registry.first_opset(op, fakes)
            raise NotImplementedError(f"it needs opset {since}" if since else "it has no lowering")
        kind = graph.result._dtype.kind if isinstance(graph.result, Tensor) else None
        if kind == "c" and found.complex == "parts":
            return _by_parts(graph, found.function, bound)
        result = found.function(graph, *bound)
        if kind == "q" and result.quantizer is None:
            result.quantizer = _moved_quantizer(bound[0])
        return result

    def _described(self, result: Any, fake: Any) -> Any:
        """`result` with the dtypes and sizes of the traced call."""
        if isinstance(fake, tuple | list):
            return [self._described(*pair) for pair in zip(result, fake, strict=True)]
        if isinstance(fake, Symbolic):
            self.graph.note_number(result, fake)
        if not isinstance(fake, Tensor):
            return fake
        for part in _parts(result := self.graph.tensor(result, fake._dtype)):
            self.graph.note_shape(part, [*map(_plain, fake._shape)])
        return result

    def _body(self, module: GraphModule, own: Sequence[Any], rest: Sequence[Any]) -> list[Value]:
        """Add a function's nodes to the current scope."""
        results = self._run(module, [*own, *rest], {})
        outputs = [self._output(each) for each in pytree.tree_leaves(results)]
        if any(isinstance(each, Complex) for each in (*own, *pytree.tree_leaves(results))):
            raise NotImplementedError("it is not supported for complex tensors")
        return outputs  # type: ignore[return-value]

    def _parameter(self, scope: Scope, dtype: dtypes.dtype, shape: Sequence[Any]) -> Value:
        scope.inputs.append(value := Value(self.graph, dtype))
        value.shape = tuple(shape)
        return value

    def _truth(self, value: Any) -> Value:
        truth: Value = self.graph.reshape(self.graph.tensor(value, dtypes.bool), ())
        truth.shape = ()
        return truth

    def _control_flow(self, op: Any, *args: Any) -> Any:
        graph, kinds = self.graph, [each._dtype for each in self.graph.result]
        if op is cond_op:
            branches = {}
            for name, module in zip(("then_branch", "else_branch"), args[1:3], strict=True):
                with graph.subgraph() as branches[name]:
                    branches[name].outputs = self._body(module, (), args[3])
            return graph.op("If", self._truth(args[0]), dtype=kinds, **branches)
        if op is while_loop_op:
            ask, step, carried, rest = args
            starts = self._truth(*self._body(ask, carried, rest))
            with graph.subgraph() as body:
                self._parameter(body, dtypes.int64, ())
                self._parameter(body, dtypes.bool, ())
                state = self._body(
                    step, [self._parameter(body, x.dtype, x.shape) for x in carried], rest
                )
                body.outputs = [self._truth(*self._body(ask, state, rest)), *state]
            return graph.op("Loop", None, starts, *carried, dtype=kinds, body=body)
        if op is not scan_op:
            raise NotImplementedError("it has no lowering")
        combine, carried, rows, rest = args
        with graph.subgraph() as body:
            state = [self._parameter(body, each.dtype, each.shape) for each in carried]
            row = [self._parameter(body, each.dtype, each.shape[1:]) for each in rows]
            body.outputs = self._body(combine, [*state, *row], rest)
        return graph.op("Scan", *carried, *rows, dtype=kinds, body=body, num_scan_inputs=len(rows))


def _parts(value: Any) -> Sequence[Value]:
    return (value.real, value.imag) if isinstance(value, Complex) else (value,)


def _by_parts(graph: Builder, lower: Any, args: Sequence[Any]) -> Complex:
    def part(name: str, value: Any) -> Any:
        if isinstance(value, Value) and value.dtype.kind == "f":
            value = graph.tensor(value, graph.result._dtype)
        return getattr(value, name) if isinstance(value, Complex | complex) else value

    parts = (map_aggregate(args, partial(part, name)) for name in ("real", "imag"))
    return Complex(*(lower(graph, *each) for each in parts))


def _moved_quantizer(source: Value) -> Any:
    if source.quantizer is None or source.quantizer[2] is not None:
        raise NotImplementedError("it takes only what quantize_per_tensor made in the model")
    return source.quantizer


def _bound(op: OpOverload, fakes: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments as a kernel would get them, with the graph's values for tensors."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return [
        given.get(parameter.name, fake) if _leaves(fake, Tensor) else fake
        for parameter, fake in zip(op._schema.arguments, fakes, strict=True)
    ]


def _folds(op: OpOverload, arguments: Any, fake: Any) -> bool:
    if op.declaration is None or op.written or Tag.nondeterministic_seeded in op.tags:
        return False
    results = _leaves(fake, Tensor)
    if "empty" in op._opname or _leaves(arguments, (Value, Complex, Symbolic)):
        return False
    if any(x._dtype.kind == "q" or isinstance(_plain(x.numel()), Symbolic) for x in results):
        return False
    available = sum(
        compact(resolved(each.tensor)._array).size for each in _leaves(arguments, _Known)
    )
    return op.is_view or sum(int(x.numel()) for x in results) <= max(available, _LARGEST_GROWTH)


def _folded(op: OpOverload, args: Any, kwargs: Any, fake: Any, graph: Builder) -> Any:
    names = (each.name for each in _leaves((args, kwargs), _Known) if each.name)
    name = next((f"{each}.{op._opname.strip('_')}" for each in names), None)
    args, kwargs = pytree.tree_map_only(_Known, lambda each: each.tensor, (args, kwargs))
    result = op(*args, **kwargs)
    if isinstance(fake, Symbolic):
        graph.note_number(graph.constant(result), fake)
    return map_aggregate(result, lambda x: _Known(x, name) if isinstance(x, Tensor) else x)
