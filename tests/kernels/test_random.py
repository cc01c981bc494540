import numpy as np
import pytest

import opweave
from opweave.kernels.random import draw_words, shuffle
from opweave.native import host_targets, use_target


@pytest.mark.parametrize("target", host_targets())
@pytest.mark.parametrize("element", [np.uint32, np.uint64])
def test_words_are_those_of_numpy(target, element):
    reference = np.random.RandomState(5)
    _, words, index, *_ = reference.get_state()
    state = np.append(words, index).astype(np.uint32)
    for count in (0, 1, 623, 5, 2001):
        out = np.empty(count, element)
        with use_target(target):
            draw_words(out.dtype)(out, state)
        expected = reference.randint(0, 1 << 8 * out.itemsize, count, element)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("element", [np.uint32, np.uint64])
@pytest.mark.parametrize("count", [1, 2, 100])
def test_shuffle_swaps_each_item_forward(element, count):
    words = np.random.default_rng(0).integers(0, np.iinfo(element).max, count - 1, element)
    expected, items = list(range(count)), np.arange(count)
    for index, word in enumerate(words.tolist()):
        other = index + word % (count - index)
        expected[index], expected[other] = expected[other], expected[index]
    shuffle(words.dtype)(items, words)
    assert items.tolist() == expected


@pytest.mark.parametrize("dtype", [opweave.float32, opweave.float64])
def test_large_and_small_draws_share_one_stream(dtype):
    whole, pieces = opweave.Generator(), opweave.Generator()
    expected = opweave.rand(20000, generator=whole, dtype=dtype)
    drawn = [opweave.rand(n, generator=pieces, dtype=dtype) for n in (3, 9000, 997, 10000)]
    assert opweave.cat(drawn).equal(expected)
    assert whole.get_state().equal(pieces.get_state())
