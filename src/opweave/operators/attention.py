"""Scaled dot-product attention: a fused operator, and the same composed of others."""

from __future__ import annotations

from math import inf, prod
from typing import Any

from opweave.core import dtypes, flags, state
from opweave.core.dispatch.interpreters import may_need_grad
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape, broadcast_shapes, check_expands_to, typical
from opweave.core.storage import Array
from opweave.core.symbolic import sym_max, sym_sqrt
from opweave.core.tensor import Tensor
from opweave.kernels import attention as kernels
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.batching import Batch
from opweave.operators.softmax import check_floating, check_matches, widened


def flash_obstacles(mask: Tensor | None, dropout_p: float) -> list[str]:
    """Why the fused operator can't serve a valid call. Empty if it can."""
    obstacles = []
    if not flags.flash_attention.get():
        obstacles.append("it is switched off by sdpa_kernel or enable_flash_sdp")
    if dropout_p != 0:
        obstacles.append(f"it has no dropout, but dropout_p is {dropout_p}")
    if mask is not None and may_need_grad(mask) and state.is_grad_enabled():
        obstacles.append("it has no gradient for attn_mask, which requires one")
    return obstacles


def _chooses_flash(mask: Tensor | None, dropout_p: float) -> bool:
    obstacles = flash_obstacles(mask, dropout_p)
    if not obstacles:
        return not (flags.prefers_math_attention.get() and flags.math_attention.get())
    if not flags.math_attention.get():
        raise RuntimeError(
            f"No available kernel. Flash attention can't be used: {'; '.join(obstacles)}. "
            "The math kernel is switched off by sdpa_kernel or enable_math_sdp, "
            "and the others need a GPU"
        )
    return False


def _scale(features: int, scale: float | None) -> Any:
    return 1 / sym_sqrt(sym_max(features, 1)) if scale is None else scale


def _check_operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    dtype = query._dtype
    if key._dtype is not dtype or value._dtype is not dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, "
            f"but got {dtype}, {key._dtype} and {value._dtype}"
        )
    check_floating(dtype)
    if len(query._shape) < 2 or len(key._shape) < 2 or len(value._shape) < 2:
        raise RuntimeError(
            "Expected query, key, and value to all be at least 2 dimensional, "
            f"but they have {query.ndim}, {key.ndim} and {value.ndim} dimensions"
        )
    if query._shape[-1] != key._shape[-1] or key._shape[-2] != value._shape[-2]:
        raise RuntimeError(
            "expected query, key and value of sizes [..., L, E], [..., S, E] and [..., S, Ev], "
            f"but got {list(query._shape)}, {list(key._shape)} and {list(value._shape)}"
        )
    if mask is not None and mask._dtype not in (dtypes.bool, dtypes.float32, dtype):
        raise RuntimeError(
            f"Expected attn_mask dtype to be bool, float32 or the query's {dtype}, "
            f"but got {mask._dtype}"
        )


def _check_groups(heads: int, shared_heads: int) -> None:
    if heads != shared_heads and (shared_heads == 0 or heads % shared_heads != 0):
        raise RuntimeError(
            f"the number of heads in key and value ({shared_heads}) must divide "
            f"the number of heads in query ({heads})"
        )


def _repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    """Keys or values with one head for each of the query's."""
    heads, shared_heads = query.size(-3), shared.size(-3)
    _check_groups(heads, shared_heads)
    if heads == shared_heads:
        return shared
    batch, matrix = shared._shape[:-3], shared._shape[-2:]
    repeated = shared.unsqueeze(-3).expand(*batch, shared_heads, heads // shared_heads, *matrix)
    return repeated.reshape(*batch, heads, *matrix)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scaled = widened(query) * _scale(query._shape[-1], scale)
    scores = scaled.matmul(widened(key).transpose(-2, -1))
    if mask is not None:
        check_expands_to(mask._shape, scores._shape)
        scores = aten.where(mask, scores, -inf) if mask._dtype is dtypes.bool else scores + mask
    if is_causal:
        rows, columns = (aten.arange(size, device=query.device) for size in scores._shape[-2:])
        scores = scores.masked_fill(rows.unsqueeze(1) < columns, -inf)
    return scores


@composite(
    "_scaled_dot_product_attention_math(Tensor query, Tensor key, Tensor value,"
    " Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, Tensor? dropout_mask=None,"
    " *, float? scale=None, bool enable_gqa=False) -> (Tensor, Tensor)",
    out=False,
    tags=(Tag.nondeterministic_seeded,),
)
def _math_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    dropout_mask: Tensor | None,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Tensor, Tensor]:
    _check_operands(query, key, value, mask)
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout_p}")
    if enable_gqa:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    weights = aten._safe_softmax(_scores(query, key, mask, is_causal, scale), -1)
    if dropout_p > 0 and dropout_mask is not None:
        weights = weights * dropout_mask * (1 / (1 - dropout_p) if dropout_p < 1 else 0)
    elif dropout_p > 0:
        weights = aten.dropout(weights, dropout_p, True)
    return weights.matmul(widened(value)).to(query._dtype), weights.to(query._dtype)


def _laid_out_like(model: Tensor, features: int) -> Spec:
    """Heads stay inside positions if the model's are, so that merging them again is free."""
    batch, heads, length, _ = model._shape
    strides = model._strides
    if strides is None or typical(strides[1]) >= typical(strides[2]):
        return Spec((batch, heads, length, features), model._dtype)
    row = heads * features
    return Spec((batch, heads, length, features), model._dtype, (length * row, features, row, 1))


@primitive(
    "_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value,"
    " float dropout_p=0., bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None)"
    " -> (Tensor output, Tensor logsumexp)",
    out=False,
)
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Spec, Spec]:
    _check_operands(query, key, value, mask)
    if dropout_p != 0:
        raise RuntimeError(f"flash attention has no dropout, but dropout_p is {dropout_p}")
    if not _is_flash_shaped(query._shape, key._shape, value._shape):
        raise RuntimeError(
            "flash attention needs 4 dimensions, one batch size and as many key as value heads, "
            f"but got {list(query._shape)}, {list(key._shape)} and {list(value._shape)}"
        )
    _check_groups(query._shape[1], key._shape[1])
    rows = query._shape[:3]
    if mask is not None:
        check_expands_to(mask._shape, (*rows, key._shape[2]))
    return _laid_out_like(query, value._shape[3]), Spec(rows, dtypes.accumulator(query._dtype))


def _is_flash_shaped(query: Shape, key: Shape, value: Shape) -> bool:
    return len(query) == len(key) == len(value) == 4 and query[0] == key[0] and key[:2] == value[:2]


@_flash.kernel
def _(
    out: Any, query: Array, key: Array, value: Array, _: float, causal: bool, mask: Any, scale: Any
) -> Any:
    return kernels.attention(query, key, value, mask, causal, _scale(query.shape[3], scale))


@_flash.decomposition
def _(
    query: Tensor, key: Tensor, value: Tensor, _: float, causal: bool, mask: Any, scale: Any
) -> tuple[Tensor, Tensor]:
    scores = _scores(query, _repeat_heads(key, query), mask, causal, scale)
    out = aten._safe_softmax(scores, -1).matmul(widened(_repeat_heads(value, query)))
    logsumexp = scores.detach().logsumexp(-1)
    return out.to(query._dtype), logsumexp.masked_fill(logsumexp == -inf, 0)


@_flash.derivative("query", "key", "value")
def _(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    result1: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, result, result1, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )


@_flash.batching
def _(batch: Batch, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Any:
    dropout_p, is_causal, mask, scale = options
    if mask is not None:
        mask = batch.aligned(mask, 4)
        mask = mask.expand(*batch.leading(query)._shape[:2], *(1, 1, 1, *mask._shape)[-3:])
        mask = mask.flatten(0, 1)
    merged = (batch.leading(each).flatten(0, 1) for each in (query, key, value))
    return batch.call(*merged, dropout_p, is_causal, mask, scale)


@primitive(
    "_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query,"
    " Tensor key, Tensor value, Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *,"
    " Tensor? attn_mask=None, float? scale=None)"
    " -> (Tensor grad_query, Tensor grad_key, Tensor grad_value)",
    expose=Expose.NOWHERE,
    out=False,
)
def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *options: Any,
) -> tuple[Spec, ...]:
    output, rows = _flash.rule(query, key, value, *options)
    check_matches("grad_out", grad_out, output.shape, output.dtype)
    check_matches("out", out, output.shape, output.dtype)
    check_matches("logsumexp", logsumexp, rows.shape, rows.dtype)
    return tuple(_laid_out_like(each, each._shape[3]) for each in (query, key, value))


@_flash_backward.kernel
def _(specs: Any, grad: Array, query: Array, key: Array, value: Array, *rest: Any) -> Any:
    out, logsumexp, _, causal, mask, scale = rest
    scale = _scale(query.shape[3], scale)
    return kernels.attention_backward(grad, query, key, value, mask, causal, scale, out, logsumexp)


@_flash_backward.decomposition
def _(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    # The weights are computed afresh, so that second derivatives see how they vary.
    *_, causal, mask, scale = rest
    grad, keys = widened(grad_out), widened(_repeat_heads(key, query))
    weights = aten._safe_softmax(_scores(query, keys, mask, causal, scale), -1)
    of_weights = grad.matmul(widened(_repeat_heads(value, query)).transpose(2, 3))
    of_scores = aten._softmax_backward_data(of_weights, weights, -1, weights._dtype)
    of_products = of_scores * _scale(query._shape[3], scale)

    def summed_over_groups(per_head: Tensor) -> Tensor:
        batch, heads, *matrix = per_head._shape
        shared_heads = key._shape[1]
        if heads != shared_heads:
            per_head = per_head.reshape(batch, shared_heads, heads // shared_heads, *matrix).sum(2)
        return per_head.to(query._dtype)

    def as_the_rule_says(result: Tensor, model: Tensor) -> Tensor:
        # A traced graph may view the result as the rule's strides allow.
        if _laid_out_like(model, model._shape[3]).strides is None:
            return result
        return result.transpose(1, 2).contiguous().transpose(1, 2)

    grads = (
        of_products.matmul(keys).to(query._dtype),
        summed_over_groups(of_products.transpose(2, 3).matmul(widened(query))),
        summed_over_groups(weights.transpose(2, 3).matmul(grad)),
    )
    return tuple(map(as_the_rule_says, grads, (query, key, value)))


def _in_four_dimensions(tensor: Tensor, batch: Shape) -> Tensor:
    matrix = (1, 1, *tensor._shape)[-2:]
    return tensor.expand(*batch, *matrix).reshape(prod(batch[:-1]), prod(batch[-1:]), *matrix)


@composite(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None,"
    " float dropout_p=0., bool is_causal=False, *, float? scale=None, bool enable_gqa=False)"
    " -> Tensor",
    expose=Expose.NOWHERE,
    out=False,
    tags=(Tag.nondeterministic_seeded,),
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if not _chooses_flash(mask, dropout_p):
        return aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    flash = aten._scaled_dot_product_flash_attention_for_cpu.default
    if _is_flash_shaped(query._shape, key._shape, value._shape) and (
        enable_gqa or query._shape[1] == key._shape[1]
    ):
        return flash(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    _check_operands(query, key, value, mask)
    if enable_gqa:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    batch = broadcast_shapes(query._shape[:-2], key._shape[:-2], value._shape[:-2])
    if mask is not None:
        check_expands_to(mask._shape, (*batch, query._shape[-2], key._shape[-2]))
        mask = _in_four_dimensions(mask, batch)
    operands = (_in_four_dimensions(each, batch) for each in (query, key, value))
    out = flash(*operands, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    return out.reshape(*batch, *out._shape[2:])
