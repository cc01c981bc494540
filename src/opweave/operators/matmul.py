"""Products of matrices and vectors."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from opweave.core import dtypes, flags, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.keys import is_unobserved
from opweave.core.promotion import promote_types
from opweave.core.state import state
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels.matmul import matmul as multiply_arrays
from opweave.native.locks import using_blas
from opweave.operators.arithmetic import conjugate
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import Batch, along


def _check_ranks(**operands: tuple[Tensor, int]) -> None:
    for name, (tensor, rank) in operands.items():
        if len(tensor._shape) != rank:
            kind = {1: "a 1D tensor", 2: "a matrix", 3: "a 3D tensor"}[rank]
            raise RuntimeError(f"{name} must be {kind}, but has size {list(tensor._shape)}")


def _mismatch(left: Shape, right: Shape) -> RuntimeError:
    first, second = ("x".join(map(str, shape)) for shape in (left, right))
    return RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({first} and {second})")


def common_dtype(first: Tensor, second: Tensor) -> dtypes.dtype:
    dtype = first._dtype
    if second._dtype is not dtype:
        raise RuntimeError(
            f"the operands must have the same dtype, but got {dtype} and {second._dtype}"
        )
    if dtype is dtypes.bool:
        raise NotImplementedError("matrix products are not implemented for torch.bool")
    return dtype


def _check_addend(addend: Tensor, factor: Tensor, shape: Shape) -> None:
    common_dtype(addend, factor)
    if len(addend._shape) != 1 or not shape or not known(addend._shape[0] == shape[-1]):
        geometry.check_expands_to(addend._shape, shape)


def _product_spec(left: Tensor, right: Tensor, batch: Shape) -> Spec:
    first, second = left._shape, right._shape
    if first[-1] != second[-2]:
        raise _mismatch(first, second)
    return Spec((*batch, first[-2], second[-1]), common_dtype(left, right))


def _multiply(out: Spec, left: Array, right: Array, bias: Array | None = None) -> Array:
    if out.dtype.kind == "f":
        return multiply_arrays(left, right, bias)
    if 0 in out.shape:  # NumPy would visit each empty matrix of the batch
        return out.allocate()
    with using_blas():
        product = np.matmul(left, right)
    return product if bias is None else product + bias


def _multiply_plainly(out: Spec, left: Array, right: Array) -> Array:
    wide = dtypes.float64.numpy if out.dtype.kind == "f" else out.dtype.numpy
    product: Array = np.einsum("...ik,...kj->...ij", left.astype(wide), right.astype(wide))
    return product


def _adjoint(matrices: Tensor) -> Tensor:
    return conjugate(matrices).transpose(-2, -1)


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix with all but the last dimension folded into its rows."""
    shape = tensor._shape
    return tensor if len(shape) == 2 else tensor.reshape(prod(shape[:-1]), shape[-1])


@primitive("mm(Tensor self, Tensor mat2) -> Tensor", casts=False)
def mm(self: Tensor, mat2: Tensor) -> Spec:
    if len(self._shape) != 2 or len(mat2._shape) != 2:
        _check_ranks(self=(self, 2), mat2=(mat2, 2))
    return _product_spec(self, mat2, ())


@primitive("bmm(Tensor self, Tensor mat2) -> Tensor", casts=False)
def bmm(self: Tensor, mat2: Tensor) -> Spec:
    if len(self._shape) != 3 or len(mat2._shape) != 3:
        _check_ranks(batch1=(self, 3), batch2=(mat2, 3))
    if self._shape[0] != mat2._shape[0]:
        raise _mismatch(self._shape, mat2._shape)
    return _product_spec(self, mat2, self._shape[:1])


# Folding several batch dimensions into the one of `bmm` would copy transposed heads.
@primitive("_broadcast_bmm(Tensor self, Tensor mat2) -> Tensor", expose=Expose.NOWHERE, out=False)
def broadcast_bmm(self: Tensor, mat2: Tensor) -> Spec:
    if len(self._shape) < 2 or len(mat2._shape) < 2:
        raise _mismatch(self._shape, mat2._shape)
    return _product_spec(self, mat2, geometry.broadcast_shapes(self._shape[:-2], mat2._shape[:-2]))


@broadcast_bmm.decomposition
def _(self: Tensor, mat2: Tensor) -> Tensor:
    batch = geometry.broadcast_shapes(self._shape[:-2], mat2._shape[:-2])
    left, right = (
        each.expand(*batch, *each._shape[-2:]).reshape(prod(batch), *each._shape[-2:])
        for each in (self, mat2)
    )
    return left.bmm(right).view(*batch, self._shape[-2], mat2._shape[-1])


def _batched_product(batch: Batch, self: Tensor, mat2: Tensor) -> Tensor:
    rank = max(batch.rank(self), batch.rank(mat2))
    return batch.aligned(self, rank).matmul(batch.aligned(mat2, rank))


def summed_product(left: Tensor, right: Tensor, shape: Shape) -> Tensor:
    """`left @ right` as the gradient of matrices of `shape`, which may have been broadcast.

    Batch dimensions that `shape` lacks join the product's own sum, so that a matrix that served
    many examples does not get a gradient for each.
    """
    if len(left._shape) == 2 or len(right._shape) == 2:
        return left.matmul(right)
    joined = [
        dim
        for dim in range(-min(left.ndim, right.ndim), -2)
        if (dim < -len(shape) or known(shape[dim] == 1))
        and known(left._shape[dim] == right._shape[dim])
        and not known(left._shape[dim] == 1)
    ]
    (rows, depth), columns = left._shape[-2:], right._shape[-1]
    # Joining copies the operands, which is the greater cost where the products are small.
    if not joined or known(rows * columns <= depth * (rows + columns)):
        return left.matmul(right)
    depth *= prod([left._shape[dim] for dim in joined])

    def folded(matrices: Tensor) -> Tensor:
        dims = range(-matrices.ndim, -2)
        batch = [1 if dim in joined else matrices._shape[dim] for dim in dims]
        ordered = matrices.permute([*[dim for dim in dims if dim not in joined], *joined, -2, -1])
        return ordered.reshape(*batch, depth, matrices._shape[-1])

    return folded(left.transpose(-2, -1)).transpose(-2, -1).matmul(folded(right))


for _product in (mm, bmm, broadcast_bmm):
    _product.batching(_batched_product)
    _product.kernel(_multiply)
    _product.reference(_multiply_plainly)
    _product.multiplies("self", "mat2", precision=flags.matmul_precision)
    _product.derivatives(
        self=lambda grad, mat2, self_shape: summed_product(grad, _adjoint(mat2), self_shape),
        mat2=lambda grad, self, mat2_shape: summed_product(_adjoint(self), grad, mat2_shape),
    )


@primitive(
    "linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", expose=Expose.NOWHERE
)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Spec:
    given, weights = input._shape, weight._shape
    if not given or not 1 <= len(weights) <= 2:
        raise RuntimeError(
            "expected an input of at least 1D and a 1D or 2D weight, "
            f"but they are {len(given)}D and {len(weights)}D"
        )
    if given[-1] != weights[-1]:
        raise _mismatch((prod(given[:-1]), given[-1]), weights[::-1])
    shape = given[:-1] + weights[:-1]
    if bias is not None:
        _check_addend(bias, weight, shape)
    return Spec(shape, common_dtype(input, weight))


@linear.kernel
def _(out: Spec, input: Array, weight: Array, bias: Array | None) -> Any:
    if weight.ndim == 1 or (bias is not None and bias.ndim > 1):
        return NotImplemented
    if input.ndim == 2:
        return _multiply(out, input, weight.T, bias)
    rows = input.reshape(prod(out.shape[:-1]), weight.shape[1])
    return _multiply(out, rows, weight.T, bias).reshape(out.shape)


@linear.decomposition
def _(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = input.matmul(weight.transpose(0, -1))
    return product if bias is None else product + bias


@linear.derivative("input")
def _(grad: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim == 1:
        return grad.unsqueeze(-1) * conjugate(weight)
    return aten.linear.default(grad, _adjoint(weight))


@primitive("_sum_of_outer(Tensor self, Tensor other) -> Tensor", expose=Expose.NOWHERE, out=False)
def sum_of_outer(self: Tensor, other: Tensor) -> Spec:
    """The gradient of a weight in one call, where views and a product would take six."""
    if not self._shape or not other._shape or self._shape[:-1] != other._shape[:-1]:
        raise _mismatch(self._shape, other._shape)
    return Spec((self._shape[-1], other._shape[-1]), common_dtype(self, other))


@sum_of_outer.kernel
def _(out: Spec, self: Array, other: Array) -> Array:
    rows = prod(self.shape[:-1])
    return _multiply(out, self.reshape(rows, out.shape[0]).T, other.reshape(rows, out.shape[1]))


@sum_of_outer.decomposition
def _(self: Tensor, other: Tensor) -> Tensor:
    return as_rows(self).transpose(0, 1).mm(as_rows(other))


sum_of_outer.multiplies("self", "other", precision=flags.matmul_precision)


@linear.derivative("weight")
def _(grad: Tensor, input: Tensor, weight_shape: Shape) -> Tensor:
    is_real_matrix = len(weight_shape) == 2 and input._dtype.kind == "f"
    if is_real_matrix and is_unobserved(state.keys | grad._keys | input._keys):
        return aten._sum_of_outer.default(grad, input)
    rows = conjugate(as_rows(input))
    if len(weight_shape) == 1:
        return grad.reshape(rows._shape[0]).matmul(rows)
    return as_rows(grad).transpose(0, 1).mm(rows)


linear.multiplies("input", "weight", precision=flags.matmul_precision)
linear.derivatives(bias=lambda grad: grad)
linear.batching(along(shared=("weight", "bias")))


def _scaled(tensor: Tensor, factor: Any) -> Tensor:
    if isinstance(factor, complex) and not tensor._dtype.is_complex:
        raise RuntimeError(f"the factor {factor} cannot be converted to {tensor._dtype}")
    if tensor._dtype.kind in "iu" and isinstance(factor, float):
        factor = int(factor)
    elif tensor._dtype is dtypes.bool:
        factor = bool(factor)
    return tensor if known(factor == 1) else tensor * factor


def _add_product(
    multiply: Callable[[Tensor, Tensor], Tensor],
    addend: Tensor,
    left: Tensor,
    right: Tensor,
    beta: Any,
    alpha: Any,
) -> Tensor:
    """`beta * addend + alpha * multiply(left, right)`. With `beta` 0, not even NaN is added."""
    dtype = addend._dtype
    wide = dtypes.accumulator(dtype) if dtype.kind == "f" else dtype
    product = _scaled(multiply(left.to(wide), right.to(wide)), alpha)
    geometry.check_expands_to(addend._shape, product._shape)
    if known(beta == 0) and not addend.requires_grad:
        return product.to(dtype)
    if known(beta == 0):  # the addend still gets a gradient, of zeros
        addend = aten.slice(addend.unsqueeze(0), 0, 0, 0).sum(0)
    return (product + _scaled(addend.to(wide), beta)).to(dtype)


@primitive(
    "addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
    casts=False,
    inplace=True,
)
def addmm(self: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Spec:
    if len(mat1._shape) != 2 or len(mat2._shape) != 2:
        _check_ranks(mat1=(mat1, 2), mat2=(mat2, 2))
    spec = _product_spec(mat1, mat2, ())
    _check_addend(self, mat2, spec.shape)
    return spec


@addmm.kernel
def _(out: Spec, self: Array, mat1: Array, mat2: Array, beta: Any, alpha: Any) -> Any:
    if alpha == 1 and beta in (0, 1):
        return _multiply(out, mat1, mat2, self if beta else None)
    return NotImplemented


@addmm.decomposition
def _(self: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _add_product(aten.mm, self, mat1, mat2, beta, alpha)


addmm.multiplies("mat1", "mat2", precision=flags.matmul_precision)
addmm.derivatives(
    self=lambda grad, beta: _scaled(grad, conjugate(beta)),
    mat1=lambda grad, mat2, alpha: _scaled(grad.mm(_adjoint(mat2)), conjugate(alpha)),
    mat2=lambda grad, mat1, alpha: _scaled(_adjoint(mat1).mm(grad), conjugate(alpha)),
)


@composite("matmul(Tensor self, Tensor other) -> Tensor", casts=False)
def matmul(self: Tensor, other: Tensor) -> Tensor:
    left, right = len(self._shape), len(other._shape)
    if not left or not right:
        raise RuntimeError(
            f"both arguments need to be at least 1D, but they are {left}D and {right}D"
        )
    if right == 1:
        return self.matmul(other.unsqueeze(1)).squeeze(-1)
    if right == 2:
        product = as_rows(self).mm(other)
        return product if left == 2 else product.view(*self._shape[:-1], other._shape[1])
    if left == 1:
        return self.unsqueeze(0).matmul(other).squeeze(-2)
    if left == right == 3 and known(self._shape[0] == other._shape[0]):
        return self.bmm(other)
    return aten._broadcast_bmm.default(self, other)


@composite("mv(Tensor self, Tensor vec) -> Tensor", casts=False)
def mv(self: Tensor, vec: Tensor) -> Tensor:
    _check_ranks(self=(self, 2), vec=(vec, 1))
    return self.matmul(vec)


@composite("dot(Tensor self, Tensor tensor) -> Tensor", casts=False)
def dot(self: Tensor, tensor: Tensor) -> Tensor:
    _check_ranks(self=(self, 1), tensor=(tensor, 1))
    return self.matmul(tensor)


@composite("vdot(Tensor self, Tensor other) -> Tensor")
def vdot(self: Tensor, other: Tensor) -> Tensor:
    return conjugate(self).dot(other)


@composite("inner(Tensor self, Tensor other) -> Tensor")
def inner(self: Tensor, other: Tensor) -> Tensor:
    if not self._shape or not other._shape:
        return self * other
    product = as_rows(self).mm(as_rows(other).transpose(0, 1))
    return product.view(self._shape[:-1] + other._shape[:-1])


@composite("outer(Tensor self, Tensor vec2) -> Tensor")
def outer(self: Tensor, vec2: Tensor) -> Tensor:
    _check_ranks(self=(self, 1), vec2=(vec2, 1))
    return self.unsqueeze(1) * vec2


@composite("ger(Tensor self, Tensor vec2) -> Tensor")
def ger(self: Tensor, vec2: Tensor) -> Tensor:
    return self.outer(vec2)


@composite(
    "addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
    inplace=True,
)
def addmv(self: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any) -> Tensor:
    _check_ranks(mat=(mat, 2), vec=(vec, 1))
    return self.unsqueeze(-1).addmm(mat, vec.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


@composite(
    "addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
    inplace=True,
)
def addr(self: Tensor, vec1: Tensor, vec2: Tensor, beta: Any, alpha: Any) -> Tensor:
    dtype = promote_types(self._dtype, promote_types(vec1._dtype, vec2._dtype))
    if dtype.kind in "iub" and (isinstance(beta, float) or isinstance(alpha, float)):
        raise RuntimeError(f"beta and alpha must be integers for {dtype}, not {beta} and {alpha}")
    return _add_product(aten.outer, self.to(dtype), vec1, vec2, beta, alpha)


@composite(
    "baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1)"
    " -> Tensor",
    casts=False,
    inplace=True,
)
def baddbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    common_dtype(self, batch1)
    common_dtype(batch1, batch2)
    return _add_product(aten.bmm, self, batch1, batch2, beta, alpha)


@composite(
    "addbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
    inplace=True,
)
def addbmm(self: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    count, rows, _ = bmm.rule(batch1, batch2).shape
    side_by_side = batch1.transpose(0, 1).reshape(rows, count * batch1._shape[2])
    return self.addmm(side_by_side, as_rows(batch2), beta=beta, alpha=alpha)
