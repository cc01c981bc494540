"""Layers that compare two batches of vectors."""

from opweave.core.portable import defaults
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.base.layers import FunctionLayer
from opweave.nn.modules.module import Module


class CosineSimilarity(FunctionLayer, function=F.cosine_similarity, dim=1, eps=1e-8):
    _input_names = ("x1", "x2")

    def extra_repr(self) -> str:
        return ""


class PairwiseDistance(Module):
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""

    _later_fields = defaults(keepdim=False)

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
