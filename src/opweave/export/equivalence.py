"""Proves that two graphs compute the same, at all the sizes of a region.

Each value gets a number that stands for how it is computed, with sizes simplified by what holds in
the region. A call that leaves the elements as they are there, such as a slice of everything,
passes its operand's number on. Equal numbers and shapes mean equal values, whatever the data.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from opweave.core import dtypes
from opweave.core.dispatch.overload import OpOverload
from opweave.core.geometry import wrap_dim
from opweave.core.symbolic import Expr, Symbol, Symbolic, Term, fold, free_symbols
from opweave.core.symbolic.algebra import apply
from opweave.core.symbolic.facts import Facts
from opweave.core.tensor import Tensor
from opweave.fx.graph import Graph
from opweave.fx.graph_module import GraphModule
from opweave.fx.node import Node, fetch, map_arg


class Form(NamedTuple):
    """A tensor: the number of its elements in row-major order, its sizes and its dtype."""

    elements: int
    shape: tuple[Term, ...]
    dtype: dtypes.dtype


Arguments = dict[str, Any]
# Given the result's shape and the arguments: whether the elements are those of the first argument.
Rule = Callable[["Numbering", tuple[Term, ...], Arguments], bool]
_KEEPS: dict[str, Rule] = {}


def _keeps(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _KEEPS.update(dict.fromkeys(names, rule))
        return rule

    return register


def _first(args: Arguments) -> Any:
    return next(iter(args.values()))


def _is_single(x: Form, dims: Any) -> bool:
    """Whether there is one element along `dims`. None stands for all."""
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return not x.shape or all(x.shape[dim] == 1 for dim in dims)


def _keeps_order(x: Form, order: Sequence[int]) -> bool:
    moved = [dim for dim in order if x.shape[dim] != 1]
    return moved == sorted(moved)


_keeps("alias", "clone", "contiguous", "lift_fresh", "_to_copy", "to", "type_as")(lambda *_: True)
_keeps("view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze")(lambda *_: True)


@_keeps("slice", "select", "expand", "repeat", "tile")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    return numbering.count(shape) == numbering.count(_first(args).shape)


@_keeps("pad", "constant_pad_nd")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    return all(each == 0 for each in args["pad"])


@_keeps("permute")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    return _keeps_order(_first(args), [wrap_dim(dim, len(shape)) for dim in args["dims"]])


@_keeps("transpose")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    first, second = (wrap_dim(args[name], len(shape)) for name in ("dim0", "dim1"))
    order = [{first: second, second: first}.get(dim, dim) for dim in range(len(shape))]
    return _keeps_order(_first(args), order)


@_keeps("flip", "roll", "cumsum", "cumprod", "sum", "mean", "prod", "amax", "amin")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    return _is_single(_first(args), args.get("dim", args.get("dims")))


@_keeps("dropout")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    return args["train"] is False


@_keeps("tril")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    return numbering.holds("ge", args["diagonal"], apply("sub", shape[-1], 1))


@_keeps("triu")
def _(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
    return numbering.holds("le", args["diagonal"], apply("sub", 1, shape[-2]))


def _neutral(number: int, kinds: str) -> Rule:
    def rule(numbering: Numbering, shape: tuple[Term, ...], args: Arguments) -> bool:
        is_plain = args.get("alpha", 1) == 1 and args.get("rounding_mode") is None
        return is_plain and args["other"] == number and _first(args).dtype.kind in kinds

    return rule


_keeps("add", "sub")(_neutral(0, "iu"))  # -0.0 + 0 is 0.0
_keeps("mul", "div")(_neutral(1, "iuf"))

# These take only the dtype and sizes of their first argument.
_IMITATORS = ("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like")
# What these give depends on how their first argument lies in memory.
_ADDRESSED = ("as_strided", "as_strided_scatter", "as_strided_copy")


class Numbering:
    """Numbers the values of graphs. With `values_only`, gradients and effects don't count."""

    def __init__(self, facts: Facts, *, values_only: bool = False) -> None:
        self.facts, self.values_only = facts, values_only
        self._numbers: dict[Hashable, int] = {}
        self._counts: dict[tuple[Term, ...], Term] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def count(self, shape: tuple[Term, ...]) -> Term:
        if shape not in self._counts:
            self._counts[shape] = self.facts.simplify(apply("mul", 1, *shape))
        return self._counts[shape]

    def holds(self, comparison: str, left: Term, right: Term) -> bool:
        return self.facts.simplify(apply(comparison, left, right)) is True

    def of(self, root: Any, graph: Graph, inputs: Mapping[Node, Hashable]) -> Hashable:
        """What the graph returns and does. `inputs` has a key for each placeholder."""
        return _Walk(self, root, {}).run(graph, inputs)


class _Walk:
    def __init__(self, numbering: Numbering, root: Any, unbacked: dict[Symbol, Symbol]) -> None:
        self.numbering, self.root = numbering, root
        self.values: dict[Node, Any] = {}
        self.effects: list[int] = []
        # A size that depends on data is named after the value that it was first seen in.
        self.unbacked = unbacked
        self._terms: dict[Term, Term] = {}
        self._shapes: dict[int, tuple[Term, ...]] = {}

    def run(self, graph: Graph, inputs: Mapping[Node, Hashable]) -> Hashable:
        for node in graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self._described(("input", inputs[node]), node.meta["val"])
            elif node.op == "get_attr":
                self.values[node] = self._attribute(fetch(self.root, node.target))
            elif node.op == "call_function":
                self.values[node] = self._call(node)
        results = _frozen(map_arg(graph.output_node().args[0], self.values.__getitem__))
        return results, () if self.numbering.values_only else tuple(self.effects)

    def _attribute(self, value: Any) -> Hashable:
        if isinstance(value, GraphModule):
            inputs = {node: i for i, node in enumerate(value.graph.find_nodes(op="placeholder"))}
            return _Walk(self.numbering, value, dict(self.unbacked)).run(value.graph, inputs)
        return (
            self._described(constant_key(value), value) if isinstance(value, Tensor) else id(value)
        )

    def _term(self, value: Any, origin: Hashable) -> Any:
        if not isinstance(value, Symbolic):
            return value
        if (term := value.node.original) in self._terms:
            return self._terms[term]
        env, symbols = value.node.shape_env, term.free_symbols
        for symbol in symbols - env.hints.keys() - self.unbacked.keys():
            is_defined = term is symbol or (term.kind is bool and len(symbols) == 1)
            name = f"#{self.numbering.number(origin if is_defined else object())}"
            self.unbacked[symbol] = Symbol(name, symbol.kind)
        return self._renamed(term)

    def _shape(self, value: Tensor, origin: Hashable) -> tuple[Term, ...]:
        # Repeated calls share one tuple of sizes, which the graph keeps alive.
        if (shape := self._shapes.get(id(value._shape))) is None:
            shape = tuple([self._term(size, (origin, i)) for i, size in enumerate(value._shape)])
            self._shapes[id(value._shape)] = shape
        return shape

    def _renamed(self, term: Term) -> Term:
        def rebuild(node: Expr, args: list[Term]) -> Term:
            return apply(node.op, *args)

        if term not in self._terms:
            renamed = fold(term, lambda each: self.unbacked.get(each, each), rebuild)
            self._terms[term] = self.numbering.facts.simplify(renamed)
        return self._terms[term]

    def _described(self, key: Hashable, value: Any) -> Any:
        number = self.numbering.number(key)
        if isinstance(value, tuple | list):
            return [self._described((number, i), each) for i, each in enumerate(value)]
        if not isinstance(value, Tensor):
            return self._term(value, number)
        shape = self._shape(value, number)
        return Form(self.numbering.number("nothing") if 0 in shape else number, shape, value._dtype)

    def _call(self, node: Node) -> Any:
        op, value = node.target, node.meta.get("val")
        if op is operator.getitem:
            return self.values[node.args[0]][node.args[1]]
        if (term := node.meta.get("term")) is not None and self._knows(term, value):
            return self._renamed(term)
        args = [self._argument(each) for each in node.args]
        kwargs = {name: self._argument(each) for name, each in node.kwargs.items()}
        if not isinstance(op, OpOverload) or op.namespace != "aten":
            named: Arguments = {str(place): each for place, each in enumerate(args)} | kwargs
        else:
            name, named = op._opname, _by_name(op, args, kwargs)
            if isinstance(value, Tensor) and (kept := self._kept(name, named, value)):
                return kept
            self._normalize(node, name, named)
        key: Hashable = op, tuple(named), *map(_frozen, named.values())
        if node.is_impure() and not _is_certain(named):
            # Each random draw is a value of its own, and the order of effects matters.
            key = key, len(self.effects)
            self.effects.append(self.numbering.number(key))
        return self._described(key, value)

    def _argument(self, given: Any) -> Any:
        if isinstance(given, Node):
            return self.values[given]
        return [*map(self._argument, given)] if isinstance(given, tuple | list) else given

    def _knows(self, term: Term, value: Any) -> bool:
        backed = value.node.shape_env.hints if isinstance(value, Symbolic) else ()
        return all(each in backed or each in self.unbacked for each in free_symbols(term))

    def _kept(self, name: str, args: Arguments, value: Tensor) -> Form | None:
        """The result, if its elements are those of an operand."""
        source, rule = _first(args) if args else None, _KEEPS.get(name)
        if name in ("cat", "stack"):
            parts = [each for each in args["tensors"] if 0 not in each.shape]
            source, rule = (parts[0], lambda *_: True) if len(parts) == 1 else (None, None)
        elif name == "copy":
            source, rule = args["src"], _KEEPS["expand"]
            args = {"self": source}
        elif name == "detach" and self.numbering.values_only:
            rule = _KEEPS["alias"]
        if rule is None or not isinstance(source, Form) or source.dtype is not value._dtype:
            return None
        shape = self._shape(value, object())
        is_kept = rule(self.numbering, shape, args) and 0 not in shape
        return Form(source.elements, shape, source.dtype) if is_kept else None

    def _normalize(self, node: Node, name: str, args: Arguments) -> None:
        """Drop from the arguments what makes no difference to the result."""
        if name == "cat":
            args["tensors"] = [each for each in args["tensors"] if 0 not in each.shape]
        elif name == "scaled_dot_product_attention" and args["key"].shape[-2] in (0, 1):
            args["is_causal"] = False  # every query sees the first key
        elif name in _IMITATORS:
            args["self"] = None
        elif name in ("type_as", "to") and isinstance(args.get("other"), Form):
            args["other"] = None
        elif name in _ADDRESSED:
            source = node.args[0].meta["val"]
            args["layout"] = [self._term(x, object()) for x in (*source.stride(), source._offset)]


def _is_certain(args: Arguments) -> bool:
    """Whether a call that may draw random numbers is told not to."""
    return args.get("dropout_p") == 0 or False in (args.get("train"), args.get("training"))


@functools.cache
def _defaults(op: OpOverload) -> Arguments:
    return {each.name: each.default_value for each in op._schema.arguments}


def _by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _frozen(value: Any) -> Hashable:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if value is None or type(value) in (Form, int, Expr, Symbol):
        return value
    if isinstance(value, tuple | list):
        return tuple([_frozen(each) for each in value])
    if isinstance(value, Mapping):
        return frozenset([(key, _frozen(each)) for key, each in value.items()])
    return (repr(value), "number") if isinstance(value, bool | float | complex) else value


def constant_key(tensor: Tensor) -> Hashable:
    """Equal for constants with the same values, as each trace makes its own."""
    if tensor._array is None:  # a meta tensor, or a conjugate view
        return id(tensor)
    return tensor._dtype, tensor._shape, tensor._array.tobytes()
