import os
import signal
import time

import pytest

import opweave
from opweave import multiprocessing as mp


def fill(rank, shared):
    shared[rank] = rank + 1


def fail(rank, action):
    action() if rank else time.sleep(60)


def complain():
    raise ValueError("x" * 200_000)


def test_processes_write_to_shared_memory():
    mp.start_processes(fill, [shared := opweave.zeros(2).share_memory_()], 2, start_method="fork")
    assert shared.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (complain, mp.ProcessRaisedException, "ValueError: xxx"),
        (lambda: os._exit(3), mp.ProcessExitedException, "exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), mp.ProcessExitedException, "SIGKILL"),
    ],
)
def test_a_failure_ends_the_others(action, error, words):
    context = mp.start_processes(fail, [action], 2, join=False, start_method="fork")
    with pytest.raises(error, match=words) as caught:
        while not context.join():
            pass
    assert caught.value.error_index == 1
    assert not any(each.is_alive() for each in context.processes)
