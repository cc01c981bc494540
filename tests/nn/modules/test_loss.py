import opweave
from opweave import nn


def test_linear_cross_entropy_is_its_two_parts():
    loss = nn.LinearCrossEntropyLoss(4, 3, out_features=(2,), bias=True, label_smoothing=0.1)
    input, target = opweave.randn(5, 4), opweave.randint(3, (5, 2))
    parts = nn.CrossEntropyLoss(label_smoothing=0.1)(loss.linear(input).view(5, 3, 2), target)
    assert loss(input, target).allclose(parts)
