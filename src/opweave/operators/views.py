"""The primitive views. Every other view is made of these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core import devices, dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.symbolic import SymInt, expect_true, sym_ite, sym_max, sym_min
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Window, composite, view
from opweave.operators.declare.batching import Batch, along, reshaping

_INT64_MAX = (1 << 63) - 1


def without(values: Shape, dim: int) -> Shape:
    return values[:dim] + values[dim + 1 :]


def replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def _reshaped_back(source: Tensor, view: Tensor, *args: Any) -> Tensor:
    return view.reshape(source._shape)


def _same_window(self: Tensor) -> Window:
    return self._dtype, self._shape, self._strides, self._offset


alias = view("alias(Tensor(a) self) -> Tensor(a)", expose=Expose.NOWHERE)(_same_window)
alias.derivatives(self=lambda grad: grad)
alias.batching(along())
alias.inverse(lambda source, view: view)

detach = view("detach(Tensor(a) self) -> Tensor(a)")(_same_window)
detach.detaches = True
detach.derivatives()
detach.batching(along())
detach.inverse(lambda source, view: view)


@view("view(Tensor(a) self, SymInt[] size) -> Tensor(a)", expose=Expose.METHOD)
def view_(self: Tensor, size: Shape) -> Window:
    shape, strides = geometry.infer_size(size, self.numel()), self._strides
    if strides is not None:
        strides = geometry.reshaped_strides(self._shape, strides, shape)
        if strides is None:
            raise RuntimeError(
                f"view size {list(shape)} is not compatible with the tensor's size "
                f"{list(self._shape)} and stride {list(self.stride())}: use reshape()"
            )
    return self._dtype, shape, strides, self._offset


view_.derivatives(self=lambda grad, self_shape: grad.reshape(self_shape))
view_.batching(reshaping)
view_.inverse(_reshaped_back)


# A view that autograd takes for a new tensor, for sources that nothing else refers to.
_unsafe_view = view(
    "_unsafe_view(Tensor self, SymInt[] size) -> Tensor", expose=Expose.NOWHERE, out=False
)(view_.rule)
_unsafe_view.gradients = view_.gradients
_unsafe_view.decomposition(lambda self, size: self.view(size))


def reshaped_copy(self: Tensor, shape: Sequence[int]) -> Any:
    """A new contiguous tensor with the elements of `self` in row-major order."""
    copy = aten.clone.default.call((self, devices.contiguous_format))
    return aten._unsafe_view.default.call((copy, tuple(shape)))


@view("view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)", expose=Expose.METHOD)
def view_dtype(self: Tensor, dtype: dtypes.dtype) -> Window:
    old, new = self._dtype.itemsize, dtype.itemsize
    if old == new:
        return dtype, self._shape, self._strides, self._offset
    shape, strides = self._shape, self.stride()
    problem = (
        f"can't view {self._dtype} of size {list(shape)} and stride {list(strides)} as {dtype}"
    )
    if not shape or strides[-1] != 1:
        raise RuntimeError(f"{problem}: it needs a last dimension with stride 1")
    counts = [count * old for count in (self._offset, shape[-1], *strides[:-1])]
    if any(count % new != 0 for count in counts):
        raise RuntimeError(
            f"{problem}: its last size, its other strides and its storage offset {self._offset} "
            f"must be divisible by {new // old}"
        )
    offset, length, *outer = (count // new for count in counts)
    return dtype, (*shape[:-1], length), None if self._strides is None else (*outer, 1), offset


view_dtype.detaches = True
view_dtype.derivatives()
view_dtype.batching(along())
view_dtype.inverse(lambda source, view, dtype: view.contiguous().view(source._dtype))


@composite("reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)")
def reshape(self: Tensor, shape: Shape) -> Tensor:
    if self._strides is not None:
        shape = geometry.infer_size(shape, self.numel())
        if geometry.reshaped_strides(self._shape, self._strides, shape) is None:
            return reshaped_copy(self, shape)
    return self.view(shape)


@view("transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)", inplace="default")
def transpose(self: Tensor, dim0: int, dim1: int) -> Window:
    shape, strides = list(self._shape), list(self.stride())
    first, second = wrap_dim(dim0, len(shape)), wrap_dim(dim1, len(shape))
    if first == second:
        return _same_window(self)
    shape[first], shape[second] = shape[second], shape[first]
    strides[first], strides[second] = strides[second], strides[first]
    return self._dtype, tuple(shape), tuple(strides), self._offset


transpose.derivatives(self=lambda grad, dim0, dim1: grad.transpose(dim0, dim1))
transpose.batching(
    # A loop over single numbers would give a copy.
    lambda batch, self, *dims: (
        along("dim0", "dim1")(batch, self, *dims) if batch.rank(self) else aten.alias(self)
    )
)
transpose.inverse(lambda source, view, dim0, dim1: view.transpose(dim0, dim1))


@view("permute(Tensor(a) self, int[] dims) -> Tensor(a)")
def permute(self: Tensor, dims: Shape) -> Window:
    shape, strides = self._shape, self.stride()
    if len(dims) != len(shape):
        raise RuntimeError(f"{list(dims)} is no order of a tensor's {len(shape)} dimensions")
    order = geometry.wrap_dims(dims, len(shape))
    return (
        self._dtype,
        tuple([shape[dim] for dim in order]),
        tuple([strides[dim] for dim in order]),
        self._offset,
    )


@permute.derivative("self")
def _unpermuted(grad: Tensor, dims: Shape) -> Tensor:
    order = geometry.wrap_dims(dims, len(dims))
    return grad.permute([order.index(dim) for dim in range(len(dims))])


permute.batching(lambda batch, self, dims: self.permute((0, *(dim + (dim >= 0) for dim in dims))))
permute.inverse(lambda source, view, dims: _unpermuted(view, dims))


@view(
    "expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)",
    expose=Expose.METHOD,
)
def expand(self: Tensor, size: Shape, implicit: bool) -> Window:
    if (added := len(size) - self.ndim) < 0:
        raise RuntimeError(f"can't expand size {list(self._shape)} to the shorter {list(size)}")
    shape, strides = list(size), [0] * added + list(self.stride())
    for dim, own in enumerate(self._shape, added):
        if known(size[dim] == -1):
            shape[dim] = own
        elif known(own == 1) and not known(size[dim] == 1):
            strides[dim] = 0
        elif own != size[dim]:
            if own != 1:
                raise RuntimeError(
                    f"the expanded size {size[dim]} must match the existing size {own} at "
                    f"non-singleton dimension {dim}: from {list(self._shape)} to {list(size)}"
                )
            strides[dim] = 0
    for dim in reversed(range(added if self._shape else 0)):
        if known(shape[dim] == 1):
            strides[dim] = shape[dim + 1] * strides[dim + 1]
    geometry.check_shape(shape)
    return self._dtype, tuple(shape), tuple(strides), self._offset


expand.derivatives(self=lambda grad: grad)


@expand.batching
def _(batch: Batch, self: Tensor, size: Shape, implicit: bool) -> Tensor:
    return batch.aligned(self, len(size)).expand((batch.size, *size))


expand.inverse(_reshaped_back)


@view("unsqueeze(Tensor(a) self, int dim) -> Tensor(a)", inplace=True)
def unsqueeze(self: Tensor, dim: int) -> Window:
    shape, strides = self._shape, self._strides
    dim = wrap_dim(dim, len(shape) + 1)
    if strides is not None:
        step = shape[dim] * strides[dim] if dim < len(shape) else 1
        strides = (*strides[:dim], step, *strides[dim:])
    return self._dtype, (*shape[:dim], 1, *shape[dim:]), strides, self._offset


unsqueeze.derivatives(self=lambda grad, dim: grad.squeeze(dim))
unsqueeze.batching(reshaping)
unsqueeze.inverse(_reshaped_back)


@view("squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)", inplace=True)
def squeeze(self: Tensor, dim: Shape) -> Window:
    dims, shape = geometry.wrap_dims(dim, self.ndim), self._shape
    kept = [each for each, size in enumerate(shape) if each not in dims or size != 1]
    strides = None if self._strides is None else tuple([self._strides[each] for each in kept])
    return self._dtype, tuple([shape[each] for each in kept]), strides, self._offset


squeeze.derivatives(self=lambda grad, self_shape: grad.reshape(self_shape))
squeeze.batching(reshaping)
squeeze.inverse(_reshaped_back)


@view("squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)", inplace=True)
def squeeze_one(self: Tensor, dim: int) -> Window:
    return squeeze.rule(self, (dim,))


squeeze_one.gradients = squeeze.gradients
squeeze_one.batching(reshaping)
squeeze_one.inverse(_reshaped_back)


@view("squeeze(Tensor(a) self) -> Tensor(a)", inplace=True)
def squeeze_all(self: Tensor) -> Window:
    return squeeze.rule(self, tuple(range(self.ndim)))


squeeze_all.gradients = squeeze.gradients
squeeze_all.batching(reshaping)
squeeze_all.inverse(_reshaped_back)


@view("select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)")
def select(self: Tensor, dim: int, index: int) -> Window:
    shape, strides = self._shape, self.stride()
    if not shape:
        raise IndexError("a tensor without dimensions can't be indexed: use item()")
    dim = wrap_dim(dim, len(shape))
    if not (expect_true(index < shape[dim]) and expect_true(-shape[dim] <= index)):
        raise IndexError(
            f"index {index} is out of bounds for dimension {dim} with size {shape[dim]}"
        )
    offset = self._offset + sym_ite(index < 0, index + shape[dim], index) * strides[dim]
    stays_contiguous = self._strides is None and dim == 0
    return (
        self._dtype,
        without(shape, dim),
        None if stays_contiguous else without(strides, dim),
        offset,
    )


@select.derivative("self")
def _(grad: Tensor, self_shape: Shape, dim: int, index: int) -> Any:
    return aten.select_scatter(grad.new_zeros(self_shape), grad, dim, index)


select.batching(along("dim"))
select.inverse(lambda source, view, *where: source.select_scatter(view, *where))


def _bound(index: int | None, size: int, absent: int) -> int:
    if index is None:
        return absent
    if known(index >= _INT64_MAX):
        return size
    if isinstance(index, SymInt) and index.node.hint is None:
        return sym_ite(index < 0, sym_max(index + size, 0), sym_min(index, size))
    return sym_max(index + size, 0) if index < 0 else sym_min(index, size)


@view(
    "slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1)"
    " -> Tensor(a)",
    expose=Expose.NOWHERE,
)
def slice_(self: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Window:
    shape = self._shape
    if not shape:
        raise IndexError("a tensor without dimensions can't be sliced")
    if step <= 0:
        raise RuntimeError(f"slice step must be positive, not {step}")
    dim = wrap_dim(dim, len(shape))
    first, last = _bound(start, shape[dim], 0), _bound(end, shape[dim], shape[dim])
    length = (sym_max(last - first, 0) + step - 1) // step
    if step == 1 and known(length == shape[dim]):
        return _same_window(self)
    strides = self.stride()
    offset = self._offset + first * strides[dim]
    if self._strides is None and dim == 0 and step == 1:
        return self._dtype, replaced(shape, dim, length), None, offset
    step = 1 if known(length <= 1) else step
    return (
        self._dtype,
        replaced(shape, dim, length),
        replaced(strides, dim, strides[dim] * step),
        offset,
    )


@slice_.derivative("self")
def _(grad: Tensor, self_shape: Shape, dim: int, start: Any, end: Any, step: int) -> Any:
    return aten.slice_scatter(grad.new_zeros(self_shape), grad, dim, start, end, step)


slice_.batching(along("dim"))
slice_.inverse(lambda source, view, *where: source.slice_scatter(view, *where))


@view("diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)")
def diagonal(self: Tensor, offset: int, dim1: int, dim2: int) -> Window:
    shape, strides = self._shape, self.stride()
    row, column = geometry.wrap_dims((dim1, dim2), len(shape))
    down, right = sym_max(-offset, 0), sym_max(offset, 0)
    length = sym_max(sym_min(shape[row] - down, shape[column] - right), 0)
    skipped = 0 if known(length == 0) else down * strides[row] + right * strides[column]
    kept = [dim for dim in range(len(shape)) if dim not in (row, column)]
    return (
        self._dtype,
        (*[shape[dim] for dim in kept], length),
        (*[strides[dim] for dim in kept], strides[row] + strides[column]),
        self._offset + skipped,
    )


@diagonal.derivative("self")
def _(grad: Tensor, self_shape: Shape, offset: int, dim1: int, dim2: int) -> Any:
    return aten.diagonal_scatter(grad.new_zeros(self_shape), grad, offset, dim1, dim2)


diagonal.batching(along("dim1", "dim2"))
diagonal.inverse(lambda source, view, *where: source.diagonal_scatter(view, *where))


@view(
    "unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)", expose=Expose.METHOD
)
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Window:
    shape, strides = self._shape, self.stride()
    dim = wrap_dim(dimension, len(shape))
    length = shape[dim] if shape else 1
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(f"can't take windows of {size} in steps of {step} from size {length}")
    if not shape:
        return self._dtype, (size,), None, self._offset
    geometry.check_shape(windows := (*replaced(shape, dim, (length - size) // step + 1), size))
    steps = (*replaced(strides, dim, strides[dim] * step), strides[dim])
    return self._dtype, windows, steps, self._offset


@composite(
    "unfold_backward(Tensor grad_in, SymInt[] input_sizes, int dim, int size, int step) -> Tensor",
    expose=Expose.NOWHERE,
)
def unfold_backward(grad_in: Tensor, input_sizes: Shape, dim: int, size: int, step: int) -> Any:
    if not input_sizes:
        return grad_in.sum()
    dim = wrap_dim(dim, len(input_sizes))
    places = aten.arange(input_sizes[dim], device=grad_in.device).unfold(0, size, step)
    values = grad_in.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return aten.index_add(grad_in.new_zeros(input_sizes), dim, places.flatten(), values)


unfold.derivatives(
    self=lambda grad, self_shape, dimension, size, step: aten.unfold_backward(
        grad, self_shape, dimension, size, step
    )
)
unfold.batching(along("dimension"))
