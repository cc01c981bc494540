import numpy as np
import pytest

import opweave as torch
from opweave import nn


def arrays(*tensors):
    return [tensor.detach().numpy() for tensor in tensors]


@pytest.mark.parametrize("need_weights", [True, False])
def test_heads_match_numpy(need_weights):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(6, 2, batch_first=True, bias=False)
    query, source = torch.randn(2, 3, 6), torch.randn(2, 4, 6)
    padding = torch.tensor([[False] * 4, [False, False, True, True]])
    output, _ = layer(query, source, source, padding, need_weights)

    q, k, v = (
        (x @ weight.T).reshape(2, -1, 2, 3)
        for x, weight in zip(
            arrays(query, source, source), arrays(*layer.in_proj_weight.chunk(3)), strict=True
        )
    )
    scores = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 3**0.5) * ~padding.numpy()[:, None, None]
    mixed = np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), v)
    actual, projection = arrays(output, layer.out_proj.weight)
    np.testing.assert_allclose(actual, mixed.reshape(2, 3, 6) @ projection.T, atol=1e-5)


@pytest.mark.parametrize("need_weights", [True, False])
def test_a_fully_masked_row_gives_zeros(need_weights):
    layer, x = nn.MultiheadAttention(4, 2), torch.randn(2, 4, requires_grad=True)
    mask = torch.tensor([[False, True], [True, True]])
    output, _ = layer(x, x, x, attn_mask=mask, need_weights=need_weights)
    output.sum().backward()
    assert output[1].tolist() == [0] * 4
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_causal_decoder_ignores_the_future(norm_first):
    model = nn.Transformer(8, 2, 1, 2, 16, norm_first=norm_first).eval()
    source, target = torch.randn(3, 2, 8), torch.randn(4, 2, 8)

    def decode(length, **hint):
        mask = model.generate_square_subsequent_mask(length)
        return model(source, target[:length], tgt_mask=mask, **hint)[:2]

    np.testing.assert_allclose(*arrays(decode(4, tgt_is_causal=True), decode(2)), atol=1e-5)
