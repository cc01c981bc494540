import numpy as np
import pytest

from opweave.kernels.convolution.direct import suits_direct
from opweave.kernels.convolution.window import Axis
from tests.kernels.convolution.test_arrays import check


@pytest.mark.parametrize(
    ("image", "weight", "sliding"),
    [
        ((5, 9, 7, 11), (70, 9, 3, 3), ([1, 1], [1, 1], [1, 1])),
        ((35, 8, 13, 12), (17, 8, 3, 2), ([2, 1], [0, 3], [1, 2])),
        ((4, 1, 90), (8, 1, 5), ([3], [2], [1])),
        ((4, 10, 4, 5, 6), (9, 10, 2, 1, 3), ([1, 1, 1], [1, 0, 1], [2, 1, 1])),
    ],
)
def test_batches_of_small_images(target, image, weight, sliding):
    padded = np.add(image[2:], np.multiply(2, sliding[1]))
    sizes = (padded - np.subtract(weight[2:], 1) * sliding[2] - 1) // sliding[0] + 1
    axes = list(map(Axis, sizes, weight[2:], *sliding))
    assert suits_direct((image[0], weight[0]), image[1], axes, 1)
    rng = np.random.default_rng(0)
    for _ in range(5):
        check(rng, np.float32, image, weight, *sliding, 1)
