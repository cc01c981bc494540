"""Sums of products over chosen dimensions, as batched matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from math import prod
from operator import add
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from opweave.core import geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.geometry import Shape
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, composite
from opweave.operators.matmul import as_rows, common_dtype

# A letter, or a number for a dimension that has none. Those of an ellipsis count from its end.
_Label = str | int
_LETTERS = ascii_uppercase + ascii_lowercase
_PRODUCTS_AT_ONCE = 1 << 20


class _Term(NamedTuple):
    """A tensor with a distinct label for each dimension."""

    tensor: Tensor
    labels: list[_Label]

    def size(self, label: _Label) -> int:
        return self.tensor._shape[self.labels.index(label)]

    def summed_over(self, labels: Sequence[_Label]) -> _Term:
        if not labels:
            return self
        dims = [self.labels.index(label) for label in labels]
        total = self.tensor.sum(dims, dtype=self.tensor._dtype)
        return _Term(total, [label for label in self.labels if label not in labels])

    def ordered(self, labels: Sequence[_Label]) -> Tensor:
        if labels == self.labels:
            return self.tensor
        return self.tensor.permute([self.labels.index(label) for label in labels])

    def matrices(self, batch: list[_Label], rows: list[_Label], columns: list[_Label]) -> Tensor:
        sides = (prod(map(self.size, side)) for side in (rows, columns))
        return self.ordered(batch + rows + columns).reshape([*map(self.size, batch), *sides])


def _contract(left: _Term, right: _Term, kept: set[_Label]) -> _Term:
    """The product of two terms, summed over the labels that are not `kept`."""
    inner = []
    for label in left.labels:
        if label in right.labels and label not in kept:
            (size,) = geometry.broadcast_shapes((left.size(label),), (right.size(label),))
            if left.size(label) == size == right.size(label):
                inner.append(label)
    # A label that only one side has in full can be summed before multiplying.
    left, right = (
        term.summed_over([each for each in term.labels if each not in kept and each not in inner])
        for term in (left, right)
    )
    batch = [label for label in left.labels if label in right.labels and label in kept]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    first, second = left.matrices(batch, rows, inner), right.matrices(batch, inner, columns)
    product = first.matmul(second) if inner else first * second
    shape = [*product._shape[:-2], *map(left.size, rows), *map(right.size, columns)]
    return _Term(product.reshape(shape), batch + rows + columns)


def dot_along(x: Tensor, y: Tensor, dim: int) -> Tensor:
    """`(x * y).sum(dim)`. Where that pairs each vector with many, it is a matrix product."""
    shape = geometry.broadcast_shapes(x._shape, y._shape)
    if not all(known(prod(shape) > each.numel()) for each in (x, y)):
        return (x * y).sum(dim)

    def term(tensor: Tensor) -> _Term:
        dims = [each for each in range(-tensor.ndim, 0) if not known(tensor._shape[each] == 1)]
        return _Term(tensor.reshape([tensor._shape[each] for each in dims]), [*dims])

    summed = geometry.wrap_dim(dim, len(shape)) - len(shape)
    kept = [each for each in range(-len(shape), 0) if each != summed]
    product = _contract(term(x), term(y), {*kept})
    ordered = product.ordered([each for each in kept if each in product.labels])
    return aten._unsafe_view(ordered.contiguous(), [shape[each] for each in kept])


def _parse(subscripts: str, spare: int) -> list[_Label]:
    """The labels of `subscripts`, with an ellipsis standing for `spare` dimensions."""
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", subscripts):
        raise RuntimeError(f"subscripts are letters and at most one '...', not {subscripts!r}")
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *range(-spare if ellipsis else 0, 0), *after]


def _labelled(tensor: Tensor, subscripts: str) -> _Term:
    labels = _parse(subscripts, tensor.ndim - len(subscripts.replace("...", "")))
    if len(labels) != tensor.ndim:
        raise RuntimeError(f"subscripts {subscripts!r} do not match size {list(tensor._shape)}")
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if tensor._shape[first] != tensor._shape[second]:
                raise RuntimeError(
                    f"subscript {label} is repeated, but its sizes in {list(tensor._shape)} differ"
                )
            tensor = aten.diagonal(tensor, 0, first, second)
            labels = [
                *(each for dim, each in enumerate(labels) if dim not in (first, second)),
                label,
            ]
    return _Term(tensor, labels)


def _next_pair(terms: list[_Term]) -> tuple[int, int]:
    """The first term and the next that shares a label with it, which avoids outer products."""
    shared = (n for n, term in enumerate(terms) if n and set(term.labels) & set(terms[0].labels))
    return 0, next(shared, 1)


@composite(
    "einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor",
    expose=Expose.NOWHERE,
    out=False,
)
def _einsum(equation: str, tensors: list[Tensor], path: Shape | None) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(groups := inputs.split(",")) != len(tensors):
        raise RuntimeError(f"{equation!r} has {len(groups)} operands, but got {len(tensors)}")
    terms = [_labelled(*pair) for pair in zip(tensors, groups, strict=True)]
    present = {label for term in terms for label in term.labels}
    if not arrow:
        output = "..." + "".join(letter for letter in _LETTERS if inputs.count(letter) == 1)
    wanted = _parse(output, sum(isinstance(label, int) for label in present))
    if len(set(wanted)) != len(wanted) or not present.issuperset(wanted):
        raise RuntimeError(f"each output subscript of {equation!r} must be an input's, and unique")
    if path is not None and len(path) != 2 * len(terms) - 2:
        raise RuntimeError(f"the path {list(path)} must have {len(terms) - 1} pairs")
    for step in range(len(terms) - 1):
        first, second = _next_pair(terms) if path is None else sorted(path[2 * step : 2 * step + 2])
        if not 0 <= first < second < len(terms):
            raise RuntimeError(f"there is no pair ({first}, {second}) among {len(terms)} operands")
        right, left = terms.pop(second), terms.pop(first)
        kept = set(wanted).union(*(term.labels for term in terms))
        terms.insert(0 if path is None else len(terms), _contract(left, right, kept))
    tensor, labels = terms[0]
    if dims := [dim for dim, label in enumerate(labels) if label not in wanted]:
        tensor = tensor.sum(dims)
    remaining = [label for label in labels if label in wanted]
    return tensor.permute([remaining.index(label) for label in wanted])


def _spelled(subscripts: Sequence[Any]) -> str:
    for subscript in subscripts:
        if subscript is not ... and subscript not in range(len(_LETTERS)):
            raise ValueError(f"subscript {subscript!r} is not an integer from 0 to 51")
    return "".join("..." if each is ... else _LETTERS[each] for each in subscripts)


@overridable
def einsum(*args: Any) -> Tensor:
    """Sum products as an equation such as `"ij,jk->ik"` says, over the tensors that follow it.

    Alternatively, follow each tensor with a list of numbers as its subscripts, and optionally
    end with those of the result.
    """
    if len(args) < 2:
        raise ValueError("einsum() needs an equation and an operand, or an operand and subscripts")
    if isinstance(args[0], Tensor):
        output = f"->{_spelled(args[-1])}" if len(args) % 2 else ""
        return aten.einsum(",".join(map(_spelled, args[1::2])) + output, list(args[:-1:2]))
    is_listed = len(args) == 2 and isinstance(args[1], list | tuple)
    return aten.einsum(args[0], list(args[1] if is_listed else args[1:]))


@composite(
    "tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor",
    expose=Expose.NOWHERE,
)
def _tensordot(self: Tensor, other: Tensor, dims_self: Shape, dims_other: Shape) -> Tensor:
    common_dtype(self, other)
    if len(dims_self) != len(dims_other):
        raise RuntimeError(f"{list(dims_self)} and {list(dims_other)} must have the same length")
    if dims_self and not (self._shape and other._shape):
        raise IndexError("a 0-d tensor has no dimension to contract")
    summed = geometry.wrap_dims(dims_self, self.ndim)
    partners = dict(zip(geometry.wrap_dims(dims_other, other.ndim), summed, strict=True))
    left = _Term(self, list(range(self.ndim)))
    right = _Term(other, [partners.get(dim, self.ndim + dim) for dim in range(other.ndim)])
    return _contract(left, right, {*left.labels, *right.labels}.difference(summed)).tensor


@overridable
def tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Tensor | None = None) -> Tensor:
    """Contract the last `dims` dimensions of `a` with the first of `b`, or two lists of them."""
    if isinstance(dims, Tensor):
        dims = int(dims) if dims.numel() == 1 else dims.tolist()
    if isinstance(dims, int):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"cannot contract {dims} dimensions of {a.ndim}D and {b.ndim}D")
        dims = list(range(-dims, 0)), list(range(dims))
    of_a, of_b = dims
    if out is None:
        return aten.tensordot(a, b, of_a, of_b)
    return aten.tensordot.out(a, b, of_a, of_b, out=out)


def _in_parts(weight: Shape, *tensors: Tensor) -> Iterable[Sequence[Tensor]]:
    """The tensors as rows, so few at a time that their products with a weight stay small."""
    matrices = [as_rows(each) for each in tensors]
    if type(matrices[0]._shape[0]) is not int or type(prod(weight)) is not int:
        return [matrices]
    step = max(weight[1], _PRODUCTS_AT_ONCE // (weight[0] * weight[2] or 1), 1)
    return zip(*[each.split(step) for each in matrices], strict=True)


@composite(
    "bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor", out=False
)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    first, second, weights = input1._shape, input2._shape, weight._shape
    if len(weights) != 3 or first[:-1] != second[:-1] or first[-1:] + second[-1:] != weights[1:]:
        raise RuntimeError(
            f"inputs of sizes {list(first)} and {list(second)} do not suit weight {list(weights)}"
        )
    if bias is not None and bias._shape != weights[:1]:
        raise RuntimeError(f"the bias must have size [{weights[0]}], not {list(bias._shape)}")
    parts = _in_parts(weights, input1, input2)
    product = aten.cat([aten.einsum("bi,oij,bj->bo", [x, weight, y]) for x, y in parts])
    product = aten._unsafe_view(product.contiguous(), (*first[:-1], weights[0]))
    return product if bias is None else product + bias


@bilinear.derivative("weight")
def _(grad: Tensor, input1: Tensor, input2: Tensor, weight_shape: Shape) -> Tensor:
    parts = _in_parts(weight_shape, grad, conjugate(input2), conjugate(input1))
    return reduce(add, (aten.einsum("bo,bj,bi->oij", list(each)) for each in parts))


bilinear.derivatives(
    input1=lambda grad, input2, weight: aten.bilinear(
        grad, conjugate(input2), conjugate(weight).permute(1, 0, 2)
    ),
    input2=lambda grad, input1, weight: aten.bilinear(
        grad, conjugate(input1), conjugate(weight).permute(2, 0, 1)
    ),
    bias=lambda grad: grad,
)


@composite("kron(Tensor self, Tensor other) -> Tensor")
def kron(self: Tensor, other: Tensor) -> Tensor:
    rank = max(self.ndim, other.ndim)
    outer, inner = ((1,) * (rank - each.ndim) + each._shape for each in (self, other))
    pairs = [(m, n) for m, n in zip(outer, inner, strict=True) if not known(m * n == 1)]
    blocks = self.reshape([size for m, _ in pairs for size in (m, 1)])
    within = other.reshape([size for _, n in pairs for size in (1, n)])
    return (blocks * within).reshape([m * n for m, n in zip(outer, inner, strict=True)])
