import pytest

import opweave as torch
from opweave import nn


def test_a_vector_fills_a_module_that_skipped_initialization():
    state = torch.get_rng_state()
    module = nn.utils.skip_init(nn.Linear, 2, 1)
    assert torch.equal(torch.get_rng_state(), state)
    nn.utils.vector_to_parameters(torch.arange(3.0), module.parameters())
    with pytest.raises(RuntimeError, match="3 elements"):
        nn.utils.vector_to_parameters(torch.ones(2), module.parameters())
    assert (module.weight.tolist(), module.bias.tolist()) == ([[0, 1]], [2])
    assert nn.utils.parameters_to_vector(module.parameters()).tolist() == [0, 1, 2]
