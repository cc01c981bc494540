import multiprocessing
import os
import random
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import opweave as torch
from opweave.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def forked(dataset, sample=None, **options):
    """A loader with two workers. With `sample`, it yields `sample(item)` for each item."""
    unbatched = {"batch_size": None, "collate_fn": sample} if sample else {}
    return DataLoader(dataset, num_workers=2, multiprocessing_context="fork", **unbatched | options)


class Uneven(IterableDataset):
    def __iter__(self):
        return iter([range(5), range(10, 12)][get_worker_info().id])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_batches_and_leave_the_same_random_state(method):
    dataset = TensorDataset(torch.arange(7e5).view(7, -1).bfloat16(), torch.arange(7))

    def run(**options):
        torch.manual_seed(0)
        batches = DataLoader(dataset, 2, shuffle=True, **options)
        return [*(each for batch in batches for each in batch), torch.rand(1)]

    pairs = zip(run(), run(num_workers=2, multiprocessing_context=method), strict=True)
    assert all(torch.equal(a, b) for a, b in pairs)


def test_each_worker_has_its_own_repeatable_random_numbers():
    def draws():
        torch.manual_seed(0)
        return list(forked(range(2), lambda _: (random.random(), np.random.rand(), torch.rand(()))))

    first, second = draws()
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert draws() == [first, second]


@pytest.mark.parametrize(
    ("drop_last", "expected"),
    [(False, [[0, 1], [10, 11], [2, 3], [4]]), (True, [[0, 1], [10, 11], [2, 3]])],
)
def test_streams_take_turns_until_each_ends(drop_last, expected):
    loader = forked(Uneven(), batch_size=2, drop_last=drop_last, persistent_workers=True)
    assert [[batch.tolist() for batch in loader] for _ in range(2)] == [expected] * 2


def test_persistent_workers_start_afresh_after_an_unfinished_epoch():
    loader = forked(range(9), lambda item: (item, os.getpid()), persistent_workers=True)
    first = next(iter(loader))
    epoch = list(loader)
    assert (epoch[0], [item for item, _ in epoch]) == (first, list(range(9)))


def test_out_of_order_batches_overtake_a_slow_one():
    gate = multiprocessing.get_context("fork").Event()
    batches = iter(forked(range(4), lambda item: item or gate.wait() - 1, in_order=False))
    assert next(batches) == 1
    gate.set()
    assert sorted(batches) == [0, 2, 3]


def test_long_index_lists_and_large_batches_do_not_deadlock():
    loader = forked(range(600_000), batch_size=150_000, collate_fn=np.array, timeout=60)
    assert sum(map(len, loader)) == 600_000


class Scripted(IterableDataset):
    """A stream or sampler that gives the script's numbers, and raises its exceptions."""

    def __init__(self, *script):
        self.script = script

    def __iter__(self):
        return OnlyNext(iter(self.script))


class OnlyNext:
    def __init__(self, script):
        self.script = script

    def __next__(self):
        if isinstance(step := next(self.script), type):
            raise step
        return step


class Rewinding(Scripted):
    def __iter__(self):
        self.reader = super().__iter__()
        return self

    def __next__(self):
        return next(self.reader)


def events(loader):
    batches, seen = iter(loader), []
    for _ in range(12):
        try:
            seen.append(next(batches))
        except ValueError:
            seen.append("error")
        except StopIteration:
            break
    assert next(batches, None) is None
    return seen


FAULTY = 0, 1, 2, ValueError, 4, 5, 6
RESUMING = 0, 1, 2, StopIteration, 4, 5


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("role", ["dataset", "sampler"])
@pytest.mark.parametrize("kind", [Scripted, Rewinding])
@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        (FAULTY, {"batch_size": 2}, [[0, 1], "error", [4, 5], [6]]),
        (FAULTY, {"batch_size": 2, "drop_last": True}, [[0, 1], "error", [4, 5]]),
        (FAULTY, {"batch_size": None}, [0, 1, 2, "error", 4, 5, 6]),
        (RESUMING, {"batch_size": 2}, [[0, 1], [2]]),
        (RESUMING, {"batch_size": None}, [0, 1, 2]),
    ],
)
def test_an_iterator_is_started_once_and_outlives_errors(
    workers, role, kind, script, options, expected
):
    source = {"dataset": range(9)} | {role: kind(*script)}
    loader = DataLoader(**source, **options, num_workers=workers, collate_fn=lambda batch: batch)
    assert events(loader) == expected


@pytest.mark.parametrize("in_order", [True, False])
def test_an_error_of_a_batch_sampler_loses_no_batch(in_order):
    sampler = Scripted([0], [1], [2], [3], [4], ValueError, [5], ValueError, [6])
    seen = events(forked(range(9), batch_sampler=sampler, collate_fn=sum, in_order=in_order))
    expected = [0, 1, 2, 3, 4, "error", 5, "error", 6]
    assert seen == expected if in_order else sorted(seen, key=str) == sorted(expected, key=str)


def test_an_error_reaches_the_caller_who_may_go_on():
    batches = iter(forked(range(3), {0: "a", 2: "c"}.__getitem__))
    assert next(batches) == "a"
    with pytest.raises(KeyError, match=r"worker process 1\.\nOriginal Traceback"):
        next(batches)
    assert list(batches) == ["c"]


@pytest.mark.parametrize(
    ("sample", "options", "error", "message"),
    [
        (lambda _: os._exit(3), {}, RuntimeError, "exit code 3"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), {}, RuntimeError, "signal 9"),
        (lambda _: time.sleep(60), {"timeout": 0.1}, RuntimeError, "timed out after 0.1"),
        (lambda _: (each for each in ()), {}, TypeError, "pickle"),
        (lambda _: next(iter(())), {}, RuntimeError, "Caught StopIteration"),
        (lambda _: b"\xff".decode(), {}, RuntimeError, "Caught UnicodeDecodeError"),
        (int, {"worker_init_fn": lambda _: 1 / 0}, ZeroDivisionError, "worker process 0"),
    ],
)
def test_failures_are_reported(sample, options, error, message):
    with pytest.raises(error, match=message):
        list(forked(range(4), sample, **options))


def test_workers_end_when_their_parent_is_killed():
    program = (
        "import os, time; from opweave.utils.data import DataLoader\n"
        "it = iter(DataLoader(range(9), num_workers=2, collate_fn=lambda _: time.sleep(100)))\n"
        "os.kill(os.getpid(), 9)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        assert parent.wait() == -9
        # The pipe ends only once the workers, which inherited it, have gone.
        assert select.select([parent.stdout], [], [], 30)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"num_workers": -1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
    ],
)
def test_contradictory_options_are_refused(options):
    with pytest.raises(ValueError):
        DataLoader(range(3), **options)
