"""Looking for the elements of one tensor in another."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels.reduce import widened
from opweave.kernels.sort import at_indices, insertion_points
from opweave.operators.declare import Expose, NumberSpec, Spec, composite, primitive
from opweave.operators.declare.reducing import check_kind

_MEMBERSHIP = "*, bool assume_unique=False, bool invert=False) -> Tensor"


def _comparable(first: Array, second: Array) -> tuple[Array, Array]:
    """Both arrays rounded to their common dtype, in a form that NumPy compares quickly."""
    if first.dtype != second.dtype:
        common = promotion.promote_types(*[dtypes.from_numpy(x.dtype) for x in (first, second)])
        first, second = first.astype(common.numpy), second.astype(common.numpy)
    return widened(first), widened(second)


def _number_beside(tensor: Tensor, number: Any) -> Any:
    """A tensor of `number` that compares with `tensor` as the number itself would."""
    common = promotion.result_type(tensor, number)
    exact = dtypes.int64 if common.kind in "ui" and common.itemsize < 8 else common
    return aten.scalar_tensor(number, dtype=exact, device=tensor.device)


@primitive("equal(Tensor self, Tensor other) -> bool", tags=(Tag.data_dependent_output,))
def equal(self: Tensor, other: Tensor) -> Spec:
    return NumberSpec(dtypes.bool)


@equal.kernel
def _(out: Spec, self: Array, other: Array) -> bool:
    return self.shape == other.shape and bool(np.equal(*_comparable(self, other)).all())


equal.derivatives()


@primitive(f"isin.Tensor_Tensor(Tensor elements, Tensor test_elements, {_MEMBERSHIP}", casts=False)
def isin(elements: Tensor, test_elements: Tensor, assume_unique: bool, invert: bool) -> Spec:
    check_kind(elements._dtype, "uif")
    check_kind(test_elements._dtype, "uif")
    return Spec(elements._shape, dtypes.bool)


@isin.kernel
def _(out: Spec, elements: Array, test_elements: Array, assume_unique: bool, invert: bool) -> Any:
    elements, test_elements = _comparable(elements, test_elements)
    if 0 < test_elements.size <= 8:  # such as the tokens that end a text
        first, *others = test_elements.ravel()
        found = elements == first
        for each in others:
            found |= elements == each
    elif elements.size * test_elements.size > 4096:
        return np.isin(elements, test_elements, invert=invert)
    else:
        found = np.logical_or.reduce(elements.reshape(-1, 1) == test_elements.ravel(), -1)
    return ~found if invert else found


@isin.decomposition
def _(elements: Tensor, test_elements: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    found = (elements.unsqueeze(-1) == test_elements.reshape(-1)).any(-1)
    return ~found if invert else found


isin.derivatives()


@composite(f"isin.Tensor_Scalar(Tensor elements, Scalar test_element, {_MEMBERSHIP}", casts=False)
def isin_number(elements: Tensor, test_element: Any, assume_unique: bool, invert: bool) -> Any:
    return aten.isin(elements, _number_beside(elements, test_element), invert=invert)


@composite(f"isin.Scalar_Tensor(Scalar element, Tensor test_elements, {_MEMBERSHIP}", casts=False)
def number_isin(element: Any, test_elements: Tensor, assume_unique: bool, invert: bool) -> Any:
    return aten.isin(_number_beside(test_elements, element), test_elements, invert=invert)


@primitive(
    "searchsorted.Tensor(Tensor sorted_sequence, Tensor self, *, bool out_int32=False,"
    " bool right=False, str? side=None, Tensor? sorter=None) -> Tensor",
    expose=Expose.FUNCTION,
    casts=False,
)
def searchsorted(
    sequence: Tensor,
    self: Tensor,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Spec:
    check_kind(promotion.promote_types(sequence._dtype, self._dtype), "uif", NotImplementedError)
    if side not in (None, "left", "right") or (side == "left" and right):
        raise RuntimeError(
            f"side must be 'left' or 'right' and agree with right={right}, not {side!r}"
        )
    shape = sequence._shape
    if len(shape) != 1 and not (shape and self.ndim and shape[:-1] == self._shape[:-1]):
        raise RuntimeError(
            f"the sorted sequence must be a vector, or match the values' size {list(self._shape)} "
            f"in all but the last dimension, but has size {list(shape)}"
        )
    if sorter is not None and (sorter._dtype is not dtypes.int64 or sorter._shape != shape):
        raise RuntimeError(
            f"sorter must be torch.int64 of size {list(shape)}, not {sorter._dtype} of size "
            f"{list(sorter._shape)}"
        )
    if out_int32 and known(shape[-1] >= 1 << 31):
        raise RuntimeError(f"out_int32 can't hold the positions among {shape[-1]} elements")
    return Spec(self._shape, dtypes.int32 if out_int32 else dtypes.int64)


@searchsorted.kernel
def _(
    out: Spec,
    sequence: Array,
    self: Array,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Array | None,
) -> Any:
    if sorter is not None:
        if ((sorter < 0) | (sorter >= sequence.shape[-1])).any():
            raise RuntimeError(
                f"sorter has an index out of range for {sequence.shape[-1]} elements"
            )
        sequence = at_indices(sequence, sorter)
    return insertion_points(*_comparable(sequence, self), right or side == "right")


searchsorted.derivatives()


@composite(
    "searchsorted.Scalar(Tensor sorted_sequence, Scalar self, *, bool out_int32=False,"
    " bool right=False, str? side=None, Tensor? sorter=None) -> Tensor",
    expose=Expose.FUNCTION,
    casts=False,
)
def searchsorted_number(sequence: Tensor, self: Any, *options: Any) -> Any:
    return aten.searchsorted.Tensor.call((sequence, _number_beside(sequence, self), *options))


@composite(
    "bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool right=False)"
    " -> Tensor",
    "bucketize.Scalar(Scalar self, Tensor boundaries, *, bool out_int32=False, bool right=False)"
    " -> Tensor",
    expose=Expose.FUNCTION,
    casts=False,
)
def bucketize(self: Any, boundaries: Tensor, out_int32: bool, right: bool) -> Any:
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries must be a vector, not of size {list(boundaries._shape)}")
    return aten.searchsorted(boundaries, self, out_int32=out_int32, right=right)
