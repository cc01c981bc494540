"""Complex numbers and their parts. Conjugation is eager: no tensor carries a pending one."""

from __future__ import annotations

from math import pi
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.public import add_method, function
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import Value, conjugate
from opweave.operators.declare import Expose, Promotion, Window, composite, pointwise, unary, view


@view("view_as_real(Tensor(a) self) -> Tensor(a)", expose=Expose.FUNCTION)
def view_as_real(self: Tensor) -> Window:
    if not self._dtype.is_complex:
        raise RuntimeError(f"expected a complex tensor, not {self._dtype}")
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


view_as_complex.derivatives(self=lambda grad: aten.view_as_real(grad))
view_as_complex.inverse(lambda source, numbers: aten.view_as_real(numbers))
view_as_complex.batching(lambda batch, self: aten.view_as_complex(self))


@composite("real(Tensor(a) self) -> Tensor(a)", expose=Expose.FUNCTION)
def real(self: Tensor) -> Any:
    return aten.view_as_real(self).select(-1, 0) if self._dtype.is_complex else self


@composite("imag(Tensor(a) self) -> Tensor(a)", expose=Expose.FUNCTION)
def imag(self: Tensor) -> Any:
    return aten.view_as_real(self).select(-1, 1)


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


@composite("conj(Tensor(a) self) -> Tensor(a)")
def conj(self: Tensor) -> Any:
    return aten._conj_physical(self) if self._dtype.is_complex else self


composite("conj_physical(Tensor self) -> Tensor", inplace=True)(conj.body)
composite("resolve_conj(Tensor(a) self) -> Tensor(a)")(lambda self: self)
composite("resolve_neg(Tensor(a) self) -> Tensor(a)")(lambda self: self)
composite("is_conj(Tensor self) -> bool")(lambda self: False)
composite("is_neg(Tensor self) -> bool")(lambda self: False)


@pointwise(
    "complex(Tensor real, Tensor imag) -> Tensor", promote=Promotion.COMPLEX, numpy_only=True
)
def complex_(x: Value, y: Value) -> Value:
    # Not x + 1j * y, which turns an infinite y into a NaN in the real part.
    result = np.empty(np.broadcast_shapes(x.shape, y.shape), np.result_type(x, np.complex64))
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
