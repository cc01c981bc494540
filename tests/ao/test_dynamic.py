"""The expected numbers and the saved file are those of PyTorch 2.13 on x86."""

import io
from pathlib import Path

import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.ao import quantization
from tests.compiler.graphs import assert_same

X = torch.tensor(np.random.default_rng(0).standard_normal((2, 6)), dtype=torch.float32)
PER_TENSOR = [[0.8122, 0.7649, 1.7825], [2.6569, 8.9483, 13.2995]]
FIRST_ONLY = [[0.8422, 0.7735, 1.8215], [2.6796, 8.9872, 13.2446]]


def network(seed=0):
    random = np.random.default_rng(seed)
    model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3, bias=False))
    for each in model.parameters():
        each.data = torch.tensor(random.standard_normal(each.shape), dtype=torch.float32)
    return model


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, PER_TENSOR),
        ({"qconfig_spec": {"0"}}, FIRST_ONLY),
        ({"qconfig_spec": {"": quantization.default_dynamic_qconfig, "2": None}}, FIRST_ONLY),
        (
            {"qconfig_spec": {nn.Linear: quantization.per_channel_dynamic_qconfig}},
            [[0.8121, 0.7638, 1.7811], [2.6102, 8.9362, 13.2376]],
        ),
        ({"dtype": torch.float16}, [[0.8846, 0.7985, 1.8893], [2.6593, 8.9639, 13.2089]]),
    ],
)
def test_results_and_round_trip(options, expected):
    original, file = network(), io.BytesIO()
    model = quantization.quantize_dynamic(original, **options)
    assert (type(original[0]), original.training, model.training) == (nn.Linear, True, False)
    assert_same(model(X), torch.tensor(expected))
    torch.save(model.state_dict(), file)
    file.seek(0)
    other = quantization.quantize_dynamic(network(1), **options)
    other.load_state_dict(torch.load(file))
    assert torch.equal(other(X), model(X))


def test_compiled():
    model = torch.quantization.quantize_dynamic(network())
    assert type(model[0]) is nn.quantized.dynamic.Linear
    assert_same(torch.compile(model, fullgraph=True)(X), torch.tensor(PER_TENSOR))


def test_a_checkpoint_of_pytorch():
    model = quantization.quantize_dynamic(network(1), inplace=True)
    model.load_state_dict(torch.load(Path(__file__).parent / "files/pytorch_dynamic.pt"))
    assert_same(model(X), torch.tensor(PER_TENSOR))


def test_what_is_not_supported_is_named():
    model = nn.ModuleList([nn.Linear(2, 2), nn.LSTM(2, 2)])
    for spec in {nn.Linear, nn.LSTM}, {"0", "1"}:
        with pytest.raises(NotImplementedError, match="LSTM at '1'"):
            quantization.quantize_dynamic(model, spec, inplace=True)
    assert type(model[0]) is nn.Linear and model.training
    with pytest.raises(ValueError, match="qint32"):
        quantization.quantize_dynamic(network(), dtype=torch.qint32)
    with pytest.raises(NotImplementedError, match="mapping"):
        quantization.quantize_dynamic(network(), mapping={})
