"""An `autograd.Function` with a `symbolic` method, which writes its own nodes into the file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.autograd.function import Function
from opweave.core import dtypes, pytree
from opweave.core.symbolic import ShapeEnv, Symbolic
from opweave.core.tensor import Tensor, meta_tensor
from opweave.export.decompositions import WholeCall
from opweave.export.recording import untraced
from opweave.onnx import assertions, extra
from opweave.onnx.builder import Builder
from opweave.onnx.registry import OnnxExpansion
from opweave.onnx.values import Value

# The sizes of their results depend on data, whatever `forward` returns.
_SELECTING = ("NonMaxSuppression", "NonZero", "Unique", "Compress")


def _constant(tensor: Tensor) -> np.ndarray:
    return np.array(tensor._array)


_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {"i": int, "f": float, "s": str, "t": _constant}


class _Type:
    """What `value.type()` gives."""

    def __init__(self, dtype: dtypes.dtype, shape: Sequence[Any] | None) -> None:
        self._dtype, self._shape = dtype, shape

    def dtype(self) -> dtypes.dtype:
        return self._dtype

    def dim(self) -> int | None:
        return None if self._shape is None else len(self._shape)

    def varyingSizes(self) -> list[int | None] | None:
        return None if self._shape is None else [x if type(x) is int else None for x in self._shape]

    def sizes(self) -> list[int | None] | None:
        sizes = self.varyingSizes()
        return None if sizes is None or None in sizes else sizes

    def with_dtype(self, dtype: dtypes.dtype) -> _Type:
        return _Type(dtype, self._shape)

    def with_sizes(self, sizes: Sequence[int | None]) -> _Type:
        return _Type(self._dtype, sizes)


class Operand:
    """A tensor as `symbolic` sees it. `sizes` has what is certain of its shape, with None gaps."""

    def __init__(self, value: Value, sizes: Sequence[Any] | None, *, is_typed: bool = True) -> None:
        self.value, self.sizes, self.is_typed = value, sizes, is_typed

    def type(self) -> _Type:
        return _Type(self.value.dtype, self.sizes)

    def setType(self, kind: _Type) -> Operand:
        if not self.is_typed:
            self.value.dtype, self.value.element = kind._dtype, kind._dtype.numpy
            self.sizes, self.is_typed = kind._shape, True
        return self


class GraphContext:
    """The `g` of `symbolic(g, *args)`."""

    def __init__(self, graph: Builder) -> None:
        self.graph, self.opset, self.selects = graph, graph.opset, False
        self._labelled: dict[str, Any] = {}

    def op(self, name: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node. Each attribute's name ends in `_i`, `_f`, `_s` or `_t`, for its type."""
        domain, _, op_type = name.rpartition("::")
        domain = "" if domain in ("onnx", "ai.onnx") else domain
        typed = dict(_attribute(*pair) for pair in attributes.items() if pair[1] is not None)
        if (op_type, domain, list(typed)) == ("Constant", "", ["value"]):
            return self._operand(typed["value"])
        operands = [None if each is None else self._operand(each) for each in inputs]
        values = [None if each is None else each.value for each in operands]
        self.selects |= op_type in _SELECTING
        if domain:  # nothing is known of the results but what `setType` and `forward` say
            dtype = next((each.dtype for each in values if each is not None), dtypes.float32)
            found: list[Any] = [(dtype, None)] * outputs
        else:
            found = self._inferred(op_type, operands, typed, outputs)
        made = self.graph._node(op_type, domain, values, typed, [dtype for dtype, _ in found])
        results = [Operand(x, y[1], is_typed=not domain) for x, y in zip(made, found, strict=True)]
        return results[0] if outputs == 1 else tuple(results)

    def _operand(self, given: Any) -> Operand:
        if isinstance(given, Operand):
            return given
        if isinstance(given, Symbolic):
            return Operand(self.graph.tensor(given, dtypes.int64), ())
        array = _constant(given) if isinstance(given, Tensor) else np.asarray(given)
        value = self.graph.constant(array, dtypes.float32 if type(given) is float else None)
        return Operand(value, value.shape)

    def _inferred(
        self, op_type: str, operands: Sequence[Operand | None], attributes: Any, count: int
    ) -> list[tuple[dtypes.dtype, list[Any] | None]]:
        """The dtypes and sizes that ONNX's specification gives the results."""
        onnx = extra.load("onnx")
        helper, as_proto = onnx.helper, onnx.numpy_helper.from_array
        if not onnx.defs.has(op_type, self.opset):
            raise NotImplementedError(f"opset {self.opset} has no operator {op_type}")
        names = [f"in{place}" if each else "" for place, each in enumerate(operands)]
        types, data = {}, {}
        for name, each in zip(names, operands, strict=True):
            if each is not None:
                sizes = each.sizes and [self._label(size) for size in each.sizes]
                element = helper.np_dtype_to_tensor_dtype(each.value.element)
                types[name] = helper.make_tensor_type_proto(element, sizes)
                if each.value.constant is not None and each.value.constant.size <= 64:
                    data[name] = as_proto(each.value.constant)
        protos = {k: as_proto(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
        node = helper.make_node(op_type, names, [f"out{place}" for place in range(count)], **protos)
        schema = onnx.defs.get_schema(op_type, self.opset)
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise NotImplementedError(f"its {op_type} is not valid: {error}") from None
        return [self._described(found[name].tensor_type, helper) for name in node.output]

    def _label(self, size: Any) -> Any:
        if isinstance(size, Symbolic):
            self._labelled[str(size)] = size
            return str(size)
        return size

    def _described(self, tensor: Any, helper: Any) -> tuple[dtypes.dtype, list[Any] | None]:
        sizes = [
            each.dim_value if each.HasField("dim_value") else self._labelled.get(each.dim_param)
            for each in tensor.shape.dim
        ]
        dtype = dtypes.from_numpy(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        return dtype, sizes if tensor.HasField("shape") else None


def _attribute(key: str, value: Any) -> tuple[str, Any]:
    name, _, kind = key.rpartition("_")
    if not name or kind not in _ATTRIBUTES:
        raise ValueError(f"the attribute {key} must end in _i, _f, _s or _t, for its type")
    convert = _ATTRIBUTES[kind]
    return name, [*map(convert, value)] if isinstance(value, list | tuple) else convert(value)


class SymbolicCall(WholeCall):
    """A call that is recorded whole, and that `symbolic` turns into nodes."""

    def __init__(
        self, function: type[Function], args: Sequence[Any], opset: int, *, is_required: bool
    ) -> None:
        super().__init__(function, args)
        self.opset, self.is_required = opset, is_required

    def _written(self, context: GraphContext, operands: Sequence[Any]) -> Any:
        wrapped = [Operand(x, x.shape) if isinstance(x, Value) else x for x in operands]
        try:
            return self.function.symbolic(  # type: ignore[attr-defined]
                context, *self.arguments(wrapped)
            )
        except (ImportError, AttributeError) as error:
            owner = getattr(getattr(error, "obj", None), "__name__", error.name)
            if not str(owner).startswith(("torch.onnx", "opweave.onnx")):
                raise
            if not self.is_required:
                return NotImplemented
            raise NotImplementedError(
                f"{self.function.__name__}.symbolic needs more than g.op: {error}"
            ) from error

    def describe(self, operands: Sequence[Any], env: ShapeEnv, forward: Callable[[], Any]) -> Any:
        """What ONNX leaves open is taken from `forward`."""
        context = GraphContext(graph := Builder(self.opset, env))

        def stand_in(operand: Any) -> Any:
            if not isinstance(operand, Tensor):
                return operand
            graph.note_shape(value := Value(graph, operand._dtype), operand._shape)
            return value

        with untraced():
            written = self._written(context, [*map(stand_in, operands)])
        if written is NotImplemented:
            return written
        results = list(written) if isinstance(written, tuple | list) else [written]
        is_known = all(x.sizes is not None and all(n is not None for n in x.sizes) for x in results)
        shown: list[Any] = [None] * len(results) if is_known else pytree.tree_leaves(forward())
        if len(shown) != len(results):
            raise RuntimeError(
                f"{self.function.__name__}.symbolic gives {len(results)} results, "
                f"but its forward gives {len(shown)}"
            )
        described = []
        for result, example in zip(results, shown, strict=True):
            sizes: list[Any] = [None] * example.ndim if result.sizes is None else list(result.sizes)
            for dim in (dim for dim, size in enumerate(sizes) if size is None):
                size = (
                    None if context.selects or example.ndim != len(sizes) else example._shape[dim]
                )
                is_open = size is None or (isinstance(size, Symbolic) and size.node.hint is None)
                sizes[dim] = env.create_unbacked_size() if is_open else size
            dtype = result.value.dtype if result.is_typed else example._dtype
            described.append(meta_tensor(tuple(sizes), dtype, None))
        return tuple(described) if isinstance(written, tuple | list) else described[0]

    def lower(self, graph: Builder, *operands: Any) -> list[Value]:
        values = []
        written = self._written(GraphContext(graph), operands)
        for result, fake in zip(pytree.tree_leaves(written), graph.result, strict=True):
            result.setType(_Type(fake._dtype, None))
            value, claims = result.value, []
            shape = graph.op("Shape", value, dtype=dtypes.int64)
            for dim, size in enumerate(fake._shape):
                is_claimed = not isinstance(size, Symbolic) or size.node.hint is not None
                if is_claimed and (result.sizes is None or result.sizes[dim] is None):
                    message = f"{self.function.__name__}.symbolic must give its forward's sizes"
                    claims.append((graph.gather(shape, dim, 0) == size, message))
            values.append(assertions.guarded(graph, value, claims))
        return values


class FunctionExpansion(OnnxExpansion):
    """Also keeps the calls of functions that have a `symbolic`."""

    has_only_outputs = True

    def __init__(self, opset: int, *, requires_symbolic: bool) -> None:
        super().__init__(opset)
        self.requires_symbolic = requires_symbolic

    def whole(self, function: type[Function], args: Sequence[Any]) -> WholeCall | None:
        if not hasattr(function, "symbolic"):
            return None
        return SymbolicCall(function, args, self.opset, is_required=self.requires_symbolic)
