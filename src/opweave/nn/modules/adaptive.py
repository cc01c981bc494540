"""A softmax over many classes that spends little on the rare ones."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.modules.container import ModuleList, Sequential
from opweave.nn.modules.linear import Linear
from opweave.nn.modules.module import Module


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """Classes are numbered from the most frequent, and `cutoffs` divides them into clusters.

    The head scores the first cluster's classes and each later cluster as a whole. Each later
    cluster scores its own classes from `div_value` times fewer features than the one before.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        edges = [*cutoffs, n_classes]
        if len(edges) < 2 or any(a >= b or b != int(b) for a, b in pairwise([0, *edges])):
            raise ValueError(
                f"cutoffs must be rising integers from 1 to {n_classes - 1}, not {cutoffs}"
            )
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, edges
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, self.n_clusters = edges[0], len(edges) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for rank, (start, stop) in enumerate(pairwise(edges), 1):
            sizes = (in_features, int(in_features // div_value**rank), stop - start)
            self.tail.append(
                Sequential(*[Linear(*each, False, device, dtype) for each in pairwise(sizes)])
            )

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        """The log-probability of each target, and minus their mean."""
        if target_.ndim > 1 or input_.shape[:-1] != target_.shape or not input_.ndim:
            raise RuntimeError(
                f"an input of {input_.shape} does not fit targets of {target_.shape}"
            )
        rows, targets = input_.reshape(-1, input_.shape[-1]), target_.reshape(-1)
        if ((targets < 0) | (targets >= self.n_classes)).any():
            found = f"from {targets.min()} to {targets.max()}"
            raise RuntimeError(f"targets lie from 0 to {self.n_classes - 1}, not {found}")
        in_head, output = targets, rows.new_zeros(targets.shape)
        for index, (start, stop) in enumerate(pairwise(self.cutoffs)):
            is_member = (targets >= start) & (targets < stop)
            if len(members := is_member.nonzero().flatten()):
                within = _score(self.tail[index](rows[members]), targets[members] - start)
                output = output.index_copy(0, members, within.to(output.dtype))
                in_head = in_head.masked_fill(is_member, self.shortlist_size + index)
        output = (output + _score(self.head(rows), in_head)).view(target_.shape)
        return _ASMoutput(output, -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities of all the classes."""
        head = self.head(input).log_softmax(-1)
        common, *clusters = head.split([self.shortlist_size, *[1] * self.n_clusters], -1)
        rare = [
            layer(input).log_softmax(-1) + each
            for layer, each in zip(self.tail, clusters, strict=True)
        ]
        return aten.cat([common, *rare], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class of each row."""
        best = self.head(input).argmax(-1)
        # No class is likelier than its cluster, so a common class that leads the head has won.
        if (is_open := best >= self.shortlist_size).any():
            best[is_open] = self.log_prob(input[is_open]).argmax(-1)
        return best


def _score(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, targets.unsqueeze(-1)).squeeze(-1)
