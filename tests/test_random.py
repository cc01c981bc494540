import pytest

import opweave as torch


def test_seed_is_reported_and_repeats():
    seed = torch.seed()
    first = torch.rand(3).tolist()
    assert torch.manual_seed(seed) is torch.default_generator
    assert (torch.initial_seed(), torch.rand(3).tolist()) == (seed, first)


def test_fork_rng_restores_the_state_after_an_error():
    before = torch.get_rng_state().tolist()
    with pytest.raises(KeyError), torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        raise KeyError
    assert torch.get_rng_state().tolist() == before
