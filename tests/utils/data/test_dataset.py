import pytest

import opweave as torch
from opweave.utils import data


def test_concatenation_skips_empty_parts_and_checks_indices():
    joined = data.ConcatDataset(["ab", "", "c"])
    assert ([*joined], joined[-1]) == (["a", "b", "c"], "c")
    with pytest.raises(ValueError, match="-4"):
        joined[-4]


def test_datasets_side_by_side():
    stacked = data.StackDataset(letter="ab", number=data.Subset(range(9), [7, 3]))
    assert stacked.__getitems__([1]) == [stacked[1]] == [{"letter": "b", "number": 3}]
    with pytest.raises(AssertionError, match=r"\[2, 3\]"):
        data.TensorDataset(torch.ones(2), torch.ones(3))


def test_a_loader_respects_a_subset_that_changes_its_samples():
    class Negated(data.Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert next(iter(data.DataLoader(Negated(range(9), [7, 3]), 2))).tolist() == [-7, -3]


def test_a_split_is_a_partition():
    parts = data.random_split(range(11), [0.3, 0.3, 0.4])
    assert [len(each) for each in parts] == [4, 3, 4]
    assert sorted(each for part in parts for each in part) == list(range(11))
    with pytest.raises(ValueError, match="11 samples"):
        data.random_split(range(11), [12, -1])


def test_rows_of_tensors_are_batched_as_their_samples_would_be():
    tensors = data.TensorDataset(torch.arange(24.0).view(2, 3, 4).permute(2, 1, 0), torch.arange(4))
    subset, order = data.Subset(tensors, [3, -4, 2]), [[2, 0], [1, -1]]
    for batch, indices in zip(data.DataLoader(subset, batch_sampler=order), order, strict=True):
        expected = data.default_collate([subset[each] for each in indices])
        assert [(t.tolist(), t.stride()) for t in batch] == [
            (t.tolist(), t.stride()) for t in expected
        ]
    with pytest.raises(IndexError):
        list(data.DataLoader(tensors, sampler=[4]))
