import itertools
import random

import pytest

from opweave.core.symbolic import ShapeEnv, statically_known_true, sym_max, sym_min


def sliced(size, start, stop):
    """The length of `range(size)[start:stop]`, computed as the slice operator does."""
    first, last = (
        size if x is None else sym_max(x + size, 0) if x < 0 else sym_min(x, size)
        for x in (start, stop)
    )
    return sym_max(last - first, 0)


def padded(size, window=7):
    return size + (window - size % window) % window


LAYERS = {
    "windows": lambda n, other: sym_min(n, padded(n) // 7 * 7),
    "one more window": lambda n, other: padded(n) + 1,
    "crop": lambda n, other: sliced(n, 1, None),
    "crop both ends": lambda n, other: sliced(n, 1, -1),
    "sliding window": lambda n, other: sliced(n + 1, -30, None),
    "clamp": lambda n, other: sliced(n, 2, 9) + 1,
    "rotate": lambda n, other: sliced(n, 1, None) + sliced(n, 0, 1),
    "crop and rotate": lambda n, other: sliced(m := sliced(n, 1, None), 1, None) + sliced(m, 0, 1),
}


def after(layers, size, other):
    for layer in layers:
        size = layer(size, other)
    return size


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_size_does_not_grow_longer_with_each_layer(layer):
    env = ShapeEnv()
    size = after([layer] * 40, sym_min(*(env.create_size(100, x) for x in "nm")), 2)
    assert len(str(size)) < 70
    for n in range(0, 100, 3):
        assert env.evaluate(size, {"n": n, "m": 200}) == after([layer] * 40, n, 2)


def random_layer(rng):
    start, stop, window = (
        rng.randint(-4, 4),
        rng.choice([None, -3, -1, 2, 6]),
        rng.choice([2, 3, 6]),
    )
    return rng.choice([
        lambda n, other: sliced(n, start, stop),
        lambda n, other: sliced(n, start, stop) + sliced(n, 0, start),
        lambda n, other: sliced(n, start, stop) + other,
        lambda n, other: 2 * sliced(n, start, stop) + 1,
        lambda n, other: n - sym_min(n, other) + sym_max(other - start, 0),
        lambda n, other: sym_min(n, other + window),
        lambda n, other: padded(n, window),
        lambda n, other: padded(n, other + 1) % (other + 1) + n,
        lambda n, other: (2 * (n % 3) + other * (n % window) + n % -6) % 6,
        lambda n, other: n // window,
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(2))
def test_rewritten_sizes_keep_their_values(seed):
    rng = random.Random(seed)
    for _ in range(40):
        env, layers = ShapeEnv(), [random_layer(rng) for _ in range(4)]
        size = after(layers, env.create_size(9, "n"), env.create_size(2, "other"))
        assert not env.guards
        for n, other in itertools.product(range(12), range(4)):
            assert env.evaluate(size, {"n": n, "other": other}) == after(layers, n, other)


@pytest.mark.parametrize("cut", [1, -1])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_the_pieces_of_a_size_add_up_to_it(layer, cut):
    size = layer(ShapeEnv().create_size(9), 2)
    assert statically_known_true(sliced(size, 0, cut) + sliced(size, cut, None) == size)


def test_a_slice_that_fits_its_table_bounds_each_part_of_its_length():
    env = ShapeEnv()
    n, past = env.create_size(5, "n"), env.create_size(3, "past")
    assert sym_min(n + past, 64) == n + past
    assert [str(each.expr) for each in env.guards] == ["n + past <= 64"]
    assert statically_known_true(sym_min(past, 64) == past)
    assert not statically_known_true(past < 64)


@pytest.mark.parametrize("seed", range(20))
def test_what_follows_from_clamps_and_sums_holds_wherever_the_guards_do(seed):
    rng = random.Random(seed)

    def question():
        a, b, c = rng.choice([-1, 1]), rng.choice([-1, 0, 1, 2]), rng.randint(-3, 8)
        clamp = rng.choice([sym_min, sym_max])
        return rng.choice([
            lambda n, m: clamp(a * n + b * m, c) == a * n + b * m,
            lambda n, m: 2 * clamp(n, m + c) != 2 * n,
            lambda n, m: clamp(n + m, c) == c,
            lambda n, m: a * n + b * m <= c,
            lambda n, m: a * n + b * m == c,
        ])  # fmt: skip

    env, questions = ShapeEnv(), [question() for _ in range(4)]
    sizes = [env.create_size(rng.randrange(8), name) for name in "nm"]
    answers = [bool(each(*sizes)) for each in questions]
    for n, m in itertools.product(range(12), repeat=2):
        is_alike = [each(n, m) for each in questions] == answers
        assert env.check_guards({"n": n, "m": m}) == is_alike


@pytest.mark.parametrize("window", [2, 4, 7])
def test_padded_sizes_divide_into_windows_without_a_guard(window):
    env = ShapeEnv()
    sizes = env.create_size(2 * window, "h"), env.create_size(9, "w")
    height, width = (each + each % 2 if window == 2 else padded(each, window) for each in sizes)
    assert statically_known_true(height * width % window**2 == 0)
    for h, w in itertools.product(range(16), repeat=2):
        expected = padded(h, window) * padded(w, window)
        assert env.evaluate(height * width, {"h": h, "w": w}) == expected
    assert sizes[0] % window == 0
    assert statically_known_true(height == sizes[0])
