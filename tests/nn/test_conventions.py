"""Small things about layers that libraries rely on."""

import typing

import pytest

import opweave as torch
from opweave import distributions, nn, optim


@pytest.mark.parametrize(
    "package", [nn, nn.utils.rnn, optim, optim.lr_scheduler, distributions, torch.autograd]
)
def test_annotations_of_classes_resolve_in_other_globals(package):
    members = (getattr(package, name) for name in dir(package) if not name.startswith("_"))
    for kind in (each for each in members if isinstance(each, type)):
        assert isinstance(typing.get_type_hints(kind, {}, {}), dict)


def test_options_of_a_loss_are_annotated():
    hints = typing.get_type_hints(nn.CrossEntropyLoss(), {}, {})
    assert (hints["ignore_index"], hints["label_smoothing"]) == (int, float)


def test_descriptions():
    layers = (nn.Hardshrink(), nn.Softshrink(2), nn.CosineSimilarity(), nn.ZeroPad1d(1))
    shown = "Hardshrink(0.5) Softshrink(2) CosineSimilarity() ZeroPad1d((1, 1))"
    assert " ".join(map(repr, layers)) == shown


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(8 / 2, 3),
        lambda: nn.Conv1d(2, 4.0, 1),
        lambda: nn.Embedding(3, 2.0),
        lambda: nn.LayerNorm(2.0),
        lambda: nn.BatchNorm1d(2.0),
        lambda: nn.GRU(2.0, 2),
        lambda: nn.LSTM(3, 5, batch_first="no"),
        lambda: nn.RNN(3, 5, bias=1),
    ],
)
def test_an_argument_of_the_wrong_type(make):
    with pytest.raises(TypeError):
        make()


ENDS, STARTS = [[0, 0, 1], [0, 1, 1]], [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("padding", "options", "changes", "is_cleared"),
    [
        (ENDS, {}, {}, True),
        (ENDS, {"activation": "gelu"}, {}, True),
        (STARTS, {}, {"mask_check": False}, True),
        (STARTS, {}, {}, False),
        (ENDS, {"nhead": 3}, {}, False),
        (ENDS, {"norm_first": True}, {}, False),
        (ENDS, {"bias": False}, {}, False),
        (ENDS, {}, {"enable_nested_tensor": False}, False),
    ],
)
def test_an_encoder_gives_zeros_for_padding_in_inference(padding, options, changes, is_cleared):
    options = {"nhead": 2, "dim_feedforward": 4, "batch_first": True} | options
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, **options), 1, **changes).eval()
    x, padding = torch.randn(2, 3, 6), torch.tensor(padding).bool()
    computed = encoder(x, src_key_padding_mask=padding).detach()
    assert computed.all()
    wanted = computed * ~padding.unsqueeze(-1) if is_cleared else computed
    with torch.no_grad():
        for mask in (padding, torch.zeros(2, 3).masked_fill(padding, -torch.inf)):
            torch.testing.assert_close(encoder(x, src_key_padding_mask=mask), wanted)
