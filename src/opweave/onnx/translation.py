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
from opweave.export.graph_signature import OutputKind
from opweave.export.joining import Trace
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Node, fetch, map_aggregate, map_arg
from opweave.onnx import assertions, files, registry
from opweave.onnx.builder import SMALL, Builder, Scope, compact
from opweave.onnx.errors import OnnxExporterError, UnsupportedOperatorError
from opweave.onnx.functions import SymbolicCall
from opweave.onnx.lowerings.pointwise import by_formula
from opweave.onnx.values import Complex, Value
from opweave.operators.declare.pointwise import Pointwise
from opweave.operators.predicates import _check

# Folding may make a constant of this many elements out of smaller ones.
_LARGEST_GROWTH = SMALL**2 // 16
_ASSERTIONS = (_check, aten._assert_async.default, aten._assert_async.msg)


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

    def __init__(
        self, trace: Trace, opset: int, *, folds_weights: bool, copies_weights: bool
    ) -> None:
        self.trace, self.graph = trace, Builder(opset, trace.sizes.env)
        self.weights: list[Value] = []
        self._unsupported: dict[str, None] = {}
        self._location = "<unknown>"
        # What the current scope must check, and how much each case's trace had assumed.
        self._assertions: list[assertions.Assertion] = []
        self._assumed = {x.env: len(x.env.guards) for x in (trace.sizes, *trace.cases)}
        module, state, signature = trace.graph_module, trace.state(), trace.signature
        placeholders = module.graph.find_nodes(op="placeholder")
        mutations = [x for x in signature.output_specs if x.target is not None]
        # The model's tensors that a call writes to, by path.
        self.state = [
            str(x.target) for x in mutations if x.kind is not OutputKind.USER_INPUT_MUTATION
        ]
        inputs = [
            self._weight(
                node, tensor.clone() if copies_weights else tensor, spec.target, folds_weights
            )
            for node, tensor, spec in zip(placeholders, state, signature.input_specs, strict=False)
        ]
        self.values: dict[Node, Any] = {}
        given, gate, on_sizes = self._inputs(placeholders[len(state) :])
        results = self._run(module, [*inputs, *given], self.values)
        # None for a result that a file can't hold, such as a string.
        self.results = [self._output(each) for each in trace.user_outputs(results)]
        outputs = [*self.results, *map(self._output, results[: len(mutations)])]
        self.graph.scope.outputs = [each for each in outputs if each is not None]
        if on_sizes and not files.is_needed(gate, self.graph.scope):
            self._assertions += on_sizes
        self.graph.scope.outputs = self._asserted(self.graph.scope.outputs)
        if any(map(assertions.fixes_a_size, _checks(module))):
            assertions.withdraw_shapes(self.graph.scope)
        if self._unsupported:
            raise UnsupportedOperatorError(
                "\n  ".join([f"opset {opset} can't express these calls:", *self._unsupported])
                + "\nAdd a lowering with onnx.register_lowering."
            )

    def _weight(self, node: Node, tensor: Tensor, path: Any, folds: bool) -> Any:
        if tensor.is_meta:
            raise OnnxExporterError(f"{path} is on the meta device, so it has no values to export")
        if path in self.state:
            if tensor.is_complex():
                raise OnnxExporterError(
                    f"{path} is written to, and a file's state can't be complex"
                )
            value = self.graph.constant(tensor._array.copy(), name=path)
            value.constant = None
            return value
        is_literal = path.startswith("lifted_tensor_")
        is_shared = len(node.users) > 1 or any("joins_paths" in each.meta for each in node.users)
        known = _Known(tensor.detach(), None if is_literal else path)
        # Folding a weight that has several uses would store it several times.
        if is_literal or (folds and (not is_shared or tensor.numel() <= SMALL)):
            return known
        for part in _parts(value := self._stored(known)):
            part.constant = None
            self.weights.append(part)
        return value

    def _inputs(self, nodes: Sequence[Node]) -> tuple[list[Any], Any, list[assertions.Assertion]]:
        """The inputs, the one of them that has to pass the checks of sizes, and those checks."""
        graph, fakes, values = self.graph, [node.meta["val"] for node in nodes], {}
        for index, fake in enumerate(fakes):
            if isinstance(fake, Tensor):
                graph.scope.inputs.append(value := Value(graph, fake._dtype.to_real()))
                graph.note_shape(value, [*map(_plain, fake._shape), *[2] * fake.is_complex()])
                values[index] = value
        checks, gate = assertions.on_sizes(graph, self.trace, values), None
        if checks:
            place = min(values, key=lambda x: (not nodes[x].users, assertions.size_of(values[x])))
            gate = values[place] = assertions.guarded(graph, values[place], checks)
        for index, value in values.items():
            fake = fakes[index]
            fakes[index] = (
                self._described(graph.unpacked(value), fake) if fake.is_complex() else value
            )
        return fakes, gate, checks

    def _asserted(self, outputs: list[Value]) -> list[Value]:
        """A scope's outputs, with the smallest one made to wait for its assertions."""
        if outputs and self._assertions:
            place = min(range(len(outputs)), key=lambda each: assertions.size_of(outputs[each]))
            outputs[place] = assertions.guarded(self.graph, outputs[place], self._assertions)
        return outputs

    def _assert(self, node: Node, values: dict[Node, Any]) -> None:
        graph = self.graph
        if node.target is _check:
            found = assertions.on_data(graph, node, lambda each: self._stored(values[each]))
        else:
            holds = graph.tensor(self._stored(values[node.args[0]]), dtypes.bool)
            found = holds, node.args[1] if len(node.args) > 1 else "an assertion failed"
        self._assertions.append(found)

    def _assert_new_guards(self) -> None:
        """Have the file check what a lowering has assumed about sizes."""
        for env, count in self._assumed.items():
            for guard in env.guards[count:]:
                holds = self.graph.tensor(self.graph._term(guard.expr), dtypes.bool)
                self._assertions.append((holds, f"the graph assumes that {guard.expr}"))
            self._assumed[env] = len(env.guards)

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
            elif node.target in _ASSERTIONS:
                self._assert(node, values)
            else:
                values[node] = self._call(node, values)
                self._assert_new_guards()

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        op, fake = node.target, map_aggregate(node.meta.get("val"), _plain)
        if op is operator.getitem:
            return values[node.args[0]][node.args[1]]
        is_operator = isinstance(op, OpOverload)
        # Sizes are computed where they are used.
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
            if "joins_paths" in node.meta:
                result = self._control_flow(op, *args)
            elif isinstance(op, SymbolicCall):
                result = op.lower(self.graph, *map_aggregate(args, self._stored))
            elif not is_operator:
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
        outer, self._assertions = self._assertions, []
        nodes = module.graph.find_nodes(op="placeholder")
        inputs = [
            self._entering(x, y.meta["val"]) for x, y in zip([*own, *rest], nodes, strict=True)
        ]
        results = self._run(module, inputs, {})
        outputs = self._asserted([self._output(x) for x in pytree.tree_leaves(results)])  # type: ignore[misc]
        self._assertions = outer
        return outputs

    def _entering(self, value: Any, fake: Any) -> Any:
        """An input of a function. One path of a model has its own view of the sizes."""
        if not isinstance(value, Value | Complex) or _envs(value.shape or ()) <= _envs(fake._shape):
            return value
        parts = [self.graph.op("Identity", each) for each in _parts(value)]
        return self._described(Complex(*parts) if len(parts) > 1 else parts[0], fake)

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
            real = [each.to_real() for each in kinds]
            pairs = zip(
                graph.op("If", self._truth(args[0]), dtype=real, **branches), kinds, strict=True
            )
            return [graph.unpacked(value) if kind.is_complex else value for value, kind in pairs]
        if any(each.is_complex for each in kinds) or _leaves(args[1:-1], Complex):
            raise NotImplementedError("it is not supported for complex tensors")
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


def _checks(module: GraphModule) -> list[Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return [node for each in graphs for node in each.find_nodes(op="call_function", target=_check)]


def _envs(shape: Sequence[Any]) -> set[Any]:
    return {each.node.shape_env for each in shape if isinstance(each, Symbolic)}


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
