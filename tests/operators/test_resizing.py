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
