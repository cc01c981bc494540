"""The expected orders are PyTorch 2.13's for the same seeds."""

import pytest

import opweave as torch
from opweave.utils import data


@pytest.mark.parametrize(
    ("kind", "args", "epochs"),
    [
        (data.RandomSampler, (range(4), False, 6), [[1, 3, 2, 0, 0, 2], [3, 0, 1, 2, 0, 3]]),
        (data.RandomSampler, (range(4), True, 6), [[1, 3, 0, 0, 3, 1], [3, 1, 3, 0, 0, 1]]),
        (data.SubsetRandomSampler, ([3, 5, 7],), [[5, 7, 3], [3, 5, 7]]),
        (data.WeightedRandomSampler, ([1, 2, 3, 4], 5), [[0, 1, 1, 1, 2], [1, 2, 3, 2, 2]]),
    ],
)
def test_two_epochs_from_a_generator(kind, args, epochs):
    sampler = kind(*args, generator=torch.Generator().manual_seed(1))
    assert [list(sampler), list(sampler)] == epochs
    assert len(sampler) == len(epochs[0])


def test_a_loader_shuffles_by_the_global_seed():
    torch.manual_seed(0)
    loader = data.DataLoader(range(6), 6, shuffle=True)
    found = [batch.tolist() for _ in range(2) for batch in loader]
    assert found == [[0, 4, 3, 5, 2, 1], [2, 3, 1, 5, 4, 0]]


def test_distributed_shares_are_equal():
    def shares(**options):
        return [list(data.DistributedSampler(range(5), 2, rank, **options)) for rank in (0, 1)]

    assert shares() == [[4, 1, 2], [0, 3, 4]]
    assert shares(shuffle=False, drop_last=True) == [[0, 2], [1, 3]]
    with pytest.raises(ValueError, match="process group"):
        data.DistributedSampler(range(5))
