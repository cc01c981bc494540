import copy
import pickle

import pytest

import opweave as torch

duplicators = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)


class Marked(torch.Tensor):
    __slots__ = ("unit",)


@duplicators
def test_shared_storage_stays_shared_but_apart_from_the_original(duplicate):
    base = torch.arange(4)
    whole, part = duplicate([base, base[1::2]])
    part.zero_()
    assert (whole.tolist(), base.tolist()) == ([0, 0, 2, 0], [0, 1, 2, 3])


@duplicators
def test_class_attributes_and_flags_survive(duplicate):
    source = torch.ones(2).as_subclass(Marked).requires_grad_()
    source.unit, source.notes = "m", [1]
    found = duplicate(source)
    assert (type(found), found.unit, found.notes, found.requires_grad) == (Marked, "m", [1], True)
    assert found.notes is not source.notes
    meta = duplicate(torch.empty(2, 3, device="meta").t())
    assert (meta.is_meta, meta.stride()) == (True, (1, 3))


def test_deepcopy_takes_the_gradient_and_only_leaves():
    leaf = torch.ones(2, requires_grad=True)
    leaf.itself = leaf
    (result := leaf * 3).sum().backward()
    twin = copy.deepcopy(leaf)
    assert twin.grad is not leaf.grad and twin.grad.tolist() == [3, 3] and twin.itself is twin
    with pytest.raises(RuntimeError, match="leaves"):
        copy.deepcopy(result)


def test_copy_shares_the_data():
    source = torch.ones(2)
    twin = copy.copy(source)
    assert twin is not source and twin.is_set_to(source)
