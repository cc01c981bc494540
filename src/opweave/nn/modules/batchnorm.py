"""Layers that normalize each channel by the statistics of batches."""

from typing import Any, ClassVar

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.dtypes import float32
from opweave.core.portable import defaults
from opweave.core.promotion import promote_types
from opweave.core.tensor import Tensor
from opweave.distributed import get_world_size, is_initialized
from opweave.distributed.nn import all_reduce
from opweave.nn import functional as F
from opweave.nn.base.layers import describe
from opweave.nn.modules.normalization import Rescaling


class _NormBase(Rescaling):
    """A scale and a shift for each channel, and perhaps running statistics."""

    _version = 2
    _later_fields = defaults(track_running_stats=True, num_batches_tracked=None)
    _input_ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features: int = num_features
        self.eps, self.momentum = eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_affine([num_features], affine, bias, device=device, dtype=dtype)
        statistics = {
            "running_mean": aten.zeros((num_features,), device=device, dtype=dtype),
            "running_var": aten.ones((num_features,), device=device, dtype=dtype),
            "num_batches_tracked": aten.zeros((), device=device, dtype=dtypes.int64),
        }
        for name, buffer in statistics.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._input_ranks:
            expected = " or ".join(f"{rank}D" for rank in self._input_ranks)
            raise ValueError(f"expected {expected} input (got {input.ndim}D input)")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *rest: Any,
        **named: Any,
    ) -> None:
        if self.track_running_stats and local_metadata.get("version", 1) < 2:
            # Older checkpoints have no count.
            count = self.num_batches_tracked
            count = aten.zeros_like(count, device="cpu") if count.is_meta else count
            state_dict.setdefault(f"{prefix}num_batches_tracked", count)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **named)

    def extra_repr(self) -> str:
        options = f"{describe(self, 'eps', 'momentum', 'affine')}, bias={self.bias is not None}"
        return f"{self.num_features}, {options}, {describe(self, 'track_running_stats')}"


class _BatchNorm(_NormBase):
    """A `momentum` of `None` makes the running statistics plain averages over the batches."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = variance = None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            momentum = 1 / self.num_batches_tracked.item() if momentum is None else momentum
        return self._normalize(input, mean, variance, 0.0 if momentum is None else momentum)

    def _normalize(self, input: Tensor, mean: Any, variance: Any, momentum: float) -> Tensor:
        from_batch = self.training or mean is None
        return F.batch_norm(
            input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm):
    _input_ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _input_ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _input_ranks = (5,)


class SyncBatchNorm(_BatchNorm):
    """While training, takes its statistics from the batches of all the ranks of a group."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        options = (eps, momentum, affine, track_running_stats)
        super().__init__(num_features, *options, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")

    def _normalize(self, input: Tensor, mean: Any, variance: Any, momentum: float) -> Tensor:
        group = self.process_group
        if not (self.training and is_initialized() and get_world_size(group) > 1):
            return super()._normalize(input, mean, variance, momentum)
        values = input.movedim(1, -1).to(promote_types(input.dtype, float32))
        rows = values.flatten(0, -2)
        totals = all_reduce(aten.cat([rows.sum(0), rows.new_full((1,), len(rows))]), group=group)
        count = totals[-1].detach()
        centred = values - (batch_mean := totals[:-1] / count)
        squares = all_reduce(centred.square().flatten(0, -2).sum(0), group=group)
        if mean is not None:
            mean.lerp_(batch_mean.detach().to(mean.dtype), momentum)
            variance.lerp_((squares.detach() / (count - 1)).to(variance.dtype), momentum)
        scale = (squares / count + self.eps).rsqrt()
        result = centred * (scale if self.weight is None else scale * self.weight)
        result = result if self.bias is None else result + self.bias
        return result.movedim(-1, 1).to(input.dtype)

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: Any = None) -> Any:
        """`module` with each batch norm replaced by one of these, which has the same tensors."""
        converted = module
        if isinstance(module, _BatchNorm):
            options = (module.eps, module.momentum, module.affine, module.track_running_stats)
            converted = cls(module.num_features, *options, process_group).train(module.training)
            converted._parameters.update(module._parameters)
            converted._buffers.update(module._buffers)
        for name, child in list(module._modules.items()):
            if child is not None:
                converted.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return converted
