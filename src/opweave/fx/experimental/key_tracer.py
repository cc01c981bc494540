"""`PythonKeyTracer`: knows which node of a graph holds each tensor, number and object."""

from __future__ import annotations

import operator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from opweave.core.dispatch.script_objects import FakeScriptObject
from opweave.core.identity import IdentityMap
from opweave.core.storage import UntypedStorage
from opweave.core.symbolic import ShapeEnv, Symbolic
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor, autograd_state
from opweave.fake import FakeTensorMode, is_fake
from opweave.fake.tensor import fake_of
from opweave.fx._symbolic_trace import Tracer
from opweave.fx.experimental.sizes import SizeNodes
from opweave.fx.graph import Graph
from opweave.fx.node import Argument, Node, map_aggregate

_LITERALS = frozenset((type(None), bool, int, float))


class PythonKeyTracer(Tracer):
    """Builds a graph from calls on real or fake tensors. Each node gets a `meta["val"]`."""

    def __init__(self, fake_mode: FakeTensorMode | None = None) -> None:
        super().__init__(autowrap_modules=())
        self.graph = Graph()
        self._last_input = self.graph._root
        # Where the tensors are real, this mode makes only their descriptions.
        self.fake_mode = fake_mode or FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        self.sizes = SizeNodes(self.graph, self.from_outside)
        self._nodes: IdentityMap[Node] = IdentityMap()
        self._on_storage: WeakKeyDictionary[UntypedStorage, list[Node]] = WeakKeyDictionary()
        self._captured_grads: list[tuple[Tensor, Tensor | None]] = []
        # What autograd saved inside calls that were recorded whole.
        self.saved_inside: WeakSet[UntypedStorage] = WeakSet()

    def described(self, value: Any) -> Any:
        """A value as it is now, with fakes for tensors, and outside any autograd graph."""
        if not isinstance(value, Tensor):
            return value
        return fake_of(value, getattr(value, "fake_mode", self.fake_mode), value._keys)

    def track(self, value: Any, node: Node) -> None:
        """From now on, `value` is that of `node`."""
        if isinstance(value, Tensor):
            self.track_tensor(value, node)
            self.sizes.note_tensor(value, node)
            return
        if isinstance(value, Symbolic):
            self.sizes.note_number(value, node)
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                if item is not None:
                    self.track(item, self.graph.call_function(operator.getitem, (node, index)))
        elif hasattr(value, "_script_name"):
            self._nodes[value] = node
        node.meta["val"] = map_aggregate(value, self.described)

    def track_tensor(self, value: Tensor, node: Node) -> None:
        """`track`, where other nodes already give the tensor's sizes."""
        self._nodes[value] = node
        self._on_storage.setdefault(value.untyped_storage(), []).append(node)
        node.meta["val"] = self.described(value)

    def add_input(self, value: Any, name: str) -> Node:
        with self.graph.inserting_after(self._last_input):
            node = self._last_input = self.graph.placeholder(name)
        node.target = node.name
        self._track_source(value, node)
        return node

    def _track_source(self, value: Any, node: Node) -> None:
        self.track(value, node)
        if isinstance(value, Tensor) and value.requires_grad and not value.is_inference():
            node.meta["val"].requires_grad = True

    def is_tracked(self, value: Any) -> bool:
        return self._nodes.get(value) is not None

    def from_outside(self, value: Any) -> Node:
        """The node for a value that no traced call made: an attribute of the root."""
        if isinstance(value, Tensor) and value.untyped_storage() in self.saved_inside:
            raise NotImplementedError(
                "a backward pass needs a value from inside a composite that the graph keeps "
                "whole: use func.grad, or trace without pre_dispatch"
            )
        if isinstance(value, Symbolic) or is_fake(value):
            raise RuntimeError(
                f"{value!r} comes from neither the trace's inputs nor a call that it recorded"
            )
        real = value.real_obj if isinstance(value, FakeScriptObject) else value
        node = super().create_arg(real)
        if isinstance(real, Tensor) and real.is_leaf:
            self._captured_grads.append((real, real._grad))
        self._track_source(value, node)
        return node

    def restore_grads(self) -> None:
        """Take back the fake gradients that a backward pass left on captured real tensors."""
        for tensor, before in self._captured_grads:
            if is_fake(tensor._grad):
                autograd_state(tensor).grad = before

    def _twin(self, tensor: Tensor) -> Node | None:
        """The node of a tensor that this is a shallow copy of, as `Parameter` makes."""
        for node in self._on_storage.get(tensor.untyped_storage(), ()):
            other = node.meta["val"]
            if (
                other._shape is tensor._shape
                and other._strides is tensor._strides
                and other._dtype is tensor._dtype
                and known(other._offset == tensor._offset)
            ):
                return node
        return None

    def create_arg(self, a: Any) -> Argument:
        if type(a) in _LITERALS:
            return a
        if type(a) is tuple or type(a) is list:
            return type(a)([self.create_arg(each) for each in a])
        if isinstance(a, Symbolic):
            return self.sizes.node_for(a)
        if isinstance(a, Tensor):
            return self._nodes.get(a) or self._twin(a) or self.from_outside(a)
        if hasattr(a, "_script_name"):
            return self._nodes.get(a) or self.from_outside(a)
        return super().create_arg(a)

    def add_constant(self, value: Tensor) -> Node:
        node = self.graph.get_attr(self.path_of(value, "_tensor_constant"))
        node.meta["val"] = self.described(value)
        return node
