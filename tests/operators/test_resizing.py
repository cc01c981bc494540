import gc

import numpy as np
import pytest

import opweave as torch


def test_growing_keeps_the_elements_and_the_views():
    x = torch.arange(4)
    view = x[1:3]
    assert x.resize_(2, 5).flatten()[:4].tolist() == [0, 1, 2, 3]
    x.fill_(7)
    assert view.tolist() == [7, 7]


def test_shrinking_keeps_the_storage():
    x = torch.arange(6)
    assert x.resize_(2).resize_as_(torch.empty(2, 3)).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert x.resize_(1, 3, 2, 1, memory_format=torch.channels_last).stride() == (6, 1, 3, 3)


@pytest.mark.parametrize(
    ("x", "size"),
    [
        (torch.from_numpy(np.ones(2)), 3),
        (torch.ones(2, requires_grad=True), 3),
        (torch.ones(2), -1),
    ],
)
def test_a_refused_resize_changes_nothing(x, size):
    with pytest.raises(RuntimeError):
        x.resize_(size)
    assert x.tolist() == [1, 1]


def test_set_shares_a_storage():
    source, x = torch.arange(6.0), torch.empty(0)
    assert x.set_(source.untyped_storage(), 1, (2, 2), (1, 2)).tolist() == [[1, 3], [2, 4]]
    assert x.set_(source.untyped_storage()).shape == (6,)
    x.set_(source[4:]).zero_()
    assert source.tolist() == [0, 1, 2, 3, 0, 0]
    assert x.set_().shape == (0,)
    with pytest.raises(RuntimeError, match="int64"):
        x.set_(torch.arange(2))


MOVES = {
    "resize_": lambda x: x.resize_(100),
    "out": lambda x: torch.ones(100, out=x.detach().resize_(0)),
    "set_": lambda x: torch.empty(0).set_(x.untyped_storage(), 0, (100,)),
    "storage": lambda x: x.untyped_storage().resize_(400),
    "typed storage": lambda x: x.storage().resize_(100),
    "share_memory_": lambda x: x.share_memory_(),
    "shared storage": lambda x: x.storage().share_memory_(),
}


def taken_over(x, take):
    take(other := torch.ones(1), x)
    return other


@pytest.mark.parametrize("move", MOVES)
def test_every_alias_follows_a_move_even_if_frozen(move):
    x = torch.zeros(4)
    aliases = [x[:], x.detach(), x.data, torch.nn.Parameter(x), x.view(2, 2).t(), x.split(4)[0]]
    aliases += [taken_over(x, each) for each in (torch.Tensor.set_, torch.Tensor.data.fset)]
    aliases.append(taken_over(x.detach(), torch.utils.swap_tensors))
    left = x.detach().set_(torch.ones(4))
    gc.freeze()
    try:
        MOVES[move](x)
    finally:
        gc.unfreeze()
    x.fill_(7)
    assert [each.flatten().tolist() for each in aliases] == [[7] * 4] * len(aliases)
    assert left.tolist() == [1] * 4


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize(
    "hold", [lambda x: x.numpy()[:1], np.from_dlpack, lambda x: x.untyped_storage()[:8][:4]]
)
def test_memory_stays_while_something_that_cannot_follow_shows_it(move, hold):
    x = torch.zeros(4)
    held = hold(x)
    with pytest.raises(RuntimeError, match="cut off"):
        MOVES[move](x)
    x.fill_(-1)
    assert any(held.tolist()) and not x.untyped_storage().resizable()
    del held
    MOVES[move](x)


def test_views_that_die_are_forgotten():
    x = torch.zeros(4)
    for _ in range(10):
        x[1:].detach().set_()
    assert len(x.untyped_storage()._users) == 1


def test_a_tensor_outside_its_shrunken_storage_raises_until_that_grows_back():
    x = torch.arange(4.0)
    head, tail, run = x[:2], x[2:], torch.compile(lambda: tail * 2)
    assert run().tolist() == [4, 6]
    x.untyped_storage().resize_(8)
    assert head.tolist() == [0, 1]
    for read in (x.sum, tail.tolist, tail.zero_, x.numpy, run, lambda: x[3], lambda: head + tail):
        with pytest.raises(RuntimeError, match="outside its storage"):
            read()
    x.data.untyped_storage().resize_(16)
    (freed := torch.ones(2, 2)).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        freed.transpose_(0, 1)
    tail.fill_(5)
    assert (x.tolist(), run().tolist()) == ([0, 1, 5, 5], [10, 10])
