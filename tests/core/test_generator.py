import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import opweave as torch
from tests.interpreters import python


def test_state_resumes_the_stream_with_its_spare_normal():
    source = torch.Generator().manual_seed(3)
    torch.randn(3, generator=source)
    twins = [
        torch.Generator().set_state(source.get_state()),
        source.clone_state(),
        copy.deepcopy(source),
        pickle.loads(pickle.dumps(source)),
    ]
    expected = torch.randn(4, generator=source).tolist()
    for twin in twins:
        assert (torch.randn(4, generator=twin).tolist(), twin.initial_seed()) == (expected, 3)


def test_bad_seeds_and_states_change_nothing():
    source = torch.Generator().manual_seed(-1)
    for error, action in [
        (ValueError, lambda: source.manual_seed(1 << 64)),
        (RuntimeError, lambda: source.manual_seed(0.5)),
        (TypeError, lambda: source.set_state(torch.zeros(5056))),
        (RuntimeError, lambda: source.set_state(torch.zeros(5056, dtype=torch.uint8))),
        (RuntimeError, lambda: source.set_state(torch.zeros(3, dtype=torch.uint8))),
        (RuntimeError, lambda: torch.Generator("cuda")),
    ]:
        with pytest.raises(error):
            action()
    assert source.initial_seed() == (1 << 64) - 1


def test_threads_take_whole_draws():
    def draw(_):
        return torch.rand(70_000, generator=source).numpy().tobytes()

    source = torch.Generator().manual_seed(0)
    expected = sorted(map(draw, range(8)))
    source.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(draw, range(8))) == expected


def test_seeding_does_not_import_numpy_random():
    code = "import sys, opweave; opweave.manual_seed(0); print('numpy.random' in sys.modules)"
    assert python("-c", code).stdout == "False\n"
