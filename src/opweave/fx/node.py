"""`Node`: one input, attribute, call or output of a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from opweave.core.dispatch.base import OperatorBase
from opweave.core.dispatch.namespaces import OpOverloadPacket
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.tags import Tag
from opweave.core.pytree import is_namedtuple_instance
from opweave.core.tensor import Tensor
from opweave.fx.naming import qualified_name
from opweave.operators import predicates

if TYPE_CHECKING:
    from opweave.fx.graph import Graph

Argument = Any
Target = Any
Function = TypeVar("Function", bound=Callable[..., Any])
OPCODES = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")

IN_PLACE = {
    f"i{name}": getattr(operator, f"i{name}")
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
        *("matmul", "lshift", "rshift", "and", "or", "xor"),
    )
}
_side_effectful_functions: set[Any] = {
    *IN_PLACE.values(),
    *(operator.setitem, operator.delitem, setattr, print),
    *(predicates._assert, predicates._check, predicates._check_is_size),
}


def has_side_effect(fn: Function) -> Function:
    """Keep calls to `fn` in graphs even when nothing uses their result."""
    _side_effectful_functions.add(fn)
    return fn


def map_aggregate(a: Argument, fn: Callable[[Any], Any]) -> Argument:
    """`a` with `fn` applied to each value in its tuples, lists, dicts and slices."""
    if a is None or type(a) is int or type(a) is Node:  # by far the most common
        return fn(a)
    if isinstance(a, (tuple, list)):
        items = [fn(x) if type(x) is Node or type(x) is int else map_aggregate(x, fn) for x in a]
        if isinstance(a, list):
            return items
        return (
            type(a)(*items) if type(a) is not tuple and is_namedtuple_instance(a) else tuple(items)
        )
    if isinstance(a, (dict, Mapping)):
        return {key: map_aggregate(value, fn) for key, value in a.items()}
    if isinstance(a, slice):
        return slice(*map_aggregate((a.start, a.stop, a.step), fn))
    return fn(a)


def map_arg(a: Argument, fn: Callable[[Node], Any]) -> Argument:
    """`a` with `fn` applied to each node in it."""
    return map_aggregate(a, lambda value: fn(value) if isinstance(value, Node) else value)


def _overloads(target: Any) -> Sequence[OpOverload]:
    if isinstance(target, OpOverload):
        return (target,)
    if isinstance(target, OpOverloadPacket) or hasattr(target, "_forms"):
        return [each for each in target._forms.overloads() if Tag.out not in each.tags]
    return ()


def _acts(op: OpOverload, random_too: bool) -> bool:
    if op.written or op.effect is not None or not op._schema.returns:
        return True
    return random_too and Tag.nondeterministic_seeded in op.tags


class Node:
    """A step of a graph. Assigning to `args` or `kwargs` keeps the `users` of other nodes right."""

    def __init__(
        self,
        graph: Graph,
        name: str,
        op: str,
        target: Target,
        args: Sequence[Argument],
        kwargs: Mapping[str, Argument],
        return_type: Any = None,
    ) -> None:
        if op not in OPCODES:
            raise AssertionError(f"a node's op is one of {OPCODES}, not {op!r}")
        if not (callable(target) if op == "call_function" else isinstance(target, str)):
            needed = "callable" if op == "call_function" else "a string"
            raise ValueError(f"the target of a {op} node must be {needed}, not {target!r}")
        self.graph, self.name, self.op, self.target = graph, name, op, target
        self.type = return_type
        self.meta: dict[str, Any] = {}
        self.users: dict[Node, None] = {}
        self._inputs: dict[Node, None] = {}
        self._prev = self._next = self
        self._erased = False
        self._set_arguments(args, kwargs)

    def _set_arguments(self, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> None:
        for used in self._inputs:
            del used.users[self]
        self._inputs = {}

        def use(value: Any) -> Any:
            if isinstance(value, Node):
                self._inputs[value] = value.users[self] = None
            return value

        self._args: tuple[Argument, ...] = map_aggregate(tuple(args), use)
        self._kwargs: dict[str, Argument] = map_aggregate(kwargs, use) if kwargs else {}

    @property
    def args(self) -> tuple[Argument, ...]:
        return self._args

    @args.setter
    def args(self, args: Sequence[Argument]) -> None:
        self._set_arguments(args, self._kwargs)

    @property
    def kwargs(self) -> Mapping[str, Argument]:
        return MappingProxyType(self._kwargs)

    @kwargs.setter
    def kwargs(self, kwargs: Mapping[str, Argument]) -> None:
        self._set_arguments(self._args, kwargs)

    @property
    def all_input_nodes(self) -> list[Node]:
        return list(self._inputs)

    @property
    def next(self) -> Node:
        return self._next

    @property
    def prev(self) -> Node:
        return self._prev

    @property
    def stack_trace(self) -> str | None:
        return self.meta.get("stack_trace")

    def prepend(self, x: Node) -> None:
        """Move `x` to just before this node."""
        if x.graph is not self.graph or x._erased or self._erased:
            raise AssertionError(f"{x} and {self} are not nodes of one graph")
        if x is not self:
            x._unlink()
            x._prev, x._next = self._prev, self
            self._prev._next = x
            self._prev = x

    def append(self, x: Node) -> None:
        """Move `x` to just after this node."""
        self._next.prepend(x)

    def _unlink(self) -> None:
        # Its own links stay, so that a loop which stands on this node can go on.
        self._prev._next, self._next._prev = self._next, self._prev

    def update_arg(self, idx: int, arg: Argument) -> None:
        args = list(self._args)
        args[idx] = arg
        self.args = args

    def insert_arg(self, idx: int, arg: Argument) -> None:
        self.args = (*self._args[:idx], arg, *self._args[idx:])

    def update_kwarg(self, key: str, arg: Argument) -> None:
        self.kwargs = {**self._kwargs, key: arg}

    def replace_input_with(self, old_input: Node, new_input: Node) -> None:
        arguments = (self._args, self._kwargs)
        self._set_arguments(*map_arg(arguments, lambda n: new_input if n is old_input else n))

    def replace_all_uses_with(
        self,
        replace_with: Node,
        delete_user_cb: Callable[[Node], bool] | None = None,
        *,
        propagate_meta: bool = False,
    ) -> list[Node]:
        """Point this node's users, or those that the callback picks, at another. Returns them."""
        if propagate_meta:
            if replace_with.meta:
                raise AssertionError(f"{replace_with} already has meta: {list(replace_with.meta)}")
            replace_with.meta.update(self.meta)
        changed = [user for user in self.users if delete_user_cb is None or delete_user_cb(user)]
        for user in changed:
            user.replace_input_with(self, replace_with)
        return changed

    def is_impure(self, impure_random: bool = True) -> bool:
        """Whether the node must run even if nothing uses its value."""
        if self.op in ("placeholder", "output"):
            return True
        if self.op == "get_attr":
            return False
        if self.op == "call_module":
            return self._module_acts(self.target, impure_random)
        if self._kwargs.get("inplace") or self._kwargs.get("out") is not None:
            return True
        target, name = self.target, getattr(self.target, "__name__", self.target)
        if self.op == "call_method":
            target = getattr(Tensor, target, None)
        elif target in _side_effectful_functions:
            return True
        if overloads := _overloads(target):
            return any(_acts(each, impure_random) for each in overloads)
        if isinstance(target, OperatorBase):
            branches = (each.target for each in self._inputs if each.op == "get_attr")
            return any(self._module_acts(each, impure_random) for each in branches)
        if getattr(target, "__module__", None) in ("_operator", "operator"):
            return False
        name = str(name)
        writes = name == "backward" or (name.endswith("_") and not name.endswith("__"))
        return writes or (impure_random and "dropout" in name)

    def _module_acts(self, path: str, impure_random: bool) -> bool:
        if self.graph.owning_module is None:
            return self.op == "call_module"
        module = fetch(self.graph.owning_module, path)
        if (nodes := getattr(getattr(module, "graph", None), "nodes", None)) is not None:
            return any(each.is_impure(impure_random) for each in nodes if each.op[:4] == "call")
        return bool(getattr(module, "_is_impure", False) or getattr(module, "inplace", False))

    def format_node(self) -> str:
        """The node's line in a printed graph."""
        if self.op == "output":
            return f"return {self._args[0]!r}"
        target = qualified_name(self.target) if callable(self.target) else self.target
        head = f"%{self.name} : [num_users={len(self.users)}] = {self.op}[target={target}]"
        if self.op in ("placeholder", "get_attr"):
            return head + (f"(default={self._args[0]!r})" if self._args else "")
        args, kwargs = map_arg((self._args, self._kwargs), lambda node: _Text(f"%{node.name}"))
        keywords = ", ".join(f"{key}: {value!r}" for key, value in kwargs.items())
        return f"{head}(args = {args!r}, kwargs = {{{keywords}}})"

    def __repr__(self) -> str:
        return self.name


class _Text(str):
    __repr__ = str.__str__


def fetch(root: Any, path: str) -> Any:
    """The attribute of `root` at a dotted path."""
    for name in path.split("."):
        try:
            root = getattr(root, name)
        except AttributeError:
            raise RuntimeError(f"the graph refers to {path!r}, but {name!r} is missing") from None
    return root


def written_by(node: Node) -> list[Node]:
    """The arguments that a node writes to."""
    found: list[Node] = []
    for place in getattr(node.target, "written", ()):
        name = node.target._schema.arguments[place].name
        map_arg(node.args[place] if place < len(node.args) else node.kwargs.get(name), found.append)
    return found
