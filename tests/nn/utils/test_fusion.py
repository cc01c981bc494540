from functools import partial

import pytest

import opweave as torch
from opweave import nn
from opweave.nn import utils


@pytest.mark.parametrize(
    ("make", "fuse", "shape"),
    [
        (partial(nn.Linear, 4, 6), utils.fuse_linear_bn_eval, (2, 4)),
        (partial(nn.Conv1d, 4, 6, 2, bias=False), utils.fuse_conv_bn_eval, (2, 4, 5)),
        (
            partial(nn.ConvTranspose1d, 4, 6, 2, groups=2),
            partial(utils.fuse_conv_bn_eval, transpose=True),
            (2, 4, 5),
        ),
    ],
)
def test_a_fused_layer_computes_the_same(make, fuse, shape):
    torch.manual_seed(0)
    layer, norm, x = make(), nn.BatchNorm1d(6), torch.randn(shape)
    for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(each, 0.5, 2)
    with pytest.raises(AssertionError, match="eval mode"):
        fuse(layer, norm)
    assert torch.allclose(fuse(layer.eval(), norm.eval())(x), norm(layer(x)), atol=1e-5)
