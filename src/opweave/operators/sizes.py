"""A tensor's sizes and strides as operators, which is how a traced graph reads them."""

from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, composite

for _schema, _method in (
    ("sym_size.int(Tensor self, int dim) -> SymInt", Tensor.size),
    ("sym_stride.int(Tensor self, int dim) -> SymInt", Tensor.stride),
    ("sym_numel(Tensor self) -> SymInt", Tensor.numel),
    ("sym_storage_offset(Tensor self) -> SymInt", Tensor.storage_offset),
):
    composite(_schema, expose=Expose.NOWHERE)(_method)
