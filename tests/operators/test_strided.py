import numpy as np
import pytest

import opweave as torch
from tests.operators.test_gradients import check

PLACEMENTS = [((2, 2), (4, 1), 1), ((3, 3), (1, 1), 2), ((2, 3), (0, 2), 0), ((), (), 5)]


class Case:
    """Stands in for a sample of the table."""

    class entry:
        slack = 1


@pytest.mark.parametrize(("size", "stride", "offset"), PLACEMENTS)
def test_as_strided_addresses_the_storage(size, stride, offset):
    places = offset + np.tensordot(stride, np.indices(size), 1)
    assert torch.arange(8.0)[3:].as_strided(size, stride, offset).tolist() == places.tolist()
    assert (
        torch.as_strided_copy(torch.arange(8.0), size, stride, offset).tolist() == places.tolist()
    )
    check(lambda xs: [xs[0].as_strided(size, stride, offset)], [np.arange(8.0)], Case)
    check(lambda xs: [xs[0].expand(2, 8).as_strided(size, stride, offset)], [np.ones(8)], Case)


def test_as_strided_scatter():
    def written(xs):
        return [xs[0].as_strided_scatter(xs[1], (2,), (3,), 1)]

    assert written([torch.zeros(2, 3), torch.ones(2)])[0].tolist() == [[0, 1, 0], [0, 1, 0]]
    check(written, [np.zeros((2, 3)), np.ones(2)], Case)


@pytest.mark.parametrize(
    "placement",
    [
        ((5,), (1,)),
        ((2,), (1,), 3),
        ((2,), (-1,), 2),
        ((2,), ()),
        ((3,), (2**60,)),
        ((5,), (2**60,)),
    ],
)
def test_as_strided_stays_inside_the_storage(placement):
    with pytest.raises(RuntimeError):
        torch.zeros(4).as_strided(*placement)
