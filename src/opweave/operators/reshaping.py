"""Views that are composed of the primitive ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from opweave.core import geometry
from opweave.core.dispatch.arguments import UNFIT, as_int
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.dispatch.public import add_method, function
from opweave.core.geometry import Shape, Size, wrap_dim
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite


def _check_matrix(self: Tensor) -> None:
    if self.ndim > 2:
        raise RuntimeError(f"expected a tensor with at most 2 dimensions, not {self.ndim}")


@composite("t(Tensor(a) self) -> Tensor(a)", inplace=True)
def t(self: Tensor) -> Tensor:
    _check_matrix(self)
    return self.transpose(0, -1)


def _declare_swap(name: str, word: str) -> None:
    @composite(f"{name}(Tensor(a) self, int {word}0, int {word}1) -> Tensor(a)", inplace=True)
    def swapped(self: Tensor, first: int, second: int) -> Tensor:
        return self.transpose(first, second)


_declare_swap("swapaxes", "axis")
_declare_swap("swapdims", "dim")


@composite("numpy_T(Tensor(a) self) -> Tensor(a)", expose=Expose.NOWHERE)
def reversed_dims(self: Tensor) -> Tensor:
    return self.permute(tuple(range(self.ndim))[::-1])


@composite("mT(Tensor(a) self) -> Tensor(a)", expose=Expose.NOWHERE)
def transposed_matrices(self: Tensor) -> Tensor:
    if self.ndim == 1:
        raise RuntimeError("expected a matrix or a batch of matrices, not a 1-D tensor")
    return self.transpose(-2 if self.ndim else 0, -1)


@composite("adjoint(Tensor(a) self) -> Tensor(a)")
def adjoint(self: Tensor) -> Any:
    transposed = transposed_matrices.body(self)
    return aten.conj(transposed) if self._dtype.is_complex else transposed


composite("mH(Tensor(a) self) -> Tensor(a)", expose=Expose.NOWHERE)(adjoint.body)


@composite("matrix_H(Tensor(a) self) -> Tensor(a)", expose=Expose.NOWHERE)
def matrix_adjoint(self: Tensor) -> Any:
    _check_matrix(self)
    return adjoint.body(self)


for _name, _operator in {"T": "numpy_T", "mT": "mT", "H": "matrix_H", "mH": "mH"}.items():
    add_method(_name, property(function(_operator)))


def _moved(self: Tensor, source: Any, destination: Any) -> Tensor:
    if not isinstance(source, tuple):
        source, destination = (source,), (destination,)
    if len(source) != len(destination):
        raise RuntimeError(
            f"source {list(source)} and destination {list(destination)} differ in length"
        )
    ndim = self.ndim
    sources = geometry.wrap_dims(source, ndim)
    placed = dict(zip(geometry.wrap_dims(destination, ndim), sources, strict=True))
    others = (dim for dim in range(ndim) if dim not in sources)
    return self.permute([placed[dim] if dim in placed else next(others) for dim in range(ndim)])


for _name in ("movedim", "moveaxis"):
    composite(
        f"{_name}.int(Tensor(a) self, int source, int destination) -> Tensor(a)",
        f"{_name}.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)",
    )(_moved)


@composite("flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)")
def flatten(self: Tensor, start_dim: int, end_dim: int) -> Tensor:
    shape = self._shape
    first, last = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if first > last:
        raise RuntimeError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    if first == last and shape:
        return self
    return self.reshape((*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :]))


@composite("unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)")
def unflatten(self: Tensor, dim: int, sizes: Shape) -> Tensor:
    shape = self._shape
    dim = wrap_dim(dim, len(shape))
    if not (sizes and shape):
        raise RuntimeError(f"can't unflatten a tensor of size {list(shape)} into {list(sizes)}")
    return self.view((*shape[:dim], *geometry.infer_size(sizes, shape[dim]), *shape[dim + 1 :]))


@composite("ravel(Tensor(a) self) -> Tensor(a)")
def ravel(self: Tensor) -> Tensor:
    return self.contiguous().view(-1)


@composite("view_as(Tensor(a) self, Tensor other) -> Tensor(a)", expose=Expose.METHOD)
def view_as(self: Tensor, other: Tensor) -> Tensor:
    return self.view(other._shape)


@composite("reshape_as(Tensor(a) self, Tensor other) -> Tensor(a)", expose=Expose.METHOD)
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return self.reshape(other._shape)


@composite("expand_as(Tensor(a) self, Tensor other) -> Tensor(a)", expose=Expose.METHOD)
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return self.expand(other._shape)


@composite("broadcast_to(Tensor(a) self, SymInt[] size) -> Tensor(a)")
def broadcast_to(self: Tensor, size: Shape) -> Tensor:
    return self.expand(size)


@composite("broadcast_tensors(Tensor[] tensors) -> Tensor[]", expose=Expose.NOWHERE, out=False)
def _broadcast_tensors(tensors: list[Tensor]) -> list[Tensor]:
    shape = geometry.broadcast_shapes(*[each._shape for each in tensors])
    return [each.expand(shape) for each in tensors]


@overridable
def broadcast_tensors(*tensors: Tensor) -> Any:
    """Views of the tensors, all expanded to their common shape."""
    return function("broadcast_tensors")(tensors)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    """The shape that all of `shapes` expand to. A number stands for a shape of one dimension."""
    checked = []
    for shape in shapes:
        sizes = tuple(map(as_int, shape if isinstance(shape, tuple | list) else (shape,)))
        if any(size is UNFIT for size in sizes):
            raise RuntimeError(f"a shape is an integer or a sequence of integers, not {shape!r}")
        geometry.check_shape(sizes)
        checked.append(sizes)
    return Size(geometry.broadcast_shapes(*checked))


def _declare_at_least(*insertions: int) -> Callable[..., Any]:
    """A tensor with `n` dimensions gains one at each of `insertions[n:]`."""
    name = f"atleast_{len(insertions)}d"

    @composite(
        f"{name}(Tensor self) -> Tensor",
        f"{name}.Sequence(Tensor[] tensors) -> Tensor[]",
        expose=Expose.NOWHERE,
        out=False,
    )
    def widened(self: Any) -> Any:
        if isinstance(self, list):
            return [widened.body(each) for each in self]
        for dim in insertions[self.ndim :]:
            self = self.unsqueeze(dim)
        return self

    def public(*tensors: Any) -> Any:
        """Each tensor, with dimensions of size 1 added if it has too few."""
        return function(name)(tensors[0] if len(tensors) == 1 else tensors)

    public.__name__ = public.__qualname__ = name
    return overridable(public)


atleast_1d = _declare_at_least(0)
atleast_2d = _declare_at_least(0, 0)
atleast_3d = _declare_at_least(0, 0, -1)
