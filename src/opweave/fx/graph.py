"""`Graph`: an ordered list of nodes, and the ways to edit it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from opweave.core.dispatch import public
from opweave.core.dispatch.binding import Style
from opweave.fx.codegen import PythonCode, TreeSignature, Writer
from opweave.fx.naming import Namespace, name_for, qualified_name
from opweave.fx.node import Argument, Node, Target, fetch, map_aggregate, map_arg
from opweave.nn.modules.module import Module

Args = Sequence[Argument] | None
Kwargs = Mapping[str, Argument] | None
_NO_DEFAULT = inspect.Signature.empty


class NodeList:
    """A graph's nodes in order. The graph may be edited while they are visited."""

    def __init__(self, graph: Graph, link: str = "_next") -> None:
        self._graph, self._link = graph, link

    def __len__(self) -> int:
        return self._graph._length

    def __iter__(self) -> Iterator[Node]:
        node = root = self._graph._root
        while (node := getattr(node, self._link)) is not root:
            if not node._erased:
                yield node

    def __reversed__(self) -> Iterator[Node]:
        return iter(NodeList(self._graph, "_prev"))


class _Saved:
    """In a pickle, a node by its position."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Operator(NamedTuple):
    """In a pickle, an operator's public function, which may have no top-level name."""

    name: str


class Graph:
    """A function as a list of nodes, each of which may use those before it."""

    def __init__(self, owning_module: Module | None = None, tracer_cls: type | None = None) -> None:
        self.owning_module, self._tracer_cls = owning_module, tracer_cls
        # Set where the function takes and returns trees, whose leaves are the graph's own.
        self.trees: TreeSignature | None = None
        self._root = Node(self, "", "output", "", (), {})
        self._insert: Callable[[Node], None] = self._root.prepend
        self._namespace = Namespace()
        self._length = 0

    @property
    def nodes(self) -> NodeList:
        return NodeList(self)

    def find_nodes(self, *, op: str, target: Target = None, sort: bool = True) -> list[Node]:
        return [n for n in self.nodes if n.op == op and (target is None or n.target == target)]

    def output_node(self) -> Node:
        if (found := next((n for n in reversed(self.nodes) if n.op == "output"), None)) is None:
            raise RuntimeError("the graph has no output node")
        return found

    def create_node(
        self,
        op: str,
        target: Target,
        args: Args = None,
        kwargs: Kwargs = None,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        """Add a node at the insertion point, which is the end unless it was moved."""
        name = self._namespace.create_name(name or name_for(target))
        node = Node(self, name, op, target, args or (), kwargs or {}, type_expr)
        self._insert(node)
        self._length += 1
        return node

    def placeholder(
        self, name: str, type_expr: Any = None, default_value: Any = _NO_DEFAULT
    ) -> Node:
        args = () if default_value is _NO_DEFAULT else (default_value,)
        return self.create_node("placeholder", name, args, None, name.lstrip("*"), type_expr)

    def get_attr(self, qualified_name: str, type_expr: Any = None) -> Node:
        return self.create_node("get_attr", qualified_name, type_expr=type_expr)

    def call_function(
        self,
        the_function: Callable[..., Any],
        args: Args = None,
        kwargs: Kwargs = None,
        type_expr: Any = None,
        name: str | None = None,
    ) -> Node:
        return self.create_node("call_function", the_function, args, kwargs, name, type_expr)

    def call_method(
        self, method_name: str, args: Args = None, kwargs: Kwargs = None, type_expr: Any = None
    ) -> Node:
        return self.create_node("call_method", method_name, args, kwargs, None, type_expr)

    def call_module(
        self, module_name: str, args: Args = None, kwargs: Kwargs = None, type_expr: Any = None
    ) -> Node:
        return self.create_node("call_module", module_name, args, kwargs, None, type_expr)

    def output(self, result: Argument, type_expr: Any = None) -> Node:
        return self.create_node("output", "output", (result,), type_expr=type_expr)

    def erase_node(self, to_erase: Node) -> None:
        """Remove a node that nothing uses."""
        if to_erase.users:
            raise RuntimeError(f"can't erase {to_erase}, which is used by {list(to_erase.users)}")
        if to_erase.graph is not self:
            raise RuntimeError(f"can't erase {to_erase}, which belongs to another graph")
        if not to_erase._erased:
            to_erase._unlink()
            to_erase._erased = True
            to_erase._set_arguments(*map_arg((to_erase.args, to_erase.kwargs), lambda _: None))
            self._length -= 1

    def _inserting(self, node: Node, insert: Callable[[Node], None]) -> AbstractContextManager[Any]:
        if node.graph is not self:
            raise AssertionError(f"{node} belongs to another graph")
        restore = ExitStack()
        restore.callback(setattr, self, "_insert", self._insert)
        self._insert = insert
        return restore

    def inserting_before(self, n: Node | None = None) -> AbstractContextManager[Any]:
        """Add nodes before `n`, or at the start: from now on, or for a `with` block."""
        return self.inserting_after(self._root) if n is None else self._inserting(n, n.prepend)

    def inserting_after(self, n: Node | None = None) -> AbstractContextManager[Any]:
        """Add each node right after `n`, or at the end: from now on, or for a `with` block."""
        return self.inserting_before(self._root) if n is None else self._inserting(n, n.append)

    def node_copy(self, node: Node, arg_transform: Callable[[Node], Any] = lambda x: x) -> Node:
        """Add a copy of a node. `arg_transform` gives this graph's twins of those that it uses."""
        args, kwargs = map_arg((node.args, node.kwargs), arg_transform)
        twin = self.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        twin.meta = dict(node.meta)
        return twin

    def graph_copy(
        self, g: Graph, val_map: dict[Node, Any], return_output_node: bool = False
    ) -> Any:
        """Add the nodes of `g` that `val_map` lacks, noting them there. Returns its result."""
        for node in list(g.nodes):
            if node.op == "output":
                result = map_arg(node.args[0], val_map.__getitem__)
                return (result, node) if return_output_node else result
            if node not in val_map:
                val_map[node] = self.node_copy(node, val_map.__getitem__)
        return None

    def lint(self) -> None:
        """Check that every node follows those that it uses, and that its target exists."""
        seen: set[Node] = set()
        names: set[str] = set()
        for node in self.nodes:
            for used in node.all_input_nodes:
                if used not in seen:
                    fault = "is not defined yet" if used.graph is self else "is in another graph"
                    raise RuntimeError(f"{node} uses {used}, which {fault}")
            if node.name in names:
                raise RuntimeError(f"two nodes are named {node.name!r}")
            if self.owning_module is not None and node.op in ("get_attr", "call_module"):
                found = fetch(self.owning_module, node.target)
                if node.op == "call_module" and not isinstance(found, Module):
                    raise RuntimeError(f"{node} calls {node.target!r}, which is not a module")
            seen.add(node)
            names.add(node.name)

    def eliminate_dead_code(self, is_impure_node: Callable[[Node], bool] | None = None) -> bool:
        """Erase unused nodes, except writes, random draws and effects. True if any went."""
        self.lint()
        before = self._length
        for node in reversed(self.nodes):
            if not node.users and not (is_impure_node or Node.is_impure)(node):
                self.erase_node(node)
        return self._length < before

    def process_inputs(self, *args: Any) -> Sequence[Any]:
        return args if self.trees is None else self.trees.in_spec.flatten_up_to(args)

    def process_outputs(self, out: Any) -> Any:
        return out if self.trees is None else self.trees.out_spec.unflatten(out)

    def python_code(self, root_module: str, *, verbose: bool = False) -> PythonCode:
        """The graph as a function `forward`. `verbose` adds each value's dtype and sizes."""
        return Writer(list(self.nodes), root_module, verbose).write(self.trees)

    def print_tabular(self) -> None:
        rows = [("opcode", "name", "target", "args", "kwargs")]
        for n in self.nodes:
            target = qualified_name(n.target) if callable(n.target) else n.target
            rows.append((n.op, n.name, target, str(n.args), str(dict(n.kwargs))))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
            print("  ".join(map(str.ljust, row, widths)).rstrip())

    def __str__(self) -> str:
        return "\n    ".join(["graph():", *(node.format_node() for node in self.nodes)])

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Graph:
        twin = Graph()
        twin.trees = self.trees
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            copies[node] = twin.node_copy(node, copies.__getitem__)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Nodes are saved in a flat list, without the example values in their `meta`."""
        places = {node: _Saved(index) for index, node in enumerate(self.nodes)}
        rows = []
        for node in places:
            target, forms = node.target, getattr(node.target, "_forms", None)
            if forms is not None and forms.style is Style.FUNCTION:
                target = _Operator(forms.name)
            arguments = map_arg((node.args, node.kwargs), places.__getitem__)
            meta = {key: value for key, value in node.meta.items() if key != "val"}
            rows.append((node.op, target, arguments, node.name, meta))
        return _restore, (rows, self.trees)


def _restore(rows: Sequence[Any], trees: TreeSignature | None) -> Graph:
    graph = Graph()
    graph.trees = trees
    nodes: list[Node] = []
    for op, target, arguments, name, meta in rows:
        args, kwargs = map_aggregate(
            arguments, lambda each: nodes[each.index] if isinstance(each, _Saved) else each
        )
        target = public.function(target.name) if isinstance(target, _Operator) else target
        nodes.append(graph.create_node(op, target, args, kwargs, name))
        nodes[-1].meta = meta
    return graph
