"""Softmax and its logarithm."""

from __future__ import annotations

from math import inf

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import wrap_dim
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.kernels import softmax as kernels
from opweave.operators.declare import Spec, composite, primitive
from opweave.operators.declare.batching import along

_FLOATS = frozenset((dtypes.float32, dtypes.float64, dtypes.bfloat16, dtypes.float16))


def check_floating(dtype: dtypes.dtype) -> None:
    if dtype not in _FLOATS:
        raise NotImplementedError(f"not implemented for {dtype}: it needs a real floating dtype")


def check_matches(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: dtypes.dtype) -> None:
    if tensor._shape != shape or tensor._dtype is not dtype:
        raise RuntimeError(
            f"expected {name} to have size {list(shape)} and dtype {dtype}, "
            f"but got {list(tensor._shape)} and {tensor._dtype}"
        )


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(dtypes.accumulator(tensor._dtype))


def _converted(tensor: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    return tensor if dtype is None or dtype is tensor._dtype else tensor.to(dtype)


def _forward(self: Tensor, dim: int, half_to_float: bool) -> Spec:
    wrap_dim(dim, len(self._shape))
    check_floating(self._dtype)
    if half_to_float:
        raise RuntimeError("half_to_float is not supported on CPU: convert the input instead")
    return Spec(self._shape, self._dtype)


def _backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: dtypes.dtype) -> Spec:
    check_matches("grad_output", grad_output, output._shape, input_dtype)
    check_matches("output", output, output._shape, input_dtype)
    return _forward(output, dim, False)


def _below_peak(self: Tensor, dim: int) -> Tensor:
    wide = widened(self)
    return wide if 0 in self._shape else wide - wide.detach().amax(dim, True)


_softmax = primitive("_softmax(Tensor self, int dim, bool half_to_float) -> Tensor")(_forward)


@_softmax.kernel
def _(out: Spec, self: Array, dim: int, half_to_float: bool) -> Array:
    return kernels.softmax(self, wrap_dim(dim, self.ndim))


@_softmax.decomposition
def _(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = _below_peak(self, dim).exp()
    return (weights / weights.sum(dim, True)).to(self._dtype)


@_softmax.derivative("self")
def _softmax_gradient(grad: Tensor, result: Tensor, dim: int) -> Tensor:
    return aten._softmax_backward_data(grad, result, dim, result._dtype)


_softmax.batching(along("dim"))


@primitive("_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", out=False)
def _safe_softmax(self: Tensor, dim: int, dtype: dtypes.dtype | None) -> Spec:
    """Softmax in which a slice of nothing but -inf gives zeros."""
    wrap_dim(dim, len(self._shape))
    check_floating(dtype or self._dtype)
    return Spec(self._shape, dtype or self._dtype)


@_safe_softmax.kernel
def _(out: Spec, self: Array, dim: int, dtype: dtypes.dtype | None) -> Array:
    converted = self.astype(out.dtype.numpy, copy=False)
    return kernels.softmax(converted, wrap_dim(dim, self.ndim), "safe")


@_safe_softmax.decomposition
def _(self: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    scores = _converted(self, dtype)
    is_hidden = (scores == -inf).all(dim, True)
    return scores.masked_fill(is_hidden, 0).softmax(dim).masked_fill(is_hidden, 0)


_safe_softmax.derivatives(self=_softmax_gradient)
_safe_softmax.batching(along("dim"))

_log_softmax = primitive("_log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor")(
    _forward
)


@_log_softmax.kernel
def _(out: Spec, self: Array, dim: int, half_to_float: bool) -> Array:
    return kernels.softmax(self, wrap_dim(dim, self.ndim), "log")


@_log_softmax.decomposition
def _(self: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _below_peak(self, dim)
    return (shifted - shifted.exp().sum(dim, True).log()).to(self._dtype)


@_log_softmax.derivative("self")
def _(grad: Tensor, result: Tensor, dim: int) -> Tensor:
    return aten._log_softmax_backward_data(grad, result, dim, result._dtype)


_log_softmax.batching(along("dim"))


_softmax_backward_data = primitive(
    "_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)"
    " -> Tensor",
    out="out(grad_input)",
)(_backward)


@_softmax_backward_data.kernel
def _(out: Spec, grad_output: Array, output: Array, dim: int, input_dtype: dtypes.dtype) -> Array:
    return kernels.softmax_backward(grad_output, output, wrap_dim(dim, output.ndim), log=False)


@_softmax_backward_data.decomposition
def _(grad_output: Tensor, output: Tensor, dim: int, input_dtype: dtypes.dtype) -> Tensor:
    grad, shares = widened(grad_output), widened(output)
    return (shares * (grad - (grad * shares).sum(dim, True))).to(input_dtype)


_softmax_backward_data.batching(along("dim"))


_log_softmax_backward_data = primitive(
    "_log_softmax_backward_data(Tensor grad_output, Tensor output, int dim,"
    " ScalarType input_dtype) -> Tensor"
)(_backward)


@_log_softmax_backward_data.kernel
def _(out: Spec, grad_output: Array, output: Array, dim: int, input_dtype: dtypes.dtype) -> Array:
    return kernels.softmax_backward(grad_output, output, wrap_dim(dim, output.ndim), log=True)


@_log_softmax_backward_data.decomposition
def _(grad_output: Tensor, output: Tensor, dim: int, input_dtype: dtypes.dtype) -> Tensor:
    grad = widened(grad_output)
    return (grad - widened(output).exp() * grad.sum(dim, True)).to(input_dtype)


_log_softmax_backward_data.batching(along("dim"))


@composite("softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", casts=False)
def softmax(self: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    return aten._softmax.default(_converted(self, dtype), dim, False)


@composite("log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", casts=False)
def log_softmax(self: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    return aten._log_softmax.default(_converted(self, dtype), dim, False)
