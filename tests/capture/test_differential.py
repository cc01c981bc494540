"""Random programs give the same results, writes, aliases and errors compiled as eager."""

import copy
import itertools
import random
from math import inf, nan

import pytest

import opweave as torch
from opweave.capture.faults import CompilerFaultWarning
from opweave.compiler import aot
from opweave.compiler.ir import UnsupportedGraphError
from opweave.compiler.running import Runner
from tests.capture import networks
from tests.capture.programs import arguments, generate
from tests.capture.support import plain

SHARDS = 4
# The share of the programs that each backend runs. Native code is slow to build.
SHARES = {"eager": 1, "aot_eager": 0.2, "inductor": 0.04}
NETWORKS = 0.04


@pytest.fixture
def runs(monkeypatch):
    """The steps of each run of a traced graph. One that falls back is equal to eager for free."""
    found, call = [], Runner.__call__

    def noting(runner, *args):
        result = call(runner, *args)
        found.append(runner.kernels)
        return result

    monkeypatch.setattr(Runner, "__call__", noting)
    return found


def ran_compiled(runs):
    """Whether there were any since the last time, and all of them had programs."""
    steps, runs[:] = list(runs), []
    return bool(steps) and not any(name.startswith("eager") for each in steps for name in each)


def observed(function, args):
    torch.manual_seed(0)
    try:
        result = function(*args)
    except Warning:
        raise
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
def test_random_programs(backend, shard, pytestconfig, runs):
    count = max(round(pytestconfig.getoption("programs") * SHARES[backend]), SHARDS)
    seeds, compiled = range(shard, count, SHARDS), 0
    for seed in seeds:
        torch.compiler.reset()  # or the graphs of all the programs would stay in memory
        program, text = generate(seed)
        fast = torch.compile(program, backend=backend)
        for call in range(4 if backend == "eager" else 6):
            want, got = (observed(each, arguments(seed, call)) for each in (program, fast))
            assert got == want, f"call {call} of program {seed}:\n{text}"
        compiled += ran_compiled(runs)
    # A few programs do only what is refused, such as writing to inputs that overlap.
    assert backend == "eager" or compiled >= 0.8 * len(seeds)


def stepped(network, run, x, learns):
    """The outputs of a call, the gradients if it `learns`, and the state that it leaves."""
    torch.manual_seed(0)
    x = x.clone().requires_grad_(learns)
    network.zero_grad()
    try:
        with torch.set_grad_enabled(learns):
            outputs = run(x)
    except (RuntimeError, ValueError) as error:
        return type(error), None, None
    if learns:
        outputs[0].backward(torch.randn(outputs[0].shape))
    return outputs, [x.grad, *(each.grad for each in network.parameters())], network.state_dict()


def assert_near(found, expected, message):
    """Rounding is in proportion to the largest values, not to each."""
    assert [each is None for each in found] == [each is None for each in expected], message
    pairs = [pair for pair in zip(found, expected, strict=True) if pair[1] is not None]
    scale = max((each.abs().max().item() for _, each in pairs), default=0)
    for own, other in pairs:
        torch.testing.assert_close(
            own, other, rtol=1e-3, atol=2e-4 * max(scale, 1), msg=lambda text: f"{message}\n{text}"
        )


def assert_same_extremes(found, expected, undisturbed, message):
    """Infinities and NaN are in the same places, and the values that stayed are still near."""
    assert [each is None for each in found] == [each is None for each in expected], message
    triples = [
        each for each in zip(found, expected, undisturbed, strict=True) if each[1] is not None
    ]
    for own, other, _ in triples:
        special = (each.masked_fill(each.isfinite(), 0) for each in (own, other))
        torch.testing.assert_close(*special, equal_nan=True, msg=lambda text: f"{message}\n{text}")
    stayed = [[x.where(each[1] == each[2], 0) for x in each[:2]] for each in triples]
    assert_near([own for own, _ in stayed], [other for _, other in stayed], message)


def check_extremes(seed, runs):
    """The networks are short, so that an extreme value leaves some results alone."""
    rng, (plain_network, text) = random.Random(seed), networks.generate(seed, 2, networks.REWRITTEN)
    twins, learns = (plain_network, copy.deepcopy(plain_network)), rng.random() < 0.3
    both, clean = (twins[0], torch.compile(twins[1])), networks.sample(seed, 0)
    state = copy.deepcopy(plain_network.state_dict())
    before = stepped(twins[0], both[0], clean, learns)
    for call, weight in enumerate([None] * 6 + [0.0, 1e-42, inf, nan]):
        message = f"call {call} of network {seed}:\n{text}"
        x = networks.disturbed(clean, rng) if weight is None or rng.random() < 0.3 else clean
        for twin in twins:
            twin.load_state_dict(state)
            if weight is not None:
                networks.spoil_weights(twin, weight, random.Random(seed + call))
        want, got = (stepped(*pair, x, learns) for pair in zip(twins, both, strict=True))
        for part in range(2):
            assert_same_extremes(got[part], want[part], before[part], message)
    assert ran_compiled(runs), text


def check_network(seed, runs):
    rng, (plain_network, text) = random.Random(seed), networks.generate(seed)
    twins = plain_network, copy.deepcopy(plain_network)
    both = twins[0], torch.compile(twins[1], dynamic=rng.choice((None, None, True)))
    trains = rng.random() < 0.4
    for call in range(6):
        x, message = networks.sample(seed, call), f"call {call} of network {seed}:\n{text}"
        learns, choice = trains and rng.random() < 0.8, rng.random()
        for twin in twins:
            twin.train(learns and seed % 4 > 0)
            if call and choice < 0.5:
                networks.change_a_weight(twin, random.Random(choice))
        want, got = (stepped(*pair, x, learns) for pair in zip(twins, both, strict=True))
        if want[1] is None or got[1] is None:
            assert got[0] is want[0], message
            return
        assert ran_compiled(runs), message
        assert_near(got[0], want[0], message)
        assert_near(got[1], want[1], message)
        assert_near(list(got[2].values()), list(want[2].values()), message)
        # Both take eager's step, so that rounding does not add up over the calls.
        for own, other in zip(twins[1].parameters(), twins[0].parameters(), strict=True):
            own.grad = other.grad
        for twin in twins if learns and list(twins[0].parameters()) else ():
            torch.optim.Adam(twin.parameters(), 0.01).step()


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_networks(shard, pytestconfig, runs):
    count = max(round(pytestconfig.getoption("programs") * NETWORKS), SHARDS)
    for seed in range(shard, count, SHARDS):
        torch.compiler.reset()
        check_network(seed, runs)


@pytest.fixture
def deterministic():
    """Weights that keep changing are then prepared all the same."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_networks_on_extreme_values(shard, pytestconfig, runs):
    count = max(round(pytestconfig.getoption("programs") * 2 * NETWORKS), SHARDS)
    for seed in range(shard, count, SHARDS):
        torch.compiler.reset()
        check_extremes(seed, runs)


@pytest.mark.parametrize("error", [KeyError, RuntimeError, UnsupportedGraphError])
def test_these_tests_fail_without_the_compiler(error, monkeypatch, pytestconfig, runs):
    def broken(*_):
        raise error("broken")

    monkeypatch.setattr(aot, "trace_graph", broken)
    failure = AssertionError if error is UnsupportedGraphError else CompilerFaultWarning
    with pytest.raises(failure):
        test_random_programs("inductor", 0, pytestconfig, runs)
    with pytest.raises(failure):
        test_random_networks(0, pytestconfig, runs)
