"""Recurrent layers, dense and packed, at other sizes than the example's."""

from math import nan

import onnx
import pytest

import opweave as torch
from opweave import nn
from opweave.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from opweave.testing import assert_close
from opweave.utils._pytree import tree_leaves

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, 2, batch_first=True),
    "tanh": lambda: nn.RNN(3, 4, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, 1, "relu", bias=False, bidirectional=True, batch_first=True),
    "projection": lambda: nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2, batch_first=True),
    "float64": lambda: nn.GRU(3, 4, bidirectional=True, batch_first=True).double(),
}


def inputs(layer, *sizes):
    """A finite input, and one with a NaN in the middle of its first sequence."""
    x = torch.randn(*sizes, 3, dtype=layer.weight_ih_l0.dtype)
    spoiled = x.clone()
    spoiled[0, sizes[1] // 2, 0] = nan
    return x, spoiled


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_any_length(name):
    layer = LAYERS[name]()
    program = torch.onnx.export(layer, inputs(layer, 2, 3)[0], dynamic_axes={"input": [0, 1]})
    onnx.checker.check_model(program.model_proto, full_check=True)
    has_operator = type(layer).__name__ in [node.op_type for node in program.model.graph]
    assert has_operator == (name not in ("projection", "float64"))
    for x in (*inputs(layer, 1, 6), *inputs(layer, 3, 1), torch.randn(0, 2, 3)):
        x = x.to(layer.weight_ih_l0.dtype)
        assert_close(program(x), tree_leaves(layer(x)), equal_nan=True)


class Reader(nn.Module):
    def __init__(self, layer, is_sorted):
        super().__init__()
        self.layer, self.is_sorted = layer, is_sorted

    def forward(self, x, lengths):
        packed, state = self.layer(pack_padded_sequence(x, lengths, True, self.is_sorted))
        whole, _ = pad_packed_sequence(packed, True, -1.0, total_length=x.shape[1])
        last = tree_leaves(state)[0][-1]
        joined = torch.cat([last, x[:, 0]], 1).view(x.shape[0], -1)
        return *pad_packed_sequence(packed), torch.cat([whole, x], 2), joined, packed.data, state


def export_reader(reader):
    axes = {"x": {0: "batch", 1: "time"}, "lengths": {0: "batch"}}
    example = inputs(reader.layer, 2, 5)[0], torch.tensor([5, 3])
    return torch.onnx.export(reader, example, dynamic_axes=axes, opset_version=14)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_packed_sequences_take_any_batch_and_lengths(name, is_sorted):
    reader = Reader(LAYERS[name](), is_sorted)
    program = export_reader(reader)
    onnx.checker.check_model(program.model_proto, full_check=True)
    for time, lengths in ((8, [7, 4, 4, 1] if is_sorted else [4, 7, 1, 4]), (1, [1])):
        for x in inputs(reader.layer, len(lengths), time):
            args = x, torch.tensor(lengths)
            assert_close(program(*args), tree_leaves(reader(*args)), equal_nan=True)


@pytest.mark.parametrize("lengths", [[2, 3], [3, 0], [4, 1]])
def test_lengths_that_eager_calls_refuse_fail_the_run(lengths):
    program = export_reader(Reader(LAYERS["gru"](), True))
    with pytest.raises(torch.onnx.OnnxExporterError, match="Runtime failed"):
        program(torch.ones(2, 3, 3), torch.tensor(lengths))
