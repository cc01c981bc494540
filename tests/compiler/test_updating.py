import numpy as np
import pytest

import opweave as torch
from tests.capture.support import compiled as captured
from tests.compiler.graphs import assert_same, compiled, kernels_of


def by_index_copy(cache, position, entry):
    return cache.index_copy_(1, position, entry).sum(-1)


def by_assignment(cache, position, entry):
    cache[:, position - 6] = entry
    return cache.sum(-1)


def by_slice(cache, position, entry):
    cache[:, 2:4] = entry
    return cache.sum(-1)


@pytest.mark.parametrize("store", [by_index_copy, by_assignment, by_slice])
def test_a_cache_is_not_copied(store):
    args = torch.randn(2, 6, 4), torch.tensor([5, 1]), torch.randn(2, 2, 4)
    kernels = kernels_of(store, *args)
    assert sum("copy" in name for name in kernels) == (store is by_slice)
    assert not any(name.startswith("python") for name in kernels)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x.clone(), x.add_(1).sum())[0] * y,
        lambda x, y: x.copy_(x.T + 1).sum(),
        lambda x, y: x.add_(x @ y).sum(),
        lambda x, y: x.sub_(x.mean(-1, keepdim=True)).sum(),
        lambda x, y: x.add_(x[0].clone()).sum(),
        lambda x, y: (old := x.clone(), x.copy_(y), y.copy_(old))[0].sum(),
        lambda x, y: (old := x * 1, x.mul_(2), y.add_(old), x.add_(y))[0].sum(),
        lambda x, y: x.scatter_(0, torch.arange(11, -1, -1).expand(12, 12).T, x.clone()).sum(),
    ],
)
def test_old_values_last_as_long_as_they_are_needed(function):
    kernels_of(function, torch.randn(12, 12), torch.randn(12, 12))


def test_a_write_in_place_counts_as_one():
    x = torch.ones(4)
    run, version = compiled(lambda x: x.add_(1).sum(), x), x._version
    run(x)
    assert x._version > version


def test_a_bad_index_leaves_the_cache_as_it_was():
    cache, entry = torch.zeros(2, 6, 4), torch.ones(2, 2, 4)
    run = compiled(by_index_copy, cache, torch.tensor([0, 1]), entry)
    with pytest.raises(IndexError):
        run(cache, torch.tensor([0, 6]), entry)
    assert not cache.any()


def test_read_only_memory_is_not_written_to():
    run, array = compiled(lambda x: x.add_(1).sum(), torch.ones(4)), np.ones(4, np.float32)
    frozen = torch.ones(4)
    frozen._array = np.frombuffer(array.tobytes(), np.float32)
    with pytest.raises((RuntimeError, ValueError)):
        run(frozen)
    assert_same(frozen, torch.ones(4))


@pytest.mark.parametrize("caught", ["NotImplementedError", "IndexError"])
def test_a_write_to_a_cache_inside_a_try_stays_in_the_graph(caught):
    scope = {}
    exec(
        f"""def store(cache, position, entry):
            entry = entry * 2
            try:
                cache.index_copy_(0, position, entry)
            except {caught}:
                pass
            return cache + 1""",
        scope,
    )
    fast = captured(scope["store"])
    assert fast(torch.zeros(2), torch.tensor([1]), torch.ones(1)).tolist() == [1, 3]
    assert len(fast.graphs) == 1
    if caught == "IndexError":
        assert fast(torch.zeros(2), torch.tensor([5]), torch.ones(1)).tolist() == [1, 1]


def shifted(table, row, index):
    table[0] = table[1] + 1
    table[1] = row
    found = row[index]
    table[2] += 1
    return found


def accumulated(table, row, index):
    table[:2].add_(row)
    table[3, 5:].mul_(2)
    table[index] += 1
    table[2] += 1


@pytest.mark.parametrize("function", [shifted, accumulated])
def test_an_error_finds_the_earlier_writes_to_a_large_input_done(function):
    tables = torch.ones(2, 4, 5000).unbind()
    for run, table in zip((function, torch.compile(function)), tables, strict=True):
        with pytest.raises(IndexError):
            run(table, torch.full((5000,), 5.0), torch.tensor([7000]))
    assert tables[0].equal(tables[1])
