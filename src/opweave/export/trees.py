"""Nested inputs and outputs as flat lists, transformers' caches included."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opweave.core import pytree
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import Tensor
from opweave.nn.modules.module import Module


def register_dataclass(cls: type, *, serialized_type_name: str | None = None) -> None:  # noqa: ARG001
    """Allow instances of a dataclass among the inputs and outputs of an exported model."""
    pytree.register_dataclass(cls)


def is_cache(value: Any) -> bool:
    # By name, since transformers is no dependency and does not register these as containers.
    return any(
        each.__module__ == "transformers.cache_utils" for each in type(value).__mro__
    ) and hasattr(value, "__dict__")


class _Fields:
    """An object as the container of its attributes. It is rebuilt as the object itself."""

    def __init__(self, value: Any) -> None:
        self.kind = type(value)
        self.fields = pytree.tree_map(lambda x: _Fields(x) if is_cache(x) else x, vars(value))


def _rebuild_fields(children: Iterable[Any], kind: type) -> Any:
    value: Any = object.__new__(kind)
    vars(value).update(*children)
    return value


class OpenCache:
    """A cache as the container of its tensors. All else in it is fixed."""

    def __init__(self, cache: Any) -> None:
        leaves, spec = pytree.tree_flatten(_Fields(cache))
        varies = [isinstance(each, Tensor | Symbolic) for each in leaves]
        self.values = [each for each, is_value in zip(leaves, varies, strict=True) if is_value]
        self.context = spec, {i: each for i, each in enumerate(leaves) if not varies[i]}


def _rebuild_cache(children: Iterable[Any], context: Any) -> Any:
    (spec, fixed), values = context, iter(children)
    return spec.unflatten(fixed[i] if i in fixed else next(values) for i in range(spec.num_leaves))


pytree.register_pytree_node(_Fields, lambda each: ([each.fields], each.kind), _rebuild_fields)
pytree.register_pytree_node(OpenCache, lambda each: (each.values, each.context), _rebuild_cache)


def opened(tree: Any) -> Any:
    """`tree` with its caches as containers, which `unflatten` turns back into caches."""
    if is_cache(tree) and pytree.tree_is_leaf(tree):
        return OpenCache(tree)
    return pytree.tree_map(lambda each: OpenCache(each) if is_cache(each) else each, tree)


def flatten(tree: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(opened(tree))


def _positional_names(model: Any) -> tuple[list[str], str]:
    """The names of the positional parameters, and that of `*args`."""
    try:
        signature = inspect.signature(model.forward if isinstance(model, Module) else model)
    except (TypeError, ValueError):
        return [], "args"
    parameters = signature.parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return names, next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "args")


def named_count(model: Any) -> int:
    """How many positional arguments come before `*args`."""
    return len(_positional_names(model)[0])


def argument_names(model: Any, count: int) -> list[str]:
    """The names of the first `count` positional arguments. Those of `*args` are numbered."""
    names, rest = _positional_names(model)
    return [*names, *(f"{rest}_{index}" for index in range(count))][:count]


def leaf_names(name: str, spec: pytree.TreeSpec) -> list[str]:
    """A name for each leaf: the keys and positions on the way to it, after `name`."""
    if spec.is_leaf():
        return [re.sub(r"\W", "_", name)]
    is_keyed = isinstance(spec.context, list) and len(spec.context) == spec.num_children
    keys = spec.context if is_keyed else range(spec.num_children)
    pairs = zip(keys, spec.children(), strict=True)
    return [
        leaf
        for key, child in pairs
        for leaf in leaf_names(f"{name}_{key}" if name else f"{key}", child)
    ]


def input_names(model: Any, spec: pytree.TreeSpec) -> list[str]:
    """A name for each leaf of `(args, kwargs)`."""
    args, kwargs = spec.children()
    names = argument_names(model, args.num_children)
    pairs = zip(names, args.children(), strict=True)
    return [*(leaf for pair in pairs for leaf in leaf_names(*pair)), *leaf_names("", kwargs)]


def flatten_call(
    spec: pytree.TreeSpec, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The leaves of a call that must have the structure of the example."""
    try:
        return spec.flatten_up_to(opened((tuple(args), dict(kwargs))))
    except ValueError as error:
        raise ValueError(f"the inputs differ in structure from the example: {error}") from None
