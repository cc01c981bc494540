"""Take nested containers apart into their leaves, and put them back together.

A value is a container if its exact type is registered or it is a named tuple. Anything else,
`None` included, is a leaf.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import UnionType
from typing import Any, ClassVar, NamedTuple

PyTree = Any
Context = Any
IsLeaf = Callable[[PyTree], bool] | None
FlattenFunc = Callable[[PyTree], tuple[list[Any], Context]]
UnflattenFunc = Callable[[Iterable[Any], Context], PyTree]
FlattenWithKeysFunc = Callable[[PyTree], tuple[list[tuple[Any, Any]], Context]]


class KeyEntry:
    """One step from a container to a child. Its only field is named by `__match_args__`."""

    __match_args__: ClassVar[tuple[str]]

    def _step(self) -> Any:
        return getattr(self, self.__match_args__[0])

    def get(self, parent: Any) -> Any:
        return parent[self._step()]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self._step())

    def __str__(self) -> str:
        return f"[{self._step()!r}]"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__match_args__[0]}={self._step()!r})"


class SequenceKey(KeyEntry):
    __match_args__ = ("idx",)

    def __init__(self, idx: int) -> None:
        self.idx = idx


class MappingKey(KeyEntry):
    __match_args__ = ("key",)

    def __init__(self, key: Any) -> None:
        self.key = key


class GetAttrKey(KeyEntry):
    __match_args__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def get(self, parent: Any) -> Any:
        return getattr(parent, self.name)

    def __str__(self) -> str:
        return f".{self.name}"


KeyPath = tuple[KeyEntry, ...]


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: FlattenFunc
    unflatten_fn: UnflattenFunc
    flatten_with_keys_fn: FlattenWithKeysFunc | None


SUPPORTED_NODES: dict[Any, NodeDef] = {}


def register_pytree_node(
    cls: Any,
    flatten_fn: FlattenFunc,
    unflatten_fn: UnflattenFunc,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Callable[[Context], Any] | None = None,
    from_dumpable_context: Callable[[Any], Context] | None = None,
    flatten_with_keys_fn: FlattenWithKeysFunc | None = None,
) -> None:
    """Make `cls` a container.

    `flatten_fn` returns its children and a context, from which `unflatten_fn` rebuilds it. The
    three serialization arguments only concern `treespec_dumps`, which opweave does not have.
    """
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as pytree node.")
    if (to_dumpable_context is None) != (from_dumpable_context is None):
        raise ValueError(f"{cls} needs both to_dumpable_context and from_dumpable_context, or none")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)


def _deregister_pytree_node(cls: type) -> None:
    del SUPPORTED_NODES[cls]


def _with_keys(flatten: FlattenFunc, keys: Callable[[Any], Iterable[Any]]) -> FlattenWithKeysFunc:
    def flatten_with_keys(node: PyTree) -> tuple[list[tuple[Any, Any]], Context]:
        children, context = flatten(node)
        return list(zip(keys(node), children, strict=True)), context

    return flatten_with_keys


def register_dataclass(
    cls: type,
    *,
    field_names: list[str] | None = None,
    drop_field_names: list[str] | None = None,
    serialized_type_name: str | None = None,
) -> None:
    """Make a dataclass a container of those of its constructor's fields that are not None."""
    import dataclasses  # slow to import

    dropped = drop_field_names or []
    if field_names is None:
        if not dataclasses.is_dataclass(cls):
            raise ValueError(f"{cls} is not a dataclass, so it needs field_names")
        field_names = [field.name for field in dataclasses.fields(cls) if field.init]
    names = [name for name in field_names if name not in dropped]

    def present(node: Any) -> list[str]:
        return [name for name in names if getattr(node, name) is not None]

    def flatten(node: Any) -> tuple[list[Any], Context]:
        kept = present(node)
        absent = [name for name in names if name not in kept]
        return [getattr(node, name) for name in kept], [kept, absent]

    def unflatten(children: Iterable[Any], context: Context) -> Any:
        kept, absent = context
        return cls(**_dict_unflatten(children, kept), **dict.fromkeys([*absent, *dropped]))

    with_keys = _with_keys(flatten, lambda node: map(GetAttrKey, present(node)))
    register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


def _dict_flatten(node: dict[Any, Any]) -> tuple[list[Any], Context]:
    return list(node.values()), list(node.keys())


def _dict_unflatten(values: Iterable[Any], context: Context) -> dict[Any, Any]:
    return dict(zip(context, values, strict=True))


def _mapping_keys(node: Any) -> Iterable[KeyEntry]:
    return map(MappingKey, node.keys())


def _sequence_keys(node: Any) -> Iterable[KeyEntry]:
    return map(SequenceKey, range(len(node)))


_dict_flatten_with_keys = _with_keys(_dict_flatten, _mapping_keys)


def _register_builtin(
    cls: Any, flatten: FlattenFunc, unflatten: UnflattenFunc, keys: Callable[[Any], Iterable[Any]]
) -> None:
    register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=_with_keys(flatten, keys))


_register_builtin(tuple, lambda node: (list(node), None), lambda xs, _: tuple(xs), _sequence_keys)
_register_builtin(list, lambda node: (list(node), None), lambda xs, _: list(xs), _sequence_keys)
_register_builtin(deque, lambda node: (list(node), node.maxlen), deque, _sequence_keys)
_register_builtin(dict, _dict_flatten, _dict_unflatten, _mapping_keys)
_register_builtin(
    OrderedDict,
    _dict_flatten,
    lambda xs, keys: OrderedDict(_dict_unflatten(xs, keys)),
    _mapping_keys,
)
_register_builtin(
    defaultdict,
    lambda node: (list(node.values()), [node.default_factory, list(node)]),
    lambda xs, context: defaultdict(context[0], _dict_unflatten(xs, context[1])),
    _mapping_keys,
)
_register_builtin(
    namedtuple,
    lambda node: (list(node), type(node)),
    lambda xs, cls: cls(*xs),
    lambda node: map(GetAttrKey, node._fields),
)


def is_namedtuple_instance(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields") and hasattr(value, "_make")


def _definition(tree: PyTree, is_leaf: IsLeaf = None) -> NodeDef | None:
    if is_leaf is not None and is_leaf(tree):
        return None
    definition = SUPPORTED_NODES.get(type(tree))
    if definition is None and is_namedtuple_instance(tree):
        return SUPPORTED_NODES[namedtuple]
    return definition


def tree_is_leaf(tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return _definition(tree, is_leaf) is None


class TreeSpec:
    """The structure of a tree without its leaves. A leaf's `type` is None."""

    def __init__(self, type: Any, context: Context, children_specs: Iterable[TreeSpec]) -> None:
        self.type = type
        self.context = context
        self.children_specs = list(children_specs)
        self.num_children = len(self.children_specs)
        self.num_nodes: int = 1 + sum(child.num_nodes for child in self.children_specs)
        self.num_leaves: int = (type is None) + sum(c.num_leaves for c in self.children_specs)

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self.children_specs)

    def child(self, index: int) -> TreeSpec:
        return self.children_specs[index]

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"got {len(leaves)} leaves, but {self} holds {self.num_leaves}")
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> PyTree:
        if self.type is None:
            return next(leaves)
        children = [child._build(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)

    def flatten_up_to(self, tree: PyTree) -> list[PyTree]:
        """The parts of `tree` that stand where this structure has leaves."""
        if self.type is None:
            return [tree]
        pairs = zip(self.children_specs, self._matching_children(tree), strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]

    def _matching_children(self, tree: PyTree) -> list[PyTree]:
        mappings = (dict, OrderedDict, defaultdict)
        if self.type in mappings and type(tree) in mappings:
            keys = self.context[1] if self.type is defaultdict else self.context
            if set(keys) != set(tree):
                raise ValueError(f"Node keys mismatch; expected {keys}, but got {list(tree)}.")
            return [tree[key] for key in keys]
        definition = _definition(tree)
        if definition is None or definition.type is not self.type:
            raise ValueError(f"Node type mismatch; expected {self.type}, but got {type(tree)}.")
        children, context = definition.flatten_fn(tree)
        if len(children) != self.num_children:
            raise ValueError(
                f"Node arity mismatch; expected {self.num_children}, but got {len(children)}."
            )
        if self.type is not deque and context != self.context:
            raise ValueError(f"Node context mismatch; expected {self.context}, but got {context}.")
        return children

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TreeSpec)
            and self.type is other.type
            and self.context == other.context
            and self.children_specs == other.children_specs
        )

    def __hash__(self) -> int:
        return hash((self.type, *self.children_specs))  # A context may be unhashable.

    def __repr__(self) -> str:
        if self.type is None:
            return "*"
        return f"TreeSpec({self.type.__name__}, {self.context}, {self.children_specs})"


class LeafSpec(TreeSpec):
    def __init__(self) -> None:
        super().__init__(None, None, ())


_LEAF = LeafSpec()


def treespec_leaf() -> LeafSpec:
    return _LEAF


def _flatten_into(leaves: list[Any], tree: PyTree, is_leaf: IsLeaf) -> TreeSpec:
    definition = _definition(tree, is_leaf)
    if definition is None:
        leaves.append(tree)
        return _LEAF
    children, context = definition.flatten_fn(tree)
    return TreeSpec(definition.type, context, [_flatten_into(leaves, c, is_leaf) for c in children])


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    leaves: list[Any] = []
    return leaves, _flatten_into(leaves, tree, is_leaf)


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"treespec must be a TreeSpec, not {type(treespec).__name__}")
    return treespec.unflatten(leaves)


def tree_iter(tree: PyTree, is_leaf: IsLeaf = None) -> Iterator[Any]:
    definition = _definition(tree, is_leaf)
    if definition is None:
        yield tree
    else:
        for child in definition.flatten_fn(tree)[0]:
            yield from tree_iter(child, is_leaf)


def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    return list(tree_iter(tree, is_leaf))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    return tree_leaves((args, kwargs))


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    return _flatten_into([], tree, is_leaf)


def _map_leaves(
    func: Callable[..., Any], spec: TreeSpec, leaves: list[Any], rests: Sequence[PyTree]
) -> list[Any]:
    rows = zip(leaves, *map(spec.flatten_up_to, rests), strict=True)
    return [func(*row) for row in rows]


def tree_map(
    func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """A tree like `tree` that holds `func` of each leaf and the matching parts of `rests`."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(_map_leaves(func, spec, leaves, rests))


def tree_map_(
    func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """Call `func` as `tree_map` does, for its effects, and return `tree`."""
    leaves, spec = tree_flatten(tree, is_leaf)
    _map_leaves(func, spec, leaves, rests)
    return tree


def _selector(selection: Any) -> Callable[[Any], bool]:
    if isinstance(selection, type | tuple | UnionType):
        return lambda value: isinstance(value, selection)
    if not callable(selection):
        raise TypeError(f"expected a type, a tuple of types or a predicate, not {selection!r}")
    return selection


def map_only(selection: Any, /) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """A decorator that passes through values outside `selection`: types, or a predicate."""
    selected = _selector(selection)
    return lambda func: lambda value: func(value) if selected(value) else value


def tree_map_only(
    selection: Any, /, func: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    return tree_map(map_only(selection)(func), tree, is_leaf=is_leaf)


def tree_map_only_(
    selection: Any, /, func: Callable[[Any], Any], tree: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    return tree_map_(map_only(selection)(func), tree, is_leaf=is_leaf)


def tree_all(pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return all(map(pred, tree_iter(tree, is_leaf)))


def tree_any(pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return any(map(pred, tree_iter(tree, is_leaf)))


def tree_all_only(
    types: Any, /, pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None
) -> bool:
    return all(map(pred, filter(_selector(types), tree_iter(tree, is_leaf))))


def tree_any_only(
    types: Any, /, pred: Callable[[Any], bool], tree: PyTree, is_leaf: IsLeaf = None
) -> bool:
    return any(map(pred, filter(_selector(types), tree_iter(tree, is_leaf))))


def _iter_with_path(path: KeyPath, tree: PyTree, is_leaf: IsLeaf) -> Iterator[tuple[KeyPath, Any]]:
    definition = _definition(tree, is_leaf)
    if definition is None:
        yield path, tree
    elif definition.flatten_with_keys_fn is None:
        raise ValueError(f"{definition.type} was registered without a flatten_with_keys_fn")
    else:
        for key, child in definition.flatten_with_keys_fn(tree)[0]:
            yield from _iter_with_path((*path, key), child, is_leaf)


def tree_leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    return list(_iter_with_path((), tree, is_leaf))


def tree_flatten_with_path(
    tree: PyTree, is_leaf: IsLeaf = None
) -> tuple[list[tuple[KeyPath, Any]], TreeSpec]:
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def tree_map_with_path(
    func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    """`tree_map` that passes each leaf's path first."""
    pairs, spec = tree_flatten_with_path(tree, is_leaf)
    return spec.unflatten(_map_leaves(lambda pair, *rest: func(*pair, *rest), spec, pairs, rests))


def keystr(kp: KeyPath) -> str:
    """A path as Python would spell it, such as `['a'][0].b`."""
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    for key in kp:
        obj = key.get(obj)
    return obj


def _broadcast_to_and_flatten(
    tree: PyTree, treespec: TreeSpec, is_leaf: IsLeaf = None
) -> list[Any] | None:
    """One value per leaf of `treespec`, from a prefix of it. None if `tree` is no such prefix."""
    definition = _definition(tree, is_leaf)
    if definition is None:
        return [tree] * treespec.num_leaves
    children, context = definition.flatten_fn(tree)
    found = definition.type, context, len(children)
    if found != (treespec.type, treespec.context, treespec.num_children):
        return None
    values: list[Any] = []
    for child, spec in zip(children, treespec.children_specs, strict=True):
        if (part := _broadcast_to_and_flatten(child, spec, is_leaf)) is None:
            return None
        values += part
    return values
