import pytest

import opweave as torch
from opweave import nn
from opweave.nn import functional as F
from tests.compiler.graphs import Lambda, Model

HIDDEN = {
    "activated": lambda x, gate, up: F.gelu(up(x)),
    "gated": lambda x, gate, up: F.silu(gate(x)) * up(x),
    "normalised": lambda x, gate, up: up(x).softmax(-1),
    "shifted": lambda x, gate, up: up(x).relu()[:, 1:],
    "later samples": lambda x, gate, up: up(x).relu()[1:],
    "one row for all": lambda x, gate, up: gate(x).relu()[:, :1] * up(x),
}


@pytest.mark.parametrize("hidden", HIDDEN)
def test_rows_of_whole_pages(hidden):
    layers = nn.Linear(8, 1024), nn.Linear(8, 1024), nn.Linear(1024, 16)
    block = Lambda(lambda x, gate, up, down: down(HIDDEN[hidden](x, gate, up)), *layers)
    model = Model(block, dynamic=True)
    for length in (13, 30):
        assert "packed matmul" in model.kernels(torch.randn(3, length, 8))
