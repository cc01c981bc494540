"""Layers with quantized weights that round each input to a scale of its own."""

from __future__ import annotations

from typing import Any

from opweave.ao.int8 import int8_linear
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.quantization import qscheme
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.nn import functional as F
from opweave.nn.modules.module import Module
from opweave.operators.creation import tensor

# PyTorch's x86 kernels use seven bits of an input, and no finer scale than this.
_LEVELS, _FINEST = 127, 6.1e-5
_KEYS = ("scale", "zero_point", "_packed_params.dtype", "_packed_params._packed_params")


class Linear(Module):
    """`nn.Linear` for float32 inputs, with a weight of `qint8` or `float16`. It does not learn."""

    _version = 4

    def __init__(
        self, in_features: int, out_features: int, bias_: bool = True, dtype: Any = dtypes.qint8
    ) -> None:
        super().__init__()
        if dtype not in (dtypes.qint8, dtypes.float16):
            raise ValueError(f"the weight can be torch.qint8 or torch.float16, not {dtype}")
        self.in_features, self.out_features, self.dtype = in_features, out_features, dtype
        weight = aten.zeros((out_features, in_features), dtype=dtypes.float32)
        if dtype is dtypes.qint8:
            weight = aten.quantize_per_tensor(weight, 1.0, 0, dtype)
        self.set_weight_bias(weight, weight.dequantize().new_zeros(out_features) if bias_ else None)

    @classmethod
    def from_float(cls, mod: Any, use_precomputed_fake_quant: bool = False) -> Linear:
        """The layer for an `nn.Linear`, as its `qconfig` says. Without one, it has one scale."""
        if use_precomputed_fake_quant:
            raise NotImplementedError("use_precomputed_fake_quant is not supported")
        return cls.converted(mod, getattr(mod, "qconfig", None))

    @classmethod
    def converted(cls, layer: Any, qconfig: Any) -> Linear:
        dtype, by_row = (dtypes.qint8, False) if qconfig is None else qconfig.weight
        weight = layer.weight.detach().float()
        if dtype is dtypes.qint8:
            peaks = weight.abs().amax(1 if by_row else (0, 1))
            scales = (peaks / 127.5).clamp_min(finfo(dtypes.float32).eps)
            if by_row:
                zeros = scales.new_zeros(len(scales), dtype=dtypes.int64)
                weight = aten.quantize_per_channel(weight, scales.double(), zeros, 0, dtype)
            else:
                weight = aten.quantize_per_tensor(weight, float(scales), 0, dtype)
        result = cls(0, 0, False, dtype)
        result.out_features, result.in_features = weight.shape
        result.set_weight_bias(weight, layer.bias)
        return result.train(layer.training)

    def set_weight_bias(self, w: Tensor, b: Tensor | None) -> None:
        shape = self.out_features, self.in_features
        if w.shape != shape or (b is not None and b.shape != shape[:1]):
            raise ValueError(f"expected a weight of size {list(shape)}, and a bias to match")
        if self.dtype is dtypes.float16:
            self._values = w.detach().clamp(-65504, 65504).half()
        elif w.dtype is not dtypes.qint8:
            raise ValueError(f"the weight must be torch.qint8, not {w.dtype}")
        else:
            by_row = w.qscheme() is qscheme.per_channel_affine
            if (
                w.q_per_channel_axis() or w.q_per_channel_zero_points().any()
                if by_row
                else w.q_zero_point()
            ):
                raise NotImplementedError("a weight must have scales by row, and zero points of 0")
            scales = w.q_per_channel_scales() if by_row else tensor([w.q_scale()] * shape[0])
            self._values, self._scales, self._by_row = w.int_repr(), scales.float(), by_row
        self._bias = None if b is None else b.detach().to(dtypes.float32, copy=True)

    def weight(self) -> Any:
        if self.dtype is dtypes.float16:
            return self._values.float()
        scales, real = self._scales, self._values * self._scales.unsqueeze(1)
        if not self._by_row:
            return aten.quantize_per_tensor(real, float(scales[0]), 0, self.dtype)
        zeros = scales.new_zeros(len(scales), dtype=dtypes.int64)
        return aten.quantize_per_channel(real, scales.double(), zeros, 0, self.dtype)

    def bias(self) -> Tensor | None:
        return self._bias

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype is not dtypes.float32:
            raise RuntimeError(f"a dynamically quantized layer takes torch.float32, not {x.dtype}")
        x = x.detach()
        if self.dtype is dtypes.float16:
            return F.linear(x, self._values.float(), self._bias)
        scale: Any = 1.0
        if x.numel():
            least, most = x.amin(-1).amin().clamp_max(0), x.amax(-1).amax().clamp_min(0)
            scale = ((most - least) / _LEVELS).clamp_min(_FINEST)
            zero = (-least / scale).round()
            x = ((x * scale.reciprocal()).round() + zero).clamp(0, 255) - zero
        product = int8_linear(x, self._values, self._scales) * scale
        return product if self._bias is None else product + self._bias

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        values = tensor(1.0), tensor(0), self.dtype, (self.weight(), self._bias)
        destination.update({prefix + key: each for key, each in zip(_KEYS, values, strict=True)})
        if hasattr(destination, "_metadata"):  # PyTorch keeps the last two in a child
            destination._metadata[f"{prefix}_packed_params"] = {"version": 3}

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + key for key in _KEYS]
        missing_keys += [key for key in keys if key not in state_dict]
        unexpected_keys += [x for x in state_dict if x.startswith(prefix) and x not in keys]
        if keys[-1] in state_dict:
            try:
                if (dtype := state_dict.get(keys[-2], self.dtype)) is not self.dtype:
                    raise ValueError(f"it is for {dtype}, and the layer for {self.dtype}")
                self.set_weight_bias(*state_dict[keys[-1]])
            except ValueError as error:
                error_msgs.append(f"{keys[-1]}: {error}")

    def _get_name(self) -> str:
        return "DynamicQuantizedLinear"

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, dtype={self.dtype}"
        )
        if self.dtype is dtypes.float16:
            return text
        return f"{text}, qscheme=torch.per_{'channel' if self._by_row else 'tensor'}_affine"
