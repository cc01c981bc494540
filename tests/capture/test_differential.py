"""Random programs give the same results, writes, aliases and errors compiled as eager."""

import itertools

import pytest

import opweave as torch
from tests.capture.programs import arguments, generate
from tests.capture.support import plain

SHARDS = 4
# The share of the programs that each backend runs. Native code is slow to build.
SHARES = {"eager": 1, "aot_eager": 0.2, "inductor": 0.04}


def observed(function, args):
    torch.manual_seed(0)
    try:
        result = function(*args)
    except Exception as error:
        return type(error)
    tensors = [each for each in (*args[:3], *result, *args[5]) if isinstance(each, torch.Tensor)]
    aliases = [
        (a is b, a.untyped_storage() is b.untyped_storage())
        for a, b in itertools.combinations(tensors, 2)
    ]
    # The sign of a zero depends on the order of a reduction.
    values = repr(plain((result, args))).replace("-0.0", "0.0")
    return values, aliases, torch.rand(1).item()


@pytest.mark.parametrize("backend", SHARES)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs(backend, shard, pytestconfig):
    count = max(round(pytestconfig.getoption("programs") * SHARES[backend]), SHARDS)
    for seed in range(shard, count, SHARDS):
        program, text = generate(seed)
        fast = torch.compile(program, backend=backend)
        for call in range(4):
            want, got = (observed(each, arguments(seed, call)) for each in (program, fast))
            assert got == want, f"call {call} of program {seed}:\n{text}"
