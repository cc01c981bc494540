"""`Dim`: which axes of a model's inputs may vary, and how far."""

from __future__ import annotations

import enum
import operator
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, ClassVar, NamedTuple

from opweave.core import pytree
from opweave.core.symbolic import Symbol, SymInt
from opweave.core.symbolic.regions import Point, Region
from opweave.core.tensor import Tensor
from opweave.export import trees
from opweave.export.python_uses import ModelEnv


class ConstraintViolationError(RuntimeError):
    """The model does not allow the sizes that `dynamic_shapes` asks for."""


class _Hint(enum.Enum):
    AUTO = enum.auto()  # as dynamic as the model allows
    DYNAMIC = enum.auto()  # an error if the model fixes it
    STATIC = enum.auto()


class Dim:
    """A named size from `min` to `max`. Axes that share a name are equal.

    `2 * dim + 1` and the like describe an axis that follows another.
    """

    AUTO: ClassVar[_Hint] = _Hint.AUTO
    DYNAMIC: ClassVar[_Hint] = _Hint.DYNAMIC
    STATIC: ClassVar[_Hint] = _Hint.STATIC

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not name:
            raise ValueError("a Dim needs a name")
        self.__name__, self.min, self.max = name, min or 0, inf if max is None else max
        if not 0 <= self.min < self.max:
            raise ValueError(f"Dim {name!r} needs 0 <= min < max, not min={min}, max={max}")
        self.root, self.factor, self.offset = self, 1, 0

    def _derived(self, factor: Any, offset: Any) -> Dim:
        if type(factor) is not int or type(offset) is not int or factor < 1:
            raise NotImplementedError(
                f"{self.__name__} can only be multiplied by a positive int, and have an int added"
            )
        dim = object.__new__(Dim)
        dim.root, dim.factor = self.root, self.factor * factor
        dim.offset = self.offset * factor + offset
        dim.min, dim.max = self.min * factor + offset, self.max * factor + offset
        scaled = f"{dim.factor}*" * (dim.factor != 1) + self.root.__name__
        dim.__name__ = scaled + f" {'-+'[dim.offset > 0]} {abs(dim.offset)}" * bool(dim.offset)
        return dim

    def __add__(self, other: int) -> Dim:
        return self._derived(1, other)

    def __sub__(self, other: int) -> Dim:
        return self._derived(1, -other if type(other) is int else other)

    def __mul__(self, other: int) -> Dim:
        return self._derived(other, 0)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return f"Dim({self.__name__!r}, min={self.min}, max={self.max})"


def dims(*names: str, min: int | None = None, max: int | None = None) -> tuple[Dim, ...]:
    """A `Dim` for each name."""
    return tuple(Dim(name, min=min, max=max) for name in names)


def _for_leaves(value: Any, shapes: Any, where: str) -> list[Any]:
    if shapes is None or pytree.tree_is_leaf(value):
        return [shapes] * len(pytree.tree_leaves(value))
    if isinstance(value, Mapping) and isinstance(shapes, Mapping):
        if unknown := [key for key in shapes if key not in value]:
            raise ValueError(f"{where} names {unknown}, but there are only {list(value)}")
        shapes = [shapes.get(key) for key in value]
    elif isinstance(value, trees.OpenCache):
        shapes = pytree.tree_leaves(shapes, lambda each: isinstance(each, Mapping))
    count = (spec := pytree.tree_structure(value, lambda each: each is not value)).num_children
    if not isinstance(shapes, tuple | list) or len(shapes) != count:
        raise ValueError(f"{where} needs {count} entries, as the input has, not {shapes!r}")
    rows = enumerate(zip(spec.flatten_up_to(value), shapes, strict=True))
    return [leaf for i, pair in rows for leaf in _for_leaves(*pair, f"{where}[{i}]")]


def _spread(shapes: Sequence[Any], args: Sequence[Any], named: int, keywords: int) -> Sequence[Any]:
    """An entry for each argument, where those of `*args` may have been given as one sequence."""
    if len(shapes) == 1 < len(args) + keywords:
        return shapes[0] if isinstance(shapes[0], tuple | list) else shapes
    if len(args) <= named or len(shapes) != named + 1 + keywords:
        return shapes
    if not isinstance(entry := shapes[named], tuple | list) or len(entry) != len(args) - named:
        return shapes
    if len(entry) == 1:  # then the sequence may also be that argument's own entry
        try:
            entries = _for_leaves(value := trees.opened(args[-1]), entry[0], "")
            dynamic_axes(leaves := pytree.tree_leaves(value), [""] * len(leaves), entries)
        except ValueError:
            return shapes
    return [*shapes[:named], *entry, *shapes[named + 1 :]]


def for_leaves(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any
) -> list[Any]:
    """The entry of `dynamic_shapes` for each leaf of `(args, kwargs)`."""
    names = trees.argument_names(model, len(args))
    named = {**dict(zip(names, args, strict=True)), **kwargs}
    if isinstance(shapes, Mapping):
        # The entry for `*args` is a sequence.
        spread = {
            f"{key}_{index}": each
            for key, entry in shapes.items()
            if key not in named and f"{key}_0" in named
            for index, each in enumerate(entry)
        }
        shapes = {k: v for k, v in shapes.items() if f"{k}_0" not in spread} | spread
    elif isinstance(shapes, tuple | list):
        shapes = _spread(shapes, args, trees.named_count(model), len(kwargs))
    return _for_leaves(trees.opened(named), shapes, "dynamic_shapes")


class Axis(NamedTuple):
    """One axis of the input numbered `leaf` that was asked to be dynamic."""

    leaf: int
    dim: int
    name: str
    request: Dim | _Hint
    example: int


def is_unnamed(axis: Axis) -> bool:
    """Whether no `Dim` has promised a range for the axis."""
    return not isinstance(axis.request, Dim)


def dynamic_axes(leaves: Sequence[Any], names: Sequence[str], entries: Sequence[Any]) -> list[Axis]:
    axes = []
    for index, (leaf, name, entry) in enumerate(zip(leaves, names, entries, strict=True)):
        if entry is None or entry is _Hint.STATIC:
            continue
        if not isinstance(leaf, Tensor):
            raise ValueError(f"{name} is no tensor, so its dynamic_shapes must be None")
        if isinstance(entry, tuple | list) and len(entry) == leaf.ndim:
            entry = dict(enumerate(entry))
        if not isinstance(entry, Mapping):
            raise ValueError(
                f"the dynamic_shapes of {name} must be a dict or {leaf.ndim} entries, not {entry!r}"
            )
        for dim, request in entry.items():
            if not -leaf.ndim <= operator.index(dim) < leaf.ndim:
                raise ValueError(f"{name} has {leaf.ndim} dimensions, so no axis {dim}")
            size, request = leaf._shape[dim], Dim(request) if isinstance(request, str) else request
            if isinstance(request, Dim) or request in (_Hint.AUTO, _Hint.DYNAMIC):
                axes.append(Axis(index, dim % leaf.ndim, name, request, size))
            elif request not in (None, _Hint.STATIC, size):
                raise ValueError(f"axis {dim} of {name} has size {size}, which is not {request!r}")
    return axes


class Sizes:
    """The symbols of the dynamic axes, for a trace at `point` or else at the example's sizes."""

    def __init__(self, axes: Sequence[Axis], point: Point | None = None) -> None:
        self.axes, self.env = axes, ModelEnv()
        self.of_axis: dict[tuple[int, int], Any] = {}
        # The axis that each symbol is read from.
        self.sources: dict[Symbol, Axis] = {}
        self._roots: dict[str, Any] = {}
        # An axis that is a `Dim` itself comes before those derived from it.
        for axis in sorted(axes, key=lambda x: getattr(x.request, "root", None) is not x.request):
            self.of_axis[axis.leaf, axis.dim] = self._size(axis, point or {})
        self.point: Point = {symbol: int(self.env.hints[symbol]) for symbol in self.sources}
        # What `dynamic_shapes` allows.
        self.declared = Region(dict(self.env.declared_ranges), *(x.expr for x in self.env.guards))

    def _size(self, axis: Axis, point: Point) -> Any:
        dim, example = axis.request, axis.example
        if not isinstance(dim, Dim):
            dim = Dim(f"{axis.name}_dim{axis.dim}")
        root, remainder = divmod(example - dim.offset, dim.factor)
        if remainder or not dim.min <= example <= dim.max:
            raise ConstraintViolationError(
                f"axis {axis.dim} of {axis.name} has size {example}, which does not fit {dim!r}"
            )
        if (name := dim.root.__name__) in self._roots:
            if self._roots[name][1] != root:
                raise ConstraintViolationError(
                    f"axis {axis.dim} of {axis.name} makes {name} {root}, "
                    f"but another axis makes it {self._roots[name][1]}"
                )
            return self._roots[name][0] * dim.factor + dim.offset
        hint = point.get(Symbol(dim.__name__), example)
        most = None if dim.max == inf else int(dim.max)
        size: Any = self.env.create_size(hint, dim.__name__, max(dim.min, 0), most)
        self.sources[size.node.original] = axis
        if dim.factor != 1:
            self.env.specialize(((size - dim.offset) % dim.factor == 0).node.original)
        self._roots[name] = (size - dim.offset) // dim.factor, root
        return size

    def shape(self, leaf: int, example: Tensor) -> tuple[Any, ...]:
        return tuple(self.of_axis.get((leaf, dim), n) for dim, n in enumerate(example._shape))

    def shape_at(self, leaf: int, example: Tensor, bindings: Mapping[Symbol, int]) -> list[int]:
        return [
            self.env.evaluate(size.node.original, bindings) if isinstance(size, SymInt) else size
            for size in self.shape(leaf, example)
        ]

    def bindings(self, leaves: Sequence[Any]) -> dict[Symbol, int]:
        return {symbol: leaves[x.leaf]._shape[x.dim] for symbol, x in self.sources.items()}
