import itertools
import random
from math import inf

import pytest

from opweave.core.symbolic import Symbol
from opweave.core.symbolic.algebra import apply
from opweave.core.symbolic.regions import Region

SYMBOLS = A, B, C = Symbol("a"), Symbol("b"), Symbol("c")


def random_term(rng, depth):
    if not depth:
        return rng.choice([*SYMBOLS, rng.randint(0, 6)])
    op = rng.choice(["add", "sub", "mul", "min", "max", "floordiv", "mod"])
    right = rng.randint(2, 4) if op in ("floordiv", "mod") else random_term(rng, depth - 1)
    return apply(op, random_term(rng, rng.randrange(depth)), right)


@pytest.mark.parametrize("seed", range(4))
def test_what_is_claimed_of_a_region_is_true_of_all_its_points(seed):
    rng, ranges = random.Random(seed), {A: (0, 6), B: (1, 5), C: (0, 3)}
    box = [
        dict(zip(SYMBOLS, values, strict=True))
        for values in itertools.product(*(range(low, high + 1) for low, high in ranges.values()))
    ]
    for _ in range(50):
        conditions = [
            apply(rng.choice(["eq", "ne", "le", "gt"]), random_term(rng, 2), random_term(rng, 1))
            for _ in range(rng.randint(1, 3))
        ]
        region = Region(ranges, *conditions)
        points, found = [each for each in box if each in region], region.search(rng.choice(box))
        assert not points if found is True else found is False or found in points
        cases = region.cases()
        assert all(any(point in case for case in cases) for point in points)


def test_an_unbounded_region_is_searched_and_refuted():
    region, near = Region({A: (0, inf), B: (0, inf)}), {A: 3, B: 3}
    far = region.where(apply("gt", apply("mul", A, B), 10**9), apply("eq", apply("mod", A, 7), 5))
    assert far.search(near) in far
    fits = region.where(apply("eq", total := apply("add", A, B), apply("min", total, 64)))
    assert fits.implies(apply("le", A, 64), near) and not fits.implies(apply("le", A, 63), near)
