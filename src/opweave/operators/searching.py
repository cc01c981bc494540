"""Looking for the elements of one tensor in another."""

from __future__ import annotations

from typing import Any

import numpy as np

from opweave.core import dtypes, promotion
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels.reduce import widened
from opweave.operators.declare import NumberSpec, Spec, composite, primitive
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


@primitive(f"isin.Tensor_Tensor(Tensor elements, Tensor test_elements, {_MEMBERSHIP}")
def isin(elements: Tensor, test_elements: Tensor, assume_unique: bool, invert: bool) -> Spec:
    check_kind(elements._dtype, "uif")
    check_kind(test_elements._dtype, "uif")
    return Spec(elements._shape, dtypes.bool)


@isin.kernel
def _(out: Spec, elements: Array, test_elements: Array, assume_unique: bool, invert: bool) -> Any:
    elements, test_elements = _comparable(elements, test_elements)
    if elements.size * test_elements.size > 4096:
        return np.isin(elements, test_elements, invert=invert)
    found = np.logical_or.reduce(elements[..., None] == test_elements.ravel(), -1)
    return ~found if invert else found


@isin.decomposition
def _(elements: Tensor, test_elements: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    found = (elements.unsqueeze(-1) == test_elements.reshape(-1)).any(-1)
    return ~found if invert else found


isin.derivatives()


@composite(f"isin.Tensor_Scalar(Tensor elements, Scalar test_element, {_MEMBERSHIP}")
def isin_number(elements: Tensor, test_element: Any, assume_unique: bool, invert: bool) -> Any:
    return aten.isin(elements, _number_beside(elements, test_element), invert=invert)


@composite(f"isin.Scalar_Tensor(Scalar element, Tensor test_elements, {_MEMBERSHIP}")
def number_isin(element: Any, test_elements: Tensor, assume_unique: bool, invert: bool) -> Any:
    return aten.isin(_number_beside(test_elements, element), test_elements, invert=invert)
