import inspect
import math

import pytest

import opweave as torch
from opweave import nn

X = [[-2.0, 0.5]]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.LeakyReLU(0.5), [-1, 0.5]),
        (nn.ReLU6(), [0, 0.5]),
        (nn.Hardtanh(max_val=0.25), [-1, 0.25]),
        (nn.Softshrink(1), [-1, 0]),
        (nn.PReLU(), [-0.5, 0.5]),
        (nn.Softsign(), [-2 / 3, 1 / 3]),
        (nn.Dropout(1.0), [0, 0]),
        (nn.Dropout(1.0).eval(), [-2, 0.5]),
        (nn.LayerNorm(2, eps=0), [-1, 1]),
        (nn.ReflectionPad1d((1, 0)), [0.5, -2, 0.5]),
        (nn.ConstantPad1d(1, 7), [7, -2, 0.5, 7]),
    ],
    ids=repr,
)
def test_layers_pass_on_their_options(layer, expected):
    assert layer(torch.tensor(X))[0].tolist() == pytest.approx(expected)


def test_options_are_attributes_with_a_signature():
    layer = nn.LeakyReLU()
    layer.negative_slope = 2
    assert layer(input=torch.tensor(-1.0)).item() == -2
    assert str(inspect.signature(nn.ELU)) == "(alpha=1.0, inplace=False)"
    assert str(inspect.signature(nn.MSELoss().forward)) == "(input, target)"
    with pytest.raises(TypeError):
        nn.Threshold(1)
    with pytest.raises(ValueError, match="probability"):
        nn.Dropout(2)


def test_losses_keep_weights_as_buffers():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), reduction="sum").double()
    value = loss(torch.zeros(1, 2, dtype=torch.float64), torch.tensor([1]))
    assert value.item() == pytest.approx(3 * math.log(2))
    assert list(loss.state_dict()) == ["weight"]
    with pytest.warns(UserWarning, match="deprecated"):
        assert nn.L1Loss(size_average=False).reduction == "sum"


def test_embedding_tables():
    table = torch.tensor([[1.0], [2.0], [6.0]])
    assert nn.Embedding(3, 2, padding_idx=-1).weight[2].tolist() == [0, 0]
    assert not nn.Embedding.from_pretrained(table).weight.requires_grad
    bags = nn.EmbeddingBag.from_pretrained(table, mode="mean")
    assert bags(torch.tensor([[0, 1], [1, 2]])).tolist() == [[1.5], [4]]
