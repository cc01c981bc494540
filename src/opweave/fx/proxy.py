"""`Proxy`: a value that adds a node to a graph for whatever is done to it."""

from __future__ import annotations

import dataclasses
import dis
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opweave.core import pytree
from opweave.core.tensor import Tensor
from opweave.fx.codegen import BINARY, COMPARISONS, UNARY
from opweave.fx.graph import Graph
from opweave.fx.node import IN_PLACE, Argument, Node, Target, map_aggregate


class TraceError(ValueError):
    """The traced code needs a value that a proxy does not have."""


class TracerBase:
    """Turns calls on proxies into nodes of `graph`."""

    graph: Graph

    def create_node(
        self,
        kind: str,
        target: Target,
        args: Sequence[Argument],
        kwargs: Mapping[str, Argument],
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        return self.graph.create_node(kind, target, args, kwargs, name, type_expr)

    def proxy(self, node: Node) -> Proxy:
        return Proxy(node, self)

    def create_proxy(
        self,
        kind: str,
        target: Target,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        name: str | None = None,
        type_expr: Any = None,
    ) -> Proxy:
        arguments = self.create_arg(tuple(args)), self.create_arg(dict(kwargs))
        return self.proxy(self.create_node(kind, target, *arguments, name, type_expr))

    def create_arg(self, a: Any) -> Argument:
        """A value as the argument of a node."""
        if isinstance(a, Proxy):
            if a.node.graph is not self.graph:
                raise TraceError(f"{a} belongs to another trace")
            return a.node
        if dataclasses.is_dataclass(a) and not isinstance(a, type):
            given = {
                each.name: getattr(a, each.name) for each in dataclasses.fields(a) if each.init
            }
            return self.create_proxy("call_function", type(a), (), given).node
        if isinstance(a, Mapping):
            if any(isinstance(each, Proxy) for each in pytree.tree_iter(list(a))):
                raise RuntimeError("a traced value can't be the key of a dict")
            return {key: self.create_arg(value) for key, value in a.items()}
        if isinstance(a, tuple | list | slice):
            return map_aggregate(a, self.create_arg)
        if isinstance(a, Tensor):
            raise NotImplementedError(f"a {type(self).__name__} can't put a tensor in its graph")
        return a

    def to_bool(self, obj: Proxy) -> bool:
        raise TraceError(
            f"symbolically traced variables cannot be used as inputs to control flow: {obj}"
        )

    def iter(self, obj: Proxy) -> Iterator[Any]:
        raise TraceError(f"{obj} can't be iterated over, since its length is not known")

    def keys(self, obj: Proxy) -> Any:
        return Attribute(obj, "keys")()


class GraphAppendingTracer(TracerBase):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph


class Proxy:
    """Stands for the value of `node` while Python code is traced."""

    def __init__(self, node: Node, tracer: TracerBase | None = None) -> None:
        self.node = node
        self.tracer = tracer or GraphAppendingTracer(node.graph)

    def __repr__(self) -> str:
        return f"Proxy({self.node.name})"

    def __getattr__(self, name: str) -> Attribute:
        # Protocols such as NumPy's and `copy`'s are probed for, and a proxy has none of them.
        if name in ("node", "tracer") or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(f"a Proxy has no attribute {name!r}")
        return Attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_method", "__call__", (self, *args), kwargs)

    def __iter__(self) -> Iterator[Any]:
        # `a, b = proxy` says how many items there are.
        frame = sys._getframe(1)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        if dis.opname[opcode] == "UNPACK_SEQUENCE":
            return (operator.getitem(self, index) for index in range(count))
        return self.tracer.iter(self)

    def __bool__(self) -> bool:
        return self.tracer.to_bool(self)

    def __len__(self) -> int:
        raise RuntimeError(f"len({self}) is not known: call fx.wrap('len') to record it instead")

    def keys(self) -> Any:
        return self.tracer.keys(self)

    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to the proxy

    @classmethod
    def __torch_function__(
        cls,
        orig_method: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Proxy:
        tracer, kwargs = proxies_in((args, kwargs))[0].tracer, kwargs or {}
        if getattr(orig_method, "__qualname__", "").startswith("Tensor."):
            return tracer.create_proxy("call_method", orig_method.__name__, args, kwargs)
        return tracer.create_proxy("call_function", orig_method, args, kwargs)


class Deferred(Proxy):
    """A proxy whose node is made when it is first used."""

    def __init__(self, tracer: TracerBase, make: Callable[[], Proxy]) -> None:
        self.tracer, self._make = tracer, make
        self._node: Node | None = None

    @property
    def node(self) -> Node:  # type: ignore[override]
        if self._node is None:
            self._node = self._make().node
        return self._node


class Attribute(Deferred):
    """`root.attr`: a method call if it is called, and otherwise a `getattr`."""

    def __init__(self, root: Proxy, attr: str) -> None:
        tracer = root.tracer
        super().__init__(
            tracer, lambda: tracer.create_proxy("call_function", getattr, (root, attr), {})
        )
        self.root, self.attr = root, attr

    def __call__(self, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_method", self.attr, (self.root, *args), kwargs)


def proxies_in(value: Any) -> list[Proxy]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return [each for each in found if isinstance(each, Proxy)]


def _add_symbol(target: Any, reflected: bool = False) -> None:
    def method(self: Proxy, *others: Any) -> Proxy:
        args = (*others, self) if reflected else (self, *others)
        return self.tracer.create_proxy("call_function", target, args, {})

    setattr(Proxy, f"__{'r' * reflected}{target.__name__.rstrip('_')}__", method)


for _target in (*BINARY, *COMPARISONS, *UNARY, *IN_PLACE.values()):
    _add_symbol(_target)
for _target in (operator.abs, operator.getitem, operator.setitem):
    _add_symbol(_target)
for _target in BINARY:
    _add_symbol(_target, reflected=True)
