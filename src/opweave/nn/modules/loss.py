"""Losses as layers. Each applies its counterpart in `nn.functional`."""

from math import prod
from typing import Any, ClassVar

from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.base.layers import FunctionLayer, describe
from opweave.nn.functional.losses import reduction_name
from opweave.nn.modules.distance import PairwiseDistance
from opweave.nn.modules.linear import Linear

_REDUCTION: dict[str, Any] = {"size_average": None, "reduce": None, "reduction": "mean"}
_CLASSES: dict[str, Any] = {
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
}


class _Loss(FunctionLayer):
    _input_names: ClassVar[tuple[str, ...]] = ("input", "target")

    def __init__(
        self, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.reduction = reduction_name(reduction, size_average, reduce)

    @classmethod
    def _settings(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        legacy = arguments.pop("size_average", None), arguments.pop("reduce", None)
        return arguments | {"reduction": reduction_name(arguments["reduction"], *legacy)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "reduction" not in state:  # The oldest pickles have these two in its place.
            legacy = state.get("size_average"), state.get("reduce")
            state = state | {"reduction": reduction_name("mean", *legacy)}
        super().__setstate__(state)

    def _keep(self, name: str, value: Any) -> None:
        if name in ("weight", "pos_weight"):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value)

    def extra_repr(self) -> str:
        return ""


class _WeightedLoss(_Loss):
    def __init__(self, weight: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("weight", weight)


class L1Loss(_Loss, function=F.l1_loss, **_REDUCTION): ...


class MSELoss(_Loss, function=F.mse_loss, **_REDUCTION): ...


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss, **_REDUCTION, beta=1.0): ...


class HuberLoss(_Loss, function=F.huber_loss, reduction="mean", delta=1.0): ...


class CrossEntropyLoss(
    _WeightedLoss, function=F.cross_entropy, **_CLASSES, label_smoothing=0.0
): ...


class LinearCrossEntropyLoss(_WeightedLoss):
    """A linear layer, which it owns, followed by `CrossEntropyLoss`."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: None = None,
    ) -> None:
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(f"expected a weight for {num_classes} classes, not {weight.shape}")
        super().__init__(weight, reduction=reduction)
        self.num_classes, self.out_features = num_classes, out_features
        self.ignore_index, self.label_smoothing, self.options = (
            ignore_index,
            label_smoothing,
            options,
        )
        self.linear = Linear(in_features, num_classes * prod(out_features), bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        outputs, bias = (self.num_classes, *self.out_features), self.linear.bias
        return F.linear_cross_entropy(
            input,
            self.linear.weight.unflatten(0, outputs),
            target,
            linear_bias=None if bias is None else bias.view(outputs),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )

    def extra_repr(self) -> str:
        parts = [
            describe(self.linear, "in_features"),
            describe(self, "num_classes", "out_features"),
            f"bias={self.linear.bias is not None}",
            describe(self, "reduction", "ignore_index", "label_smoothing", "options"),
        ]
        return ", ".join(parts)


class NLLLoss(_WeightedLoss, function=F.nll_loss, **_CLASSES): ...


class BCELoss(_WeightedLoss, function=F.binary_cross_entropy, weight=None, **_REDUCTION): ...


class BCEWithLogitsLoss(
    _Loss, function=F.binary_cross_entropy_with_logits, weight=None, **_REDUCTION, pos_weight=None
): ...


class KLDivLoss(_Loss, function=F.kl_div, **_REDUCTION, log_target=False): ...


class PoissonNLLLoss(
    _Loss,
    function=F.poisson_nll_loss,
    log_input=True,
    full=False,
    size_average=None,
    eps=1e-8,
    reduce=None,
    reduction="mean",
): ...


class SoftMarginLoss(_Loss, function=F.soft_margin_loss, **_REDUCTION): ...


class MultiLabelSoftMarginLoss(
    _WeightedLoss, function=F.multilabel_soft_margin_loss, weight=None, **_REDUCTION
): ...


class MultiMarginLoss(
    _WeightedLoss, function=F.multi_margin_loss, p=1, margin=1.0, weight=None, **_REDUCTION
): ...


class MultiLabelMarginLoss(_Loss, function=F.multilabel_margin_loss, **_REDUCTION): ...


class HingeEmbeddingLoss(_Loss, function=F.hinge_embedding_loss, margin=1.0, **_REDUCTION): ...


class GaussianNLLLoss(_Loss, function=F.gaussian_nll_loss, full=False, eps=1e-6, reduction="mean"):
    _input_names = ("input", "target", "var")


class CTCLoss(_Loss, function=F.ctc_loss, blank=0, reduction="mean", zero_infinity=False):
    _input_names = ("log_probs", "targets", "input_lengths", "target_lengths")


class MarginRankingLoss(_Loss, function=F.margin_ranking_loss, margin=0.0, **_REDUCTION):
    _input_names = ("input1", "input2", "target")


class CosineEmbeddingLoss(_Loss, function=F.cosine_embedding_loss, margin=0.0, **_REDUCTION):
    _input_names = ("input1", "input2", "target")


class TripletMarginLoss(
    _Loss, function=F.triplet_margin_loss, margin=1.0, p=2.0, eps=1e-6, swap=False, **_REDUCTION
):
    _input_names = ("anchor", "positive", "negative")


class TripletMarginWithDistanceLoss(
    _Loss,
    function=F.triplet_margin_with_distance_loss,
    distance_function=None,
    margin=1.0,
    swap=False,
    reduction="mean",
):
    _input_names = ("anchor", "positive", "negative")

    def _keep(self, name: str, value: Any) -> None:
        is_default = name == "distance_function" and value is None
        super()._keep(name, PairwiseDistance() if is_default else value)
