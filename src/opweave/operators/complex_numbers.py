"""Complex numbers and their parts. `conj` is a view: see `core.dispatch.signs`."""

from __future__ import annotations

from math import pi
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.public import add_method, function
from opweave.core.dispatch.signs import flipped, resolved, signs_of
from opweave.core.keys import Key
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import Value, conjugate
from opweave.operators.declare import Expose, Promotion, Window, composite, pointwise, unary, view
from opweave.operators.declare.view import SignFlip


def _check_complex(self: Tensor) -> None:
    if not self._dtype.is_complex:
        raise RuntimeError(f"expected a complex tensor, not {self._dtype}")


@view("view_as_real(Tensor(a) self) -> Tensor(a)", expose=Expose.FUNCTION)
def view_as_real(self: Tensor) -> Window:
    _check_complex(self)
    strides = self._strides and (*[2 * stride for stride in self._strides], 1)
    return self._dtype.to_real(), (*self._shape, 2), strides or None, 2 * self.storage_offset()


def _from_pairs(pairs: Tensor) -> Any:
    """`view_as_complex` for any strides, as a copy."""
    return aten.complex(pairs.select(-1, 0), pairs.select(-1, 1))


view_as_real.derivatives(self=lambda grad: _from_pairs(grad))
view_as_real.inverse(lambda source, pairs: _from_pairs(pairs))
view_as_real.batching(lambda batch, self: aten.view_as_real(self))


@view("view_as_complex(Tensor(a) self) -> Tensor(a)", expose=Expose.FUNCTION)
def view_as_complex(self: Tensor) -> Window:
    if self._dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(f"expected torch.float32 or torch.float64, not {self._dtype}")
    if not self._shape or self._shape[-1] != 2:
        raise RuntimeError(f"the last dimension must have size 2, but the sizes are {self.shape}")
    *strides, last = self.stride()
    offset, shape = self.storage_offset(), self._shape[:-1]
    is_odd = (size != 1 and stride % 2 != 0 for size, stride in zip(shape, strides, strict=True))
    if last != 1 or offset % 2 != 0 or any(is_odd):
        raise RuntimeError(
            "the last stride must be 1, and the other strides and the storage offset even, "
            f"not {list(self.stride())} and {offset}"
        )
    halved = None if self._strides is None else tuple([stride // 2 for stride in strides])
    return self._dtype.to_complex(), shape, halved, offset // 2


view_as_complex.derivatives(self=lambda grad: aten.view_as_real(resolved(grad)))
view_as_complex.inverse(lambda source, numbers: aten.view_as_real(resolved(numbers)))
view_as_complex.batching(lambda batch, self: aten.view_as_complex(self))


def _pairs(self: Tensor) -> Any:
    """The parts as they are in memory, whether or not `self` shows them conjugated."""
    return aten.view_as_real(flipped(self, signs_of(self) & Key.Conjugate.bit))


@composite("real(Tensor(a) self) -> Tensor(a)", expose=Expose.FUNCTION)
def real(self: Tensor) -> Any:
    return _pairs(self).select(-1, 0) if self._dtype.is_complex else self


@composite("imag(Tensor(a) self) -> Tensor(a)", expose=Expose.FUNCTION)
def imag(self: Tensor) -> Any:
    part = _pairs(self).select(-1, 1)
    return aten._neg_view(part) if is_conj.body(self) else part


def _add_part(name: str) -> None:
    part = function(name)

    def assign(self: Tensor, value: Any) -> None:
        part(self).copy_(value)

    add_method(name, property(part, assign))


_add_part("real")
_add_part("imag")

_conj_physical = unary(
    "_conj_physical",
    np.conjugate,
    expose=Expose.NOWHERE,
    inplace=False,
    promote=Promotion.SAME,
    numpy_only=True,
)
_conj_physical.derivatives(self=lambda grad: conjugate(grad))


def _check_inexact(self: Tensor) -> None:
    if self._dtype.kind not in "fc":
        raise RuntimeError(f"expected a floating point or complex tensor, not {self._dtype}")


_conj = SignFlip("_conj(Tensor(a) self) -> Tensor(a)", _check_complex, Key.Conjugate)
_conj.derivatives(self=lambda grad: conjugate(grad))
_conj.inverse(lambda source, view: conjugate(view))

_neg_view = SignFlip("_neg_view(Tensor(a) self) -> Tensor(a)", _check_inexact, Key.Negative)
_neg_view.derivatives(self=lambda grad: -grad)
_neg_view.inverse(lambda source, view: -view)


@composite("conj(Tensor(a) self) -> Tensor(a)")
def conj(self: Tensor) -> Any:
    return aten._conj(self) if self._dtype.is_complex else self


@composite("conj_physical(Tensor self) -> Tensor", inplace=True)
def conj_physical(self: Tensor) -> Any:
    return aten._conj_physical(self) if self._dtype.is_complex else self


@composite("is_conj(Tensor self) -> bool")
def is_conj(self: Tensor) -> bool:
    return bool(signs_of(self) & Key.Conjugate.bit)


@composite("is_neg(Tensor self) -> bool")
def is_neg(self: Tensor) -> bool:
    return bool(signs_of(self) & Key.Negative.bit)


@composite("resolve_conj(Tensor(a) self) -> Tensor(a)")
def resolve_conj(self: Tensor) -> Tensor:
    return self.clone() if is_conj.body(self) else self


@composite("resolve_neg(Tensor(a) self) -> Tensor(a)")
def resolve_neg(self: Tensor) -> Tensor:
    return self.clone() if is_neg.body(self) else self


@pointwise(
    "complex(Tensor real, Tensor imag) -> Tensor", promote=Promotion.COMPLEX, numpy_only=True
)
def complex_(x: Value, y: Value) -> Value:
    # Not x + 1j * y, which turns an infinite y into a NaN in the real part.
    result = np.empty_like(x + y, np.result_type(x, np.complex64))  # `broadcast` stops at 32 dims
    result.real, result.imag = x, y
    return result


@complex_.check
def _(dtype: dtypes.dtype, x: Tensor, y: Tensor) -> None:
    _check_parts(x, y)


def _check_parts(x: Tensor, y: Tensor) -> None:
    if x._dtype is not y._dtype or x._dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(
            f"both parts must be torch.float32 or both torch.float64, not {x._dtype} and {y._dtype}"
        )


complex_.derivatives(real=lambda grad: aten.real(grad), imag=lambda grad: aten.imag(grad))


@composite("polar(Tensor abs, Tensor angle) -> Tensor")
def polar(size: Tensor, angle: Tensor) -> Any:
    _check_parts(size, angle)
    return aten.complex(size * angle.cos(), size * angle.sin())


@composite("angle(Tensor self) -> Tensor")
def angle(self: Tensor) -> Any:
    if self._dtype.is_complex:
        return aten.atan2(aten.imag(self), aten.real(self))
    # The sign has a zero gradient, and NaN stays NaN.
    return aten.where(self.isnan(), self.detach(), self.sign().clamp(max=0).abs() * pi)
