import random
from itertools import combinations

import pytest

import opweave as torch
from opweave.compiler.arena import plan_arena
from opweave.compiler.ir import Buffer
from tests.compiler.graphs import kernels_of


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_live_together_lie_apart(seed):
    rng = random.Random(seed)
    lives = {Buffer(rng.randrange(900)): (t // 2, t // 2 + rng.randrange(9)) for t in range(200)}
    offsets, total = plan_arena(lives)
    for first, second in combinations(sorted(lives, key=offsets.get), 2):
        if lives[first][0] <= lives[second][1] and lives[second][0] <= lives[first][1]:
            assert offsets[first] + first.nbytes <= offsets[second]
    assert max(offsets[each] + each.nbytes for each in lives) <= total < 20 * 900


def test_a_long_sum_does_not_hold_all_its_terms():
    kernels = kernels_of(lambda x: sum(x @ (x + i) for i in range(30)), torch.randn(8, 8))
    assert max(name.count("add") for name in kernels) <= 8
