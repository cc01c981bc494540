import random
from math import inf, nan

import numpy as np
import pytest

import opweave as torch
from benchmarks.growth import compiler as growing
from opweave.compiler import backend
from opweave.compiler.ir import Call
from tests.compiler.graphs import assert_same, compiled, copies, kernels_of

SIDE = 4
# Sums and products of these are exact, in any order.
PLAIN, SPECIAL = [0.0, -0.0, -0.0, 1.0, -2.0, 3.0], [inf, -inf, nan]


def _line(rng, x):
    """A view of `SIDE` elements, often through others."""
    i, j = rng.randrange(SIDE), rng.randrange(SIDE - 1)
    return rng.choice([
        lambda: x[i],
        lambda: x[i],
        lambda: x[:, i],
        lambda: x.t()[i],
        lambda: x[1:][j],
        lambda: x[:, 1:][:, j],
        lambda: x[j : j + 1].squeeze(0),
        lambda: x.diagonal(),
        lambda: x.unflatten(0, (2, 2))[i % 2, i // 2],
        lambda: x.flatten()[j * 3 : j * 3 + SIDE] if x.is_contiguous() else x[j],
    ])()  # fmt: skip


def _loop(seed, writes_inputs):
    def loop(x, y, index):
        rng, seen = random.Random(seed), []
        tables = [x * 1, y.clone(), torch.zeros_like(x), torch.zeros(SIDE, SIDE, dtype=x.dtype)]
        tables = rng.sample(tables, 2) + [x] * writes_inputs

        def line():
            if seen and rng.random() < 0.3:
                return rng.choice(seen)
            return _line(rng, rng.choice([*tables, x, y])) * rng.choice([1, -1, 2, 0])

        def assign(table):
            table[index] = line()

        steps = [
            lambda table: _line(rng, table).copy_(line()),
            lambda table: _line(rng, table).copy_(_line(rng, table).clone()),
            lambda table: _line(rng, table).add_(line()),
            lambda table: _line(rng, table).mul_(-1),
            lambda table: _line(rng, table)[1:3].copy_(line()[:2]),
            lambda table: _line(rng, table).fill_(rng.choice([0.0, -0.0, 1.0])),
            lambda table: _line(rng, table).index_add_(0, index, line()[:2]),
            lambda table: table.index_add_(1, index, line()[:, None].expand(-1, 2)),
            lambda table: table[:, 1:].index_put_((index,), line()[1:], accumulate=True),
            lambda table: seen.append(_line(rng, table) + 1),
            lambda table: seen.append(_line(rng, table).clone()),
            lambda table: seen.append(rng.choice([table, x])[index][1]),
            lambda table: seen.append((table * 2)[1]),
            lambda table: tables.append(table.clone()),
            lambda table: tables.append(table.select_scatter(line(), 0, 1)),
            lambda table: tables.append(table + rng.choice(tables)),
            assign,
        ]
        for _ in range(12):
            rng.choice(steps)(rng.choice(tables))
        return rng.choice(tables) * 1, rng.choice(tables), torch.stack([*seen, line()])

    return loop


def _values(rng, shape, dtype, choices):
    return torch.from_numpy(rng.choice(choices, shape)).to(dtype)


def assert_identical(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine is None) == (theirs is None)
        if mine is not None:
            assert repr(mine.tolist()) == repr(theirs.tolist())  # tells -0 from 0


def check_loop(seed, trains):
    rng = np.random.default_rng(seed)
    dtype = torch.complex64 if seed % 7 == 6 else torch.float32
    choices = PLAIN * 4 + SPECIAL * (seed % 2)
    tables = [_values(rng, (SIDE, SIDE), dtype, choices).requires_grad_(trains) for _ in "xy"]
    args = [*tables, torch.from_numpy(rng.permutation(SIDE)[:2].copy())]
    loop, own, theirs = _loop(seed, not trains), copies(args), copies(args)
    run = compiled(loop, *own)
    found, expected = run(*own), loop(*theirs)
    assert_identical([*found, *own], [*expected, *theirs])
    if trains:
        seeds = [_values(rng, each.shape, dtype, choices) for each in expected]
        for results in found, expected:
            pairs = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
            torch.autograd.backward([x for x, _ in pairs], [x.clone() for _, x in pairs])
        assert_identical([x.grad for x in own], [x.grad for x in theirs])
    assert not any(name.startswith("eager") for name in run.kernels)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_loops_that_write_and_read_give_eager_values_exactly(seed, trains):
    check_loop(seed, trains)


@pytest.fixture
def written_bytes(monkeypatch):
    """What the steps of the programs that are planned write, and the size of their arenas."""
    totals, plan = [], backend.Program

    def counting(function):
        program = plan(function)
        # A store by index names all of its target.
        steps = [
            item
            for item in function.body
            if not item.name.startswith(("index_put", "scatter"))
            or (type(item) is Call and not item.is_in_place)
        ]
        sizes = [x.numel * x.dtype.itemsize for item in steps for x in item.writes]
        totals.append(sum(sizes) + program.arena_bytes)
        return program

    monkeypatch.setattr(backend, "Program", counting)
    return totals


@pytest.mark.parametrize(
    "name", [x for x in growing.PROGRAMS if x.startswith(("scan", "write", "read", "unbind"))]
)
def test_a_loop_over_rows_costs_a_row_for_each(name, written_bytes):
    totals = []
    for rows in (6, 18):
        growing.jobs(name, rows)[0].run()
        totals.append(sum(written_bytes))
        written_bytes.clear()
    assert 0 < totals[1] < 4 * totals[0]


def _after_product(x, y):
    table = x @ y
    table[0] = 1
    return table.relu()


def _product_into_rows(x, y):
    table = x * 1
    table[:6] = (table[3:9] @ y).relu()
    table[6:] = table[:6] @ y + table[6:]
    return table


def _product_before_a_write(x, y):
    table = x * 1
    product = table @ y
    table[0] = 0
    return product.relu(), table


def _joins_into_an_input(x, y):
    old = x[:6].sum(0)
    x[:6] = torch.cat([y[:3] + 1, y[3:6] + 2])
    x[6:] = torch.cat([y[:3] + old, y[3:6] + 3])
    return old


def _early_join_into_an_input(x, y):
    first, second = (torch.cat([y[:3] + shift, y[3:6] + 2]) for shift in (0, 1))
    old = x.softmax(0)
    x[:6], x[6:] = first, second
    return old


def _stage_is_returned(x, y):
    x[0] = y[0]
    stage = x.clone()
    x[1] = y[1]
    stage[2] = 5
    return stage


def _swap(x, y):
    row = x[0].clone()
    x[0], y[0] = y[0], row
    return x.sum()


@pytest.mark.parametrize(
    "function",
    [
        _after_product,
        _product_into_rows,
        _product_before_a_write,
        _joins_into_an_input,
        _early_join_into_an_input,
        _stage_is_returned,
        _swap,
        lambda x, y: x.select_scatter(y[0], 0, 0),
        lambda x, y: (x * 2).as_strided_scatter(y[:2, :2], (2, 2), (12, 2), 5),
        lambda x, y: (x * 2)[1:].as_strided_scatter(y[0], (12,), (1,), 24),
        lambda x, y: (x * 2).slice_scatter(y[:0], 0, 3, 3),
        lambda x, y: (x * 2).select_scatter(y[0].double(), 1, -1),
    ],
)
def test_no_step_is_moved_past_a_write_that_it_must_not_see(function):
    kernels_of(function, torch.randn(12, 12), torch.randn(12, 12))


@pytest.mark.parametrize("trains", [False, True])
def test_rows_and_columns_are_written_at_any_size(trains):
    def scan(x):
        y = x.clone()
        for step in range(1, 4):
            y[:, step] += y[:, step - 1].tanh() * x[:, -step]
            y[step, 1:] = y[-step].tanh()[:-1] + x[step, 1:]
        return y

    fast = torch.compile(scan, dynamic=True, fullgraph=True)
    for shape in (9, 11), (12, 10), (4, 5), (5, 4), (6, 6):
        x, seed = torch.randn(shape, requires_grad=trains), torch.randn(shape)
        found, expected = fast(x), scan(x)
        assert_same(found, expected)
        if trains:
            assert_same(*(torch.autograd.grad(y, x, seed) for y in (found, expected)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_python_writes_to_an_input_and_to_a_temporary(mode):
    def count(table, index):
        other = table * 2
        for each in table, other:
            each.index_put_((index, index), torch.ones(3), accumulate=True)
        return other.sum(0)

    with mode():
        kernels = kernels_of(count, torch.randn(4, 4), torch.tensor([1, 3, 1]))
    assert kernels.count("python: index_put_") == 2
    assert "copy" not in kernels
