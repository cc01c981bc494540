"""From a functional aten graph to a `Function`, with constants folded and duplicates merged."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from opweave.compiler.constants import fold_constants
from opweave.compiler.ir import (
    Buffer,
    Call,
    Function,
    Ref,
    UnsupportedGraphError,
    frozen,
    span,
)
from opweave.compiler.sizes import Sizes
from opweave.compiler.tracing import Pass
from opweave.core import pytree
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor
from opweave.fx import Node
from opweave.fx.node import written_by
from opweave.operators.declare.spec import Spec


class _Reader:
    def __init__(self, traced: Pass, sizes: Sizes) -> None:
        self.traced, self.sizes, self.function = traced, sizes, Function()
        self.values: dict[Node, Any] = {}
        self.made: dict[Any, Any] = {}
        self.shared: set[Call] = set()  # whose results may serve any number of readers and runs
        # Memory that the caller gets or an operator writes to can't stand in for other memory.
        nodes = traced.graph.nodes
        private = [each for node in nodes for each in written_by(node)]
        private += next(reversed(nodes)).all_input_nodes
        self.private = {getattr(node.meta.get("val"), "_storage", None) for node in private}

    def read(self) -> Function:
        for node in self.traced.graph.nodes:
            if node.op == "output":
                self.function.outputs = self._arguments(node.args[0])
            elif node.op == "placeholder":
                self.values[node] = self._described(node.meta["val"])
                self.function.inputs.append(self.values[node])
            elif node.op == "get_attr":
                self.values[node] = self._attribute(node)
            else:
                self.values[node] = self._call(node)
        if self.sizes.variation is not None:
            self.function.numbers = Buffer()
            self.function.inputs.append(self.function.numbers)
        self.function.drop_dead_code()
        fold_constants(self.function, self.shared)
        return self.function

    def _arguments(self, tree: Any) -> Any:
        if isinstance(tree, Node):
            return self.values[tree]
        if isinstance(tree, list | tuple):
            return (list if isinstance(tree, list) else tuple)(map(self._arguments, tree))
        if isinstance(tree, Mapping):
            return {key: self._arguments(each) for key, each in tree.items()}
        return tree

    def _attribute(self, node: Node) -> Any:
        value = operator.attrgetter(node.target)(self.traced.root)
        if not isinstance(value, Tensor) or not isinstance(ref := self._described(value), Ref):
            return Buffer(constant=value)
        if not ref.numel:
            ref.buffer.constant = value
        else:
            self.function.captured.append((ref, value))
        return ref

    def _described(self, value: Any) -> Any:
        """New values like those of a node's `meta["val"]`."""
        try:
            if isinstance(value, Tensor) and value.is_cpu and not value.is_quantized:
                return Ref.fresh(value._dtype, *self.sizes.layout(value))
            if isinstance(value, Symbolic):
                return self.sizes(value)
        except KeyError:
            return Buffer()
        if isinstance(value, tuple | list):
            return tuple(map(self._described, value))
        return value if value is None or isinstance(value, int | float) else Buffer()

    def _view(self, source: Ref, model: Tensor, shown: Any) -> Any:
        if not isinstance(shown, Tensor):
            return tuple([self._view(source, model, each) for each in shown])
        (shape, strides), width = self.sizes.layout(shown), shown._dtype.itemsize
        offset = source.offset + self.sizes(shown._offset) * width
        offset -= self.sizes(model._offset) * model._dtype.itemsize
        length = span(shape, strides) * width
        if length and not 0 <= offset <= (source.buffer.nbytes or 0) - length:
            raise UnsupportedGraphError("a view reaches outside the tensor that it was made of")
        return Ref(source.buffer, shown._dtype, shape, strides, offset if length else 0)

    def _call(self, node: Node) -> Any:
        target, value = node.target, node.meta.get("val")
        args, kwargs = self._arguments(node.args), self._arguments(node.kwargs)
        if target is operator.getitem and type(args[0]) is tuple:
            return args[0][args[1]]
        call = Call(target, args, kwargs, None, not node.is_impure())
        is_known = all(type(each) is Ref for each in call.reads)
        if is_known and call.is_view:
            return self._view(args[0], node.args[0].meta["val"], value)
        call.results = self._described(value)
        if isinstance(value, Symbolic) and call.is_pure and not call.writes:
            return call.results
        key = None
        if call.is_builtin and is_known and call.is_pure and not self._is_private(value):
            key = (target, frozen(args), *kwargs, frozen([*kwargs.values()]))
            if key in self.made:
                return self.made[key]
            self.made[key] = call.results
            self.shared.add(call)
        if not (is_known and self._is_void(call)):
            self.function.body.append(call)
        elif key is not None:
            call.results.buffer.constant = Spec(call.results.shape, call.results.dtype).realize([])
        return call.results

    def _is_private(self, value: Any) -> bool:
        leaves = (value,) if isinstance(value, Tensor) else pytree.tree_iter(value)
        return any(isinstance(x, Tensor) and x._storage in self.private for x in leaves)

    @staticmethod
    def _is_void(call: Call) -> bool:
        """Whether it makes a tensor without elements of others without any."""
        made = call.results
        if not (call.is_builtin and call.is_pure and type(made) is Ref and made.buffer.nbytes == 0):
            return False
        return not made.varies and not any(x.numel for x in call.reads if type(x) is Ref)


def read_graph(traced: Pass, sizes: Sizes) -> Function:
    """The graph at given sizes."""
    return _Reader(traced, sizes).read()
