"""Gathering and scattering along one dimension, by element or by whole slices."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, wrap_dim
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.core.type_info import iinfo
from opweave.kernels import indexing as loops
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, Spec, composite, mutation, primitive
from opweave.operators.declare.batching import along
from opweave.operators.declare.declaration import Options
from opweave.operators.indexing import POSITION_DTYPES, SOURCES, check_same_dtype

_TARGET = "Tensor(a!) self, int dim, Tensor index"
_SCATTERS: Options = {
    "expose": Expose.METHOD,
    "functional": True,
    "casts": False,
    "apart": ("index", "src", "source"),
}
_REDUCING: Options = {**_SCATTERS, "expose": Expose.BOTH}
_REDUCTIONS = {
    **{name: name for name in ("sum", "prod", "mean", "amax", "amin")},
    **{"max": "amax", "min": "amin"},
}


def check_positions(index: Tensor) -> None:
    if index._dtype not in POSITION_DTYPES:
        raise RuntimeError(f"indices must be torch.int64 or torch.int32, not {index._dtype}")


def _check_vector(index: Tensor) -> None:
    if len(index._shape) > 1:
        raise IndexError(f"the index must be a vector, but has size {list(index._shape)}")
    check_positions(index)


def _check_covers(name: str, shape: Shape, index: Shape, free_dim: int | None) -> None:
    shape, index = shape or (1,), index or (1,)
    if len(shape) != len(index):
        raise RuntimeError(f"the index has {len(index)} dimensions, but {name} has {len(shape)}")
    for dim, (size, count) in enumerate(zip(shape, index, strict=True)):
        if dim != free_dim and count > size:
            raise RuntimeError(
                f"the index of size {list(index)} is larger than {name} of size {list(shape)} "
                f"at dimension {dim}"
            )


def _check_index(self: Tensor, dim: int, index: Tensor, src: Tensor | None = None) -> None:
    dim = wrap_dim(dim, len(self._shape))
    if src is not None:
        check_same_dtype(self, src)
    # An empty index may have any rank and dtype. Asking only then keeps sizes free of guards.
    is_regular = max(index.ndim, 1) == max(self.ndim, 1) and index._dtype in POSITION_DTYPES
    if not (known if is_regular else bool)(index.numel() == 0):
        check_positions(index)
        _check_covers("self", self._shape, index._shape, dim)
        if src is not None:
            _check_covers("src", src._shape, index._shape, None)


def _ranked(array: Array) -> Array:
    return array if array.ndim else array[None]


@primitive("index_select(Tensor self, int dim, Tensor index) -> Tensor", casts=False, apart=SOURCES)
def index_select(self: Tensor, dim: int, index: Tensor) -> Spec:
    shape, count = self._shape, index.numel()
    dim = wrap_dim(dim, len(shape))
    _check_vector(index)
    if not shape and count != 1:
        raise RuntimeError(f"a tensor without dimensions takes one index, not {count}")
    return Spec(shape and (*shape[:dim], count, *shape[dim + 1 :]), self._dtype)


@index_select.kernel
def _(out: Spec, self: Array, dim: int, index: Array) -> Array:
    return loops.take(_ranked(self), dim % (self.ndim or 1), _ranked(index))


index_select.derivatives(
    self=lambda grad, self_shape, dim, index: grad.new_zeros(self_shape).index_add_(
        dim, index, grad
    )
)
index_select.batching(along("dim", shared=("index",)))


@primitive(
    "gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
    casts=False,
    apart=SOURCES,
)
def gather(self: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Spec:
    if sparse_grad:
        raise NotImplementedError("sparse_grad=True is not supported: there are no sparse tensors")
    _check_index(self, dim, index)
    return Spec(index._shape, self._dtype)


@gather.kernel
def _(out: Spec, self: Array, dim: int, index: Array, sparse_grad: bool) -> Array:
    if not index.size:
        return out.allocate()
    return loops.gather(_ranked(self), dim % (self.ndim or 1), _ranked(index))


gather.derivatives(
    self=lambda grad, self_shape, dim, index: grad.new_zeros(self_shape).scatter_add_(
        dim, index, grad
    )
)
gather.batching(along("dim"))


@composite(
    "take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor",
    out="out",
    casts=False,
    apart=("self", "indices"),
)
def take_along_dim(self: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    if indices._dtype is not dtypes.int64:
        raise RuntimeError(f"indices must be torch.int64, not {indices._dtype}")
    if dim is None:
        self, indices, dim = self.reshape(self.numel()), indices.reshape(indices.numel()), 0
    if self.ndim != indices.ndim:
        raise RuntimeError(f"indices have {indices.ndim} dimensions, but the input has {self.ndim}")
    dim, size = wrap_dim(dim, self.ndim), self.size(dim)
    before = geometry.broadcast_shapes(self._shape[:dim], indices._shape[:dim])
    after = geometry.broadcast_shapes(self._shape[dim + 1 :], indices._shape[dim + 1 :])
    places = aten.where((indices < 0) & (indices >= -size), indices + size, indices)
    return self.expand(*before, -1, *after).gather(dim, places.expand(*before, -1, *after))


def _scatter(self: Array, dim: int, index: Array, src: Array, reduce: str | None = None) -> None:
    if index.size:
        loops.scatter(_ranked(self), dim % (self.ndim or 1), _ranked(index), _ranked(src), reduce)


def _used_part(src: Tensor, index: Tensor) -> Any:
    """The corner of `src` that a scatter reads."""
    if known(index.numel() == 0):
        return src.new_zeros(index._shape)
    for dim, count in enumerate((index._shape or (1,))[: src.ndim]):
        if not known(count == src._shape[dim]):
            src = aten.slice(src, dim, 0, count)
    return src if src.ndim == index.ndim else src.view(index._shape)


def _source_gradient(used: Tensor, index: Tensor, src_shape: Shape) -> Tensor:
    if used._shape == src_shape:
        return used
    whole = used.new_zeros(src_shape)
    _used_part(whole, index).copy_(used)
    return whole


def _gathered_gradient(grad: Tensor, dim: int, index: Tensor, src_shape: Shape) -> Tensor:
    return _source_gradient(grad.gather(dim, index), index, src_shape)


scatter_ = mutation(f"scatter_.src({_TARGET}, Tensor src) -> Tensor(a!)", **_SCATTERS)(_check_index)
scatter_.kernel(_scatter)
scatter_.derivatives(self=lambda grad, dim, index: grad.scatter(dim, index, 0))


@scatter_.derivative("src")
def _(grad: Tensor, dim: int, index: Tensor, src_shape: Shape) -> Tensor:
    used = grad.gather(dim, index)
    if index.ndim == grad.ndim > 0 and not known(index._shape[dim] <= 1):
        # A value that a later one replaces has no part in the result.
        dim, sizes = dim % index.ndim, list(index._shape)
        turns = aten.arange(sizes[dim], device=index.device)
        turns = turns.view(sizes[dim], *[1] * (index.ndim - 1 - dim)).expand(sizes)
        sizes[dim] = grad._shape[dim]
        last = turns.new_zeros(sizes).scatter(dim, index, turns).gather(dim, index)
        used = aten.where(last == turns, used, 0)
    return _source_gradient(used, index, src_shape)


scatter_.batching(along("dim"))

scatter_add_ = mutation(f"scatter_add_({_TARGET}, Tensor src) -> Tensor(a!)", **_SCATTERS)(
    _check_index
)
scatter_add_.kernel(partial(_scatter, reduce="sum"))
scatter_add_.derivatives(self=lambda grad: grad, src=_gathered_gradient)
scatter_add_.batching(along("dim"))


@composite(
    f"scatter_.value({_TARGET}, Scalar value) -> Tensor(a!)", expose=Expose.METHOD, casts=False
)
def scatter_value(self: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return self.scatter_(dim, index, self.new_full((), value).expand(index._shape))


@composite(
    f"scatter_.reduce({_TARGET}, Tensor src, *, str reduce) -> Tensor(a!)",
    f"scatter_.value_reduce({_TARGET}, Scalar value, *, str reduce) -> Tensor(a!)",
    expose=Expose.METHOD,
    casts=False,
)
def scatter_combining(self: Tensor, dim: int, index: Tensor, src: Any, reduce: str) -> Tensor:
    if reduce not in ("add", "multiply"):
        raise RuntimeError(f"reduce must be 'add' or 'multiply', not {reduce!r}")
    if not isinstance(src, Tensor):
        src = self.new_full((), src).expand(index._shape)
    if reduce == "add":
        return self.scatter_add_(dim, index, src)
    return self.scatter_reduce_(dim, index, src, "prod")


@mutation(
    f"scatter_reduce_.two({_TARGET}, Tensor src, str reduce, *, bool include_self=True)"
    " -> Tensor(a!)",
    **_REDUCING,
)
def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> None:
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce must be sum, prod, mean, amax or amin, not {reduce!r}")
    if self._dtype.kind == {"mean": "b", "amax": "c", "amin": "c"}.get(_REDUCTIONS[reduce]):
        raise NotImplementedError(f"{reduce} is not defined for {self._dtype}")
    _check_index(self, dim, index, src)


def _neutral(reduce: str, dtype: dtypes.dtype) -> Any:
    if reduce not in ("amax", "amin"):
        return reduce == "prod"
    if dtype.kind in "iu":
        return iinfo(dtype).min if reduce == "amax" else iinfo(dtype).max
    if dtype.kind == "b":
        return reduce == "amin"
    return -np.inf if reduce == "amax" else np.inf


@scatter_reduce.kernel
def _(self: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool) -> None:
    if not index.size:
        return
    reduce, axis = _REDUCTIONS[reduce], dim % (self.ndim or 1)
    neutral = _neutral(reduce, dtypes.from_numpy(self.dtype))

    def update(totals: Array, places: Array, terms: Array) -> None:
        def everywhere(value: Any, like: Array) -> Array:
            return np.broadcast_to(np.array(value, like.dtype), places.shape)

        if not include_self:
            loops.scatter(totals, axis, places, everywhere(neutral, totals), None)
        loops.scatter(totals, axis, places, terms, "sum" if reduce == "mean" else reduce)
        if reduce == "mean":
            counts = np.full(totals.shape, int(include_self), np.int64)
            loops.scatter(counts, axis, places, everywhere(1, counts), "sum")
            divide = np.floor_divide if totals.dtype.kind in "iu" else np.divide
            divide(totals, np.maximum(counts, 1, out=counts), out=totals, casting="unsafe")

    loops.update_reached(_ranked(self), axis, _ranked(index), _ranked(src), update)


def _products_of_others(self: Tensor, dim: int, index: Tensor, src: Tensor) -> tuple[Any, Any]:
    """For each factor in `self` and in `src`, the product of the rest of its group."""

    def split(factors: Tensor) -> tuple[Any, Any, Any]:
        is_zero = factors == 0
        zeros = aten.where(is_zero, factors, 0)
        return aten.where(is_zero, 1, factors), is_zero.to(dtypes.int64), zeros

    def without(part: Any, product: Any, count: Any, zeros: Any) -> Any:
        # A single other zero stays a factor, so that the second derivative is right too.
        others = count - part[1]
        return product / part[0] * aten.where(others == 0, 1, (zeros - part[2]) * (others == 1))

    own, given = split(self), split(src)
    totals = [
        mine.scatter_reduce(dim, index, theirs, reduce)
        for mine, theirs, reduce in zip(own, given, ("prod", "sum", "sum"), strict=True)
    ]
    return without(own, *totals), without(given, *[each.gather(dim, index) for each in totals])


@scatter_reduce.derivative("self", "src")
def _(
    grad: Tensor,
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool,
    result: Tensor,
) -> tuple[Tensor, Tensor]:
    reduce, used = _REDUCTIONS[reduce], _used_part(src, index)
    counted = aten.ones_like(self, dtype=dtypes.bool)
    if not include_self:
        counted = counted.scatter(dim, index, False)
    if reduce == "prod":
        factors = _products_of_others(aten.where(counted, self, 1), dim, index, used)
        own, given = conjugate(factors[0]) * counted, conjugate(factors[1])
    elif reduce in ("sum", "mean"):
        own, given = counted, aten.ones_like(used, dtype=dtypes.bool)
    else:
        own, given = counted & (self == result), used == result.gather(dim, index)
    if reduce not in ("sum", "prod"):
        # The terms of a mean share its gradient, and so do equal extremes.
        sharers = own.to(dtypes.int64).scatter_add(dim, index, given.to(dtypes.int64))
        grad = grad / aten.clamp_min(sharers, 1)
    to_src = grad.gather(dim, index)
    if reduce == "prod":
        return aten.where(counted, grad * own, 0), _source_gradient(
            to_src * given, index, src._shape
        )
    return aten.where(own, grad, 0), _source_gradient(
        aten.where(given, to_src, 0), index, src._shape
    )


scatter_reduce.batching(along("dim"))


def _for_each_element(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """An index of slices as an index of elements. The kernel notices that they repeat."""
    dim, shape = wrap_dim(dim, self.ndim), source._shape or (1,)
    _check_vector(index)
    own = self._shape or (1,)
    if len(own) != len(shape) or (own[:dim], own[dim + 1 :]) != (shape[:dim], shape[dim + 1 :]):
        raise RuntimeError(
            f"the source of size {list(source._shape)} must match the destination of size "
            f"{list(self._shape)}, except at dimension {dim}"
        )
    if index.numel() != shape[dim]:
        raise IndexError(f"there are {index.numel()} indices for {shape[dim]} slices of the source")
    return index.view(shape[dim], *[1] * (len(shape) - dim - 1)).expand(shape)


@composite(f"index_add_({_TARGET}, Tensor source, *, Scalar alpha=1) -> Tensor(a!)", **_SCATTERS)
def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    places = _for_each_element(self, dim, index, source)
    if not known(alpha == 1):
        source = source * source.new_full((), alpha)
    return self.scatter_add_(dim, places, source)


@composite(f"index_copy_({_TARGET}, Tensor source) -> Tensor(a!)", **_SCATTERS)
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return self.scatter_(dim, _for_each_element(self, dim, index, source), source)


@composite(
    f"index_reduce_({_TARGET}, Tensor source, str reduce, *, bool include_self=True) -> Tensor(a!)",
    **_REDUCING,
)
def index_reduce_(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(f"reduce must be prod, mean, amax or amin, not {reduce!r}")
    places = _for_each_element(self, dim, index, source)
    return self.scatter_reduce_(dim, places, source, reduce, include_self=include_self)
