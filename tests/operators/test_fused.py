"""The fused operators' kernels against the decompositions that transforms and exporters use."""

import numpy as np
import pytest

import opweave as torch
from tests.operators.harness import leaves, values_of

aten = torch.ops.aten
flash = aten._scaled_dot_product_flash_attention_for_cpu


def normal(*shape):
    return torch.tensor(np.random.default_rng(shape).standard_normal(shape))


def attention_calls():
    operands = normal(2, 4, 6, 3), normal(2, 2, 5, 3), normal(2, 2, 5, 7)
    mask = torch.tensor(np.tri(6, 5, -1, bool))
    results = flash(*operands, 0.0, True, attn_mask=mask, scale=0.4)
    yield flash, (*operands, 0.0, True, mask, 0.4)
    yield (
        aten._scaled_dot_product_flash_attention_for_cpu_backward,
        (results[0].cos(), *operands, *results, 0.0, True, mask, 0.4),
    )


def softmax_calls():
    x = normal(3, 5)
    yield aten._safe_softmax, (x.masked_fill(torch.arange(3).unsqueeze(1) == 1, -np.inf), 1, None)
    for name in ("_softmax", "_log_softmax"):
        yield getattr(aten, name), (x, 0, False)
        yield getattr(aten, f"{name}_backward_data"), (x.cos(), x, 0, x.dtype)


def norm_calls():
    x, weight, shape = normal(3, 2, 5), normal(2, 5), (2, 5)
    _, mean, rstd = aten.native_layer_norm(x, shape, weight, weight, 0.1)
    yield aten.native_layer_norm, (x, shape, weight, weight.cos(), 0.1)
    yield (
        aten.native_layer_norm_backward,
        (x.cos(), x, shape, mean, rstd, weight, weight, [True] * 3),
    )
    yield aten._fused_rms_norm, (x, shape, weight, None)
    yield aten._fused_rms_norm_backward, (x.cos(), x, shape, rstd, weight, [True] * 2)


def loss_calls():
    pairs = (
        (aten.nll_loss_forward, aten.nll_loss_backward),
        (aten._fused_cross_entropy, aten._fused_cross_entropy_backward),
    )
    for reduction in range(3):
        arguments = normal(4, 3), torch.tensor([2, -100, 0, 2]), normal(3).exp(), reduction, -100
        for forward, backward in pairs:
            loss, total = forward(*arguments)
            yield forward, arguments
            yield backward, (loss.cos(), *arguments, total)


@pytest.mark.parametrize("calls", [attention_calls, softmax_calls, norm_calls, loss_calls])
def test_decompositions_agree_with_kernels(calls):
    for packet, arguments in calls():
        op = packet.default
        names = [each.name for each in op._schema.arguments]
        fused = leaves(op(**dict(zip(names, arguments, strict=True))))
        for found, wanted in zip(leaves(op.declaration.decomposed(*arguments)), fused, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), op
            np.testing.assert_allclose(
                values_of(found), values_of(wanted), 1e-9, 1e-12, err_msg=f"{op}"
            )


def test_merging_the_heads_of_attention_needs_no_copy():
    split = normal(2, 6, 4, 8).transpose(1, 2)
    assert aten.scaled_dot_product_attention(split, split, split).transpose(1, 2).is_contiguous()


def test_attention_dropout_zeroes_some_weights_and_rescales_the_rest():
    query, identity = torch.zeros(50, 4), torch.eye(50)
    weights = aten.scaled_dot_product_attention(query, query, identity, None, 0.75).numpy()
    np.testing.assert_allclose(np.unique(weights), [0, 4 / 50], rtol=1e-6)
    assert 0.7 < (weights == 0).mean() < 0.8
