"""Attention with several heads and their projections."""

from __future__ import annotations

import math

from opweave.core import dtypes
from opweave.core.dispatch import public
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overrides import overridable
from opweave.core.tensor import Tensor

scaled_dot_product_attention = public.function("scaled_dot_product_attention")


def _additive(name: str, mask: Tensor, query: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """A mask as a term to add to the scores. In a boolean one, true forbids attention."""
    if not any(mask.shape == shape for shape in shapes):
        raise RuntimeError(f"the shape of {name} is {tuple(mask.shape)}, but should be in {shapes}")
    if mask.dtype is dtypes.bool:
        return query.new_zeros(mask.shape).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise AssertionError(f"{name} must be boolean or floating point, not {mask.dtype}")
    return mask.to(query.dtype)


def _score_bias(
    query: Tensor, keys: int, attn_mask: Tensor | None, key_padding_mask: Tensor | None
) -> Tensor | None:
    batch, heads, queries, _ = query.shape
    bias = None
    if attn_mask is not None:
        shapes = (queries, keys), (batch * heads, queries, keys)
        bias = _additive("attn_mask", attn_mask, query, *shapes)
        bias = bias if bias.ndim == 2 else bias.unflatten(0, (batch, heads))
    if key_padding_mask is not None:
        padding = _additive("key_padding_mask", key_padding_mask, query, (batch, keys))
        bias = padding[:, None, None] if bias is None else bias + padding[:, None, None]
    return bias


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int) -> None:
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
        raise AssertionError(f"expected three 2-D or three 3-D tensors, but got {shapes}")
    if query.size(-1) != width or width % heads:
        raise AssertionError(
            f"expected a width of {width} in {heads} equal heads, but got {shapes}"
        )
    if key.shape[:-1] != value.shape[:-1] or key.shape[1:-1] != query.shape[1:-1]:
        raise AssertionError(f"the sequence lengths or batch sizes of {shapes} do not match")


@overridable
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `MultiheadAttention` computes, on inputs of `(length, [batch,] width)`.

    `is_causal` promises that `attn_mask` is the causal mask. A query that may attend to no key
    gets weights of zero.
    """
    _check_inputs(query, key, value, embed_dim_to_check, num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError("Need attn_mask if specifying the is_causal hint")
    if (bias_k is None) != (bias_v is None):
        raise AssertionError("bias_k and bias_v must be given together")
    batched = query.ndim == 3
    if not batched and key_padding_mask is not None:
        key_padding_mask = key_padding_mask.unsqueeze(0)

    def split_heads(tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.ndim == 3 else tensor.unsqueeze(1)
        return tensor.unflatten(2, (num_heads, embed_dim_to_check // num_heads)).permute(1, 2, 0, 3)

    if query is key and key is value and not use_separate_proj_weight:
        projected = aten.linear(query, in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        separate = (q_proj_weight, k_proj_weight, v_proj_weight)
        weights = separate if use_separate_proj_weight else aten.chunk(in_proj_weight, 3)
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        projected = map(aten.linear, (query, key, value), weights, biases)
    query, key, value = map(split_heads, projected)
    key = key if static_k is None else static_k.unflatten(0, query.shape[:2])
    value = value if static_v is None else static_v.unflatten(0, query.shape[:2])

    extra_keys = (bias_k is not None) + add_zero_attn
    is_causal = is_causal and key_padding_mask is None and not (need_weights or extra_keys)
    bias = None if is_causal else _score_bias(query, key.size(2), attn_mask, key_padding_mask)

    def extended(tensor: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            learned = learned.reshape(1, num_heads, 1, -1).expand(tensor.size(0), -1, -1, -1)
            tensor = aten.cat([tensor, learned], 2)
        return aten.pad(tensor, (0, 0, 0, 1)) if add_zero_attn else tensor

    if extra_keys:
        key, value = extended(key, bias_k), extended(value, bias_v)
        bias = None if bias is None else aten.pad(bias, (0, extra_keys))

    dropout_p = dropout_p if training else 0.0
    attention = None
    if need_weights:
        scores = (query * query.size(-1) ** -0.5) @ key.transpose(-2, -1)
        attention = aten._safe_softmax(scores if bias is None else scores + bias, -1)
        attention = aten.dropout(attention, dropout_p, training)
        mixed = attention @ value
        attention = attention.mean(1) if average_attn_weights else attention
        attention = attention if batched else attention.squeeze(0)
    else:
        mixed = scaled_dot_product_attention(query, key, value, bias, dropout_p, is_causal)
    output = aten.linear(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return output if batched else output.squeeze(1), attention
