"""The attention layer."""

from __future__ import annotations

from typing import Any

from opweave.core.portable import defaults
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn import init
from opweave.nn.base.layers import add_optional, new_parameter
from opweave.nn.modules.linear import NonDynamicallyQuantizableLinear
from opweave.nn.modules.module import Module


class MultiheadAttention(Module):
    """Attention with learned projections. In a boolean mask, true forbids attention."""

    _later_fields = defaults(
        _qkv_same_embed_dim=True,
        batch_first=False,
        q_proj_weight=None,
        k_proj_weight=None,
        v_proj_weight=None,
    )

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(f"{embed_dim=} and {num_heads=} must be greater than 0")
        if embed_dim % num_heads:
            raise AssertionError(f"{embed_dim=} must be divisible by {num_heads=}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.dropout, self.batch_first, self.add_zero_attn = dropout, batch_first, add_zero_attn
        packed = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        placement = {"device": device, "dtype": dtype}
        add_optional(self, "in_proj_weight", packed, 3 * embed_dim, embed_dim, **placement)
        for name, width in (("q", embed_dim), ("k", self.kdim), ("v", self.vdim)):
            add_optional(self, f"{name}_proj_weight", not packed, embed_dim, width, **placement)
        add_optional(self, "in_proj_bias", bias, 3 * embed_dim, **placement)
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, **placement)
        for name in ("bias_k", "bias_v"):
            setattr(
                self, name, new_parameter(1, 1, embed_dim, **placement) if add_bias_kv else None
            )
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        for fill, parameters in (
            (init.xavier_uniform_, (self.in_proj_weight, *separate)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        transposed = self.batch_first and query.ndim == 3
        if transposed and query is key and key is value:  # which lets one product project them
            query = key = value = query.transpose(0, 1)
        elif transposed:
            query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        output, weights = F.multi_head_attention_forward(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            self.out_proj.weight,
            self.out_proj.bias,
            self.training,
            key_padding_mask,
            need_weights,
            attn_mask,
            not self._qkv_same_embed_dim,
            self.q_proj_weight,
            self.k_proj_weight,
            self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return output.transpose(0, 1) if transposed else output, weights
