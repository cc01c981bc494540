import numpy as np
import pytest

from opweave.kernels.matmul.prepacked import pack, packed_product, panel_vectors
from opweave.native import threads
from tests.kernels.matmul.test_product import LAYOUTS, SIZES, expected, integers


def multiplied(a, b, bias=None):
    """The result lies in a larger array, whose other elements must stay as they are."""
    room = np.full((len(a) + 1, b.shape[1] + 3), 99, np.float32)
    packed_product(panel_vectors(b.shape[1]))(room[:-1, :-3], a, pack(b[None], bias), None)
    assert (room[-1] == 99).all() and (room[:, -3:] == 99).all()
    return room[:-1, :-3]


def test_any_sizes(target):
    rng = np.random.default_rng(0)
    sizes = [map(int, rng.choice((7, 13, *SIZES), 3)) for _ in range(120)]
    for m, k, n in [*sizes, (600, 70, 300), (13, 4100, 17), (100, 2500, 200), (1100, 8, 24)]:
        a, b = integers(rng, (m, k + 2))[:, :k], integers(rng, (k, n), layout=rng.choice(LAYOUTS))
        bias = integers(rng, (n,), layout="gaps") if rng.integers(2) else None
        assert np.array_equal(multiplied(a, b, bias), expected(a, b, bias)), (m, k, n)


def test_threads_do_not_change_the_result():
    rng = np.random.default_rng(0)
    a, b = rng.random((101, 2300), np.float32), rng.random((2300, 150), np.float32)
    before, results = threads.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            threads.set_num_threads(count)
            results.append(multiplied(a, b))
    finally:
        threads.set_num_threads(before)
    assert all(np.array_equal(results[0], each) for each in results)


def test_weights_of_another_shape_are_refused():
    out, a = np.empty((9, 32), np.float32), np.ones((9, 5), np.float32)
    with pytest.raises(ValueError, match="do not fit"):
        packed_product(panel_vectors(32))(out, a, pack(np.ones((1, 4, 32), np.float32)), None)
