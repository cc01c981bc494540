"""Looking up rows of a table by number."""

from __future__ import annotations

from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels import indexing as loops
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.gathering import check_positions


def check_lookup(weight: Tensor, indices: Tensor, sparse: bool) -> None:
    if sparse:
        raise NotImplementedError("sparse=True is not supported: there are no sparse tensors")
    if len(weight._shape) != 2:
        raise RuntimeError(f"the weight must be 2-D, but has size {list(weight._shape)}")
    check_positions(indices)


@primitive(
    "embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
    "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor"
)
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Spec:
    check_lookup(weight, indices, sparse)
    return Spec((*indices._shape, weight._shape[1]), weight._dtype)


@embedding.kernel
def _(out: Spec, weight: Array, indices: Array, *options: Any) -> Array:
    return loops.take(weight, 0, indices)


@embedding.decomposition
def _(weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    rows = weight.index_select(0, indices.reshape(indices.numel()))
    return rows.view((*indices._shape, weight._shape[1]))


@embedding.derivative("weight")
def _(
    grad: Tensor, weight_shape: Shape, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool
) -> Any:
    rows = weight_shape[0]
    return aten.embedding_dense_backward(grad, indices, rows, padding_idx, scale_grad_by_freq)


@composite(
    "embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
    "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor",
    expose=Expose.NOWHERE,
)
def embedding_dense_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, by_frequency: bool
) -> Tensor:
    places, width = indices.reshape(indices.numel()), grad_output.size(-1)
    rows = grad_output.reshape(indices.numel(), width)
    if by_frequency:
        counts = places.new_zeros((num_weights,)).index_add_(0, places, aten.ones_like(places))
        rows = rows / counts.index_select(0, places).unsqueeze(1)
    total = rows.new_zeros((num_weights, width)).index_add(0, places, rows)
    if 0 <= padding_idx < num_weights:
        total.select(0, padding_idx).zero_()
    return total


@composite(
    "embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, float norm_type)"
    " -> Tensor(a!)",
    expose=Expose.FUNCTION,
)
def embedding_renorm_(self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    check_lookup(self, indices, sparse=False)
    if known(indices.numel() > self._shape[0]):
        # Each row once. In place of one that is not named stands the first that is.
        every = aten.arange(self._shape[0], device=self.device)
        is_named = every.new_zeros(every._shape).index_put([indices], every.new_ones(())) == 1
        indices = aten.where(is_named, every, indices.reshape(-1)[0])
    rows = aten.index.Tensor(self, [indices])
    wide = rows.to(dtypes.accumulator(rows._dtype))
    norms = aten.linalg_vector_norm(wide, norm_type, [-1], True)
    shrunk = (wide * (max_norm / (norms + 1e-7))).to(rows._dtype)
    return self.index_put_([indices], aten.where(norms > max_norm, shrunk, rows))


@composite("one_hot(Tensor self, int num_classes=-1) -> Tensor", expose=Expose.NOWHERE, out=False)
def one_hot(self: Tensor, num_classes: int) -> Tensor:
    if self._dtype is not dtypes.int64:
        raise RuntimeError(f"the classes must be torch.int64, not {self._dtype}")
    if num_classes == -1:
        if self.numel() == 0:
            raise RuntimeError("the number of classes can't be inferred from an empty tensor")
        num_classes = aten.clamp_min(aten.max(self), 0).item() + 1
    return self.new_zeros((*self._shape, num_classes)).scatter_(-1, self.unsqueeze(-1), 1)
