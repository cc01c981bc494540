"""`Builder`: what a lowering adds nodes with. It folds constants and never repeats a node."""

from __future__ import annotations

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np

from opweave.core import dtypes, symbolic
from opweave.core.symbolic import Expr, ShapeEnv, Symbolic, Term
from opweave.native import math
from opweave.onnx.schemas import refused_type
from opweave.onnx.values import Complex, Value

# Constants up to this many elements are stored once however they arise.
SMALL = 1024
_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Equal": np.equal,
    "Less": np.less,
    "Where": np.where,
    "Cast": lambda x, to, **_: x.astype(to.numpy),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Gather": lambda x, indices, axis: x.take(indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Squeeze": lambda x, axes: x.squeeze(tuple(axes)),
}
# Runtimes have these for no bools, and for few integers of less than 32 bits.
_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Min", "Max", "Where", "MatMul"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Trilu", "Pad", "NonZero", "TopK"),
    *("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "CumSum"),
}
_RANDOM = ("Random", "Dropout", "Multinomial", "Bernoulli")
_CONTROL_FLOW = ("If", "Loop", "Scan")
_KINDS = {int: dtypes.int64, float: dtypes.float64, bool: dtypes.bool}
_SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = symbolic.OPERATIONS | {
    "max": lambda *values: values[0].graph.op("Max", *values),
    "min": lambda *values: values[0].graph.op("Min", *values),
    "and": lambda *values: functools.reduce(operator.and_, values),
    "or": lambda *values: functools.reduce(operator.or_, values),
    "not": Value.__invert__,
    "ite": math.where,
    "float": lambda value: value,
    "round": math.rint,
    **{name: getattr(math, name) for name in ("sqrt", "floor", "ceil", "trunc")},
}


@dataclass(eq=False)
class Node:
    op_type: str
    domain: str
    inputs: Sequence[Value | None]
    attributes: dict[str, Any]
    outputs: list[Value]
    # The path of the module that it comes from.
    owner: str
    # What to call it instead of its type. Runtimes quote this when the node fails.
    label: str | None = None


@dataclass(eq=False)
class Scope:
    """The main graph, or the body of a branch or a loop."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


def compact(array: np.ndarray) -> np.ndarray:
    """`array` without the repeats that broadcasting made."""
    return array[*(slice(None) if step else slice(1) for step in array.strides), ...]


class Builder:
    """`opset` is the version being written. `result` is the fake of the call being lowered."""

    def __init__(self, opset: int, env: ShapeEnv) -> None:
        self.opset, self.env, self.scope = opset, env, Scope()
        self.result: Any = None
        self.owner = ""
        self._made: ChainMap[Any, list[Value]] = ChainMap()
        self._small: dict[Any, Value] = {}
        # How to read each size: a tensor and its dimension, or a scalar and None.
        self._sources: ChainMap[Term, tuple[Value, int | None]] = ChainMap()

    def require(self, opset: int) -> None:
        if self.opset < opset:
            raise NotImplementedError(f"it needs opset {opset}")

    def op(
        self,
        op_type: str,
        *inputs: Value | None,
        dtype: Any = None,
        domain: Any = "",
        **attributes: Any,
    ) -> Any:
        """Add a node. Its result has `dtype`, or else that of the first input.

        A list of dtypes gives a list of results.
        """
        first: Any = inputs[op_type == "Where"] if inputs else None
        kinds = dtype if isinstance(dtype, list) else [dtype or first.dtype]
        given = [each for each in inputs if each is not None]
        if op_type in _FOLDS and not domain and all(x.constant is not None for x in given):
            arrays: list[Any] = [each.constant for each in given]
            limit = max(SMALL**2 // 16, sum(compact(each).size for each in arrays))
            with np.errstate(all="ignore"):
                array = np.asarray(_FOLDS[op_type](*arrays, **attributes), kinds[0].numpy)
            if compact(array).size <= limit:
                names = (f"{each.name}.{op_type.lower()}" for each in given if each.name)
                return self.constant(array, name=next(names, None))
        if op_type in _ARITHMETIC and first.dtype.kind in "biu" and first.dtype.itemsize < 4:
            outputs = self._widened(op_type, inputs, attributes, kinds, first.dtype)
        elif domain or not (refused := self._refused(op_type, inputs, kinds)):
            outputs = self._node(op_type, domain, inputs, attributes, kinds)
        elif refused.itemsize < 4 and op_type not in ("Cast", *_CONTROL_FLOW):
            outputs = self._widened(op_type, inputs, attributes, kinds, refused)
        else:
            raise NotImplementedError(f"{op_type} can't take {refused} at opset {self.opset}")
        return outputs if isinstance(dtype, list) else outputs[0]

    def _refused(self, op_type: str, inputs: Sequence[Value | None], kinds: list[Any]) -> Any:
        given = tuple(None if each is None else each.dtype for each in inputs)
        return refused_type(op_type, self.opset, given, tuple(kinds))

    def _widened(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        kinds: list[Any],
        narrow: dtypes.dtype,
    ) -> list[Value]:
        """The node with 32 bits in place of the `narrow` type."""
        start, wide = (
            int(op_type == "Where"),
            dtypes.float32 if narrow.kind == "f" else dtypes.int32,
        )
        operands = [
            x.to(wide) if x is not None and x.dtype is narrow else x for x in inputs[start:]
        ]
        is_test = op_type.startswith(("Less", "Greater"))
        results = [wide if each is narrow and not is_test else each for each in kinds]
        outputs = self.op(op_type, *inputs[:start], *operands, dtype=results, **attributes)
        return [output.to(kind) for output, kind in zip(outputs, kinds, strict=True)]

    def _node(
        self, op_type: str, domain: str, inputs: Any, attributes: dict[str, Any], kinds: list[Any]
    ) -> list[Value]:
        key = op_type, *map(id, inputs), repr(attributes), len(kinds)
        is_pure = not (domain or op_type.startswith(_RANDOM) or op_type in _CONTROL_FLOW)
        if is_pure and key in self._made:
            return self._made[key]
        outputs = self._made[key] = [Value(self, kind) for kind in kinds]
        self.scope.nodes.append(
            node := Node(op_type, domain, inputs, attributes, outputs, self.owner)
        )
        for output in outputs:
            output.node = node
        return outputs

    def constant(
        self, array: Any, dtype: dtypes.dtype | None = None, name: str | None = None
    ) -> Value:
        """A stored value. Without a name, a small one is shared with its equals."""
        with np.errstate(all="ignore"):
            array = (
                np.asarray(array).astype(dtype.numpy, copy=False) if dtype else np.asarray(array)
            )
        if array.size > SMALL and (core := compact(array)).size < array.size:
            value: Value = self.op("Expand", self.constant(core), self.ints(array.shape))
        elif name is None and array.size <= SMALL:
            value = Value(self, dtypes.from_numpy(array.dtype))
            value = self._small.setdefault((array.dtype, array.shape, array.tobytes()), value)
        else:
            value = Value(self, dtypes.from_numpy(array.dtype), name)
        value.constant, value.shape = array, array.shape
        value.stored = None if value.node else array
        return value

    def tensor(self, value: Any, dtype: dtypes.dtype) -> Any:
        """A value, a number or a symbolic size, as a value of `dtype`."""
        if dtype.kind == "c":
            if isinstance(value, Complex | complex):
                parts = value.real, value.imag
            else:
                parts = value, self.zeros_like(value) if isinstance(value, Value) else 0
            return Complex(*(self.tensor(part, dtype.to_real()) for part in parts))
        if isinstance(value, Complex):
            value = value != 0 if dtype is dtypes.bool else value.real
        if isinstance(value, Symbolic):
            value = self._term(value.node.expr)
        return value.to(dtype) if isinstance(value, Value) else self.constant(value, dtype)

    def zeros_like(self, like: Value) -> Any:
        zeros = self.op("Expand", like.like(0), self.op("Shape", like, dtype=dtypes.int64))
        zeros.shape = like.shape
        return zeros

    def ints(self, sizes: Sequence[Any]) -> Any:
        """A vector of integers, which may be symbolic."""
        terms = [each.node.expr if isinstance(each, Symbolic) else each for each in sizes]
        if not any(isinstance(each, Expr) for each in terms):
            return self.constant(np.array(terms, np.int64))
        parts = [self.unsqueeze(self.tensor(each, dtypes.int64), 0) for each in sizes]
        return self.concat(parts, 0)

    def note_shape(self, value: Value, shape: Sequence[Any]) -> None:
        value.shape = tuple(shape)
        for dim, size in enumerate(shape):
            if isinstance(size, Symbolic):
                self._sources.setdefault(size.node.expr, (value, dim))

    def note_number(self, value: Value, number: Symbolic) -> None:
        term: Any = number.node.expr
        if isinstance(number, symbolic.SymBool):
            # A truth value from a tensor is a symbol that is 1 or 0.
            term = next(iter(symbolic.free_symbols(term)), term)
        self._sources.setdefault(term, (value, None))

    def _term(self, term: Term) -> Any:
        return symbolic.fold(term, self._symbol, self._computed)

    def _symbol(self, symbol: symbolic.Symbol) -> Any:
        if symbol not in self._sources:
            raise NotImplementedError(f"the size {symbol} can't be read from any tensor")
        value, dim = self._sources[symbol]
        if dim is not None:
            value = self.gather(self.op("Shape", value, dtype=dtypes.int64), dim, 0)
        return value.to(_KINDS[symbol.kind])

    def _computed(self, term: Expr, operands: list[Any]) -> Any:
        if term.op == "round" and len(operands) > 1:
            raise NotImplementedError(f"{term} rounds a size to some digits")
        kinds = {each.kind if isinstance(each, Expr) else type(each) for each in (term, *term.args)}
        dtype = _KINDS[float if float in kinds else int if int in kinds else bool]
        values = [self.tensor(each, dtype) for each in operands[term.op == "ite" :]]
        result = _SIZE_FUNCTIONS[term.op](*operands[: term.op == "ite"], *values)
        return result.to(_KINDS[term.kind])

    @contextmanager
    def subgraph(self) -> Iterator[Scope]:
        """Inside, nodes go to a new scope, which can then be a node's attribute."""
        outer = self.scope, self._made, self._sources, self.result
        self.scope = Scope()
        self._made, self._sources = self._made.new_child(), self._sources.new_child()
        try:
            yield self.scope
        finally:
            self.scope, self._made, self._sources, self.result = outer

    def branch(
        self,
        condition: Any,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> Sequence[Value]:
        """The results of one of two functions. The file has both unless the condition is known."""
        if not isinstance(condition, Value):
            if symbolic.statically_known_true(condition):
                return then()
            if symbolic.statically_known_true(symbolic.sym_not(condition)):
                return otherwise()
        branches = {}
        for name, function in (("then_branch", then), ("else_branch", otherwise)):
            with self.subgraph() as branches[name]:
                results = function()
                branches[name].outputs = [self._passable(each) for each in results]
        kinds = [each.dtype for each in branches[name].outputs]
        chosen = self.op("If", self.tensor(condition, dtypes.bool), dtype=kinds, **branches)
        return [value.to(result.dtype) for value, result in zip(chosen, results, strict=True)]

    def _passable(self, value: Value) -> Value:
        """In a type that a branch can give."""
        is_refused = refused_type("If", self.opset, (), (value.dtype,))
        return value.to(dtypes.float32) if is_refused else value

    def repeat(self, count: Any, step: Callable[..., Sequence[Value]], *state: Value) -> Any:
        """The state after `count` calls of `step(index, *state)`.

        Results of `step` beyond the state are stacked, and follow it.
        """
        with self.subgraph() as body:
            index, goes_on = Value(self, dtypes.int64), Value(self, dtypes.bool)
            index.shape = goes_on.shape = ()
            body.inputs = [index, goes_on, *(Value(self, each.dtype) for each in state)]
            body.outputs = [goes_on, *step(index, *body.inputs[2:])]
        kinds, count = [each.dtype for each in body.outputs[1:]], self.tensor(count, dtypes.int64)
        return self.op("Loop", count, self.constant(True), *state, dtype=kinds, body=body)

    def has_finite(self, op_type: str, *values: Value) -> Any:
        """Whether a reduction of all elements is finite. A sum is the quickest search for NaN."""
        totals = (self.op(op_type, x.to(dtypes.accumulator(x.dtype)), keepdims=0) for x in values)
        return abs(functools.reduce(operator.add, totals)) < inf

    def checked(self, value: Value, holds: Value, message: str) -> Any:
        """`value`, but a run fails with `message` unless all of `holds` is true.

        ONNX has no assertions, so this looks up the count of failures in a table of one row.
        """
        if holds.constant is not None and holds.constant.all():
            return value
        failures = self.op("ReduceSum", (~holds).to(dtypes.int64), keepdims=0)
        one = self._node("Gather", "", (self.ints([1]), failures), {}, [dtypes.int64])[0]
        one.node.label = message
        sizes = self.op("Shape", value, dtype=dtypes.int64) * one
        result = self.op("Reshape", value, sizes, allowzero=1)
        result.shape, result.quantizer, result.is_checked = value.shape, value.quantizer, True
        return result

    def reshape(self, value: Value, shape: Sequence[Any]) -> Any:
        sizes = [each.node.expr if isinstance(each, Symbolic) else each for each in shape]
        unknown = [each for each in sizes if isinstance(each, Expr)]
        if len(unknown) == 1 and 0 not in sizes and -1 not in sizes:
            shape, unknown = [-1 if isinstance(each, Expr) else each for each in sizes], []
        while value.node is not None and value.node.op_type == "Reshape" and not value.is_checked:
            value = value.node.inputs[0]
        # By default a zero would stand for the input's size.
        options: Any = {"allowzero": 1} if unknown or 0 in sizes else {}
        return self.op("Reshape", value, self.ints(shape), **options)

    def transpose(self, value: Value, order: Sequence[int]) -> Any:
        if value.node is not None and value.node.op_type == "Transpose":
            order = [value.node.attributes["perm"][each] for each in order]
            value = value.node.inputs[0]
        if list(order) == sorted(order):
            return value
        return self.op("Transpose", value, perm=list(order))

    def expand(self, value: Value, shape: Sequence[Any]) -> Any:
        return self.op("Expand", value, self.ints(shape))

    def unsqueeze(self, value: Value, *dims: int) -> Any:
        return self.op("Unsqueeze", value, self.ints(dims)) if dims else value

    def squeeze(self, value: Value, *dims: int) -> Any:
        return self.op("Squeeze", value, self.ints(dims)) if dims else value

    def concat(self, parts: Sequence[Value], dim: int) -> Any:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=dim)

    def gather(self, value: Value, index: Any, dim: int) -> Any:
        return self.op("Gather", value, self.tensor(index, dtypes.int64), axis=dim)

    def slice(self, value: Value, dim: int, start: Any, end: Any, step: Any = 1) -> Any:
        return self.op("Slice", value, *(self.ints([each]) for each in (start, end, dim, step)))

    def arange(self, count: Any) -> Any:
        if isinstance(count, int) and count <= SMALL**2 // 16:
            return self.constant(np.arange(count))
        return self.op("Range", *(self.tensor(each, dtypes.int64) for each in (0, count, 1)))

    def reduce(self, op_type: str, value: Value, dims: Sequence[int], keepdim: bool) -> Any:
        if not dims:
            return value
        if op_type == "ReduceSum" or self.opset >= 18:
            return self.op(op_type, value, self.ints(dims), keepdims=int(keepdim))
        return self.op(op_type, value, axes=list(dims), keepdims=int(keepdim))

    def packed(self, value: Complex) -> Any:
        """The parts along a new last dimension, which is how files take and give them."""
        return self.concat([self.unsqueeze(part, -1) for part in (value.real, value.imag)], -1)

    def unpacked(self, value: Value) -> Complex:
        return Complex(self.gather(value, 0, -1), self.gather(value, 1, -1))
