import numpy as np
import pytest

import opweave as torch
from opweave import nn
from opweave.nn.utils import rnn


def assert_close(first, second):
    np.testing.assert_allclose(first.detach().numpy(), second.detach().numpy(), atol=1e-5)


def hidden(state):
    return state[0] if isinstance(state, tuple) else state


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_packed_batch_equals_its_sequences_one_by_one(kind):
    torch.manual_seed(0)
    layer = kind(3, 4, 2, bidirectional=True)
    sequences = [torch.randn(length, 3, requires_grad=True) for length in (2, 4, 1)]
    packed, state = layer(rnn.pack_sequence(sequences, enforce_sorted=False))
    gradients = torch.autograd.grad(packed.data.sum(), sequences)
    for index, output in enumerate(rnn.unpack_sequence(packed)):
        alone, final = layer(sequences[index])
        assert_close(output, alone)
        assert_close(hidden(state)[:, index], hidden(final))
        assert_close(gradients[index], *torch.autograd.grad(alone.sum(), sequences[index]))


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_cell_is_one_step_of_its_layer(name):
    layer, cell = getattr(nn, name)(3, 4), getattr(nn, f"{name}Cell")(3, 4)
    cell.load_state_dict({key[:-3]: value for key, value in layer.state_dict().items()})
    x = torch.arange(6.0).view(2, 3)
    assert_close(hidden(cell(x[1], cell(x[0]))), layer(x)[0][1])


def test_dropout_acts_between_layers_and_only_in_training():
    layer, x = nn.GRU(3, 4, 2, dropout=1.0), torch.ones(2, 3)
    assert torch.equal(layer(x)[0], layer(-x)[0])
    assert not torch.equal(layer.eval()(x)[0], layer(-x)[0])


def test_padding_and_packing():
    sequences = [torch.tensor([1, 2, 3]), torch.tensor([4])]
    assert rnn.pad_sequence(sequences, True, -1, "left").tolist() == [[1, 2, 3], [-1, -1, 4]]
    packed = rnn.pack_sequence(sequences)
    assert (packed.data.tolist(), packed.batch_sizes.tolist()) == ([1, 4, 2, 3], [2, 1, 1])
    padded, lengths = rnn.pad_packed_sequence(packed, True, 9, total_length=4)
    assert (padded.tolist(), lengths.tolist()) == ([[1, 2, 3, 9], [4, 9, 9, 9]], [3, 1])


@pytest.mark.parametrize("lengths", [[1, 2], [2, 0], [4, 1], [2]])
def test_lengths_must_descend_and_fit(lengths):
    with pytest.raises(RuntimeError, match="lengths"):
        rnn.pack_padded_sequence(torch.ones(3, 2), lengths)
