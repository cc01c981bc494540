"""Tensors that go to other processes."""

import gc
import operator
import os
import subprocess
import sys
import threading
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import opweave as torch
from opweave import multiprocessing

FORK = multiprocessing.get_context("fork")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(target, *args, context=FORK):
    (child := context.Process(target=target, args=args)).start()
    return child


def finish(child):
    child.join(60)
    assert child.exitcode == 0


def resent(value):
    return ForkingPickler.loads(ForkingPickler.dumps(value))


@pytest.mark.parametrize("channel", ["Queue", "SimpleQueue", "Pipe"])
def test_writes_of_the_receiver_reach_the_sender(channel):
    ends = getattr(FORK, channel)()
    get, put = (ends[0].recv, ends[1].send) if channel == "Pipe" else (ends.get, ends.put)
    child = run(lambda: [each.add_(1) for each in get()])
    base, weight = torch.zeros(4, dtype=torch.bfloat16), torch.nn.Parameter(torch.zeros(1), False)
    earlier = base[:2]
    put([base[1:], base[3:], weight])
    finish(child)
    assert (base.tolist(), earlier.tolist(), weight.tolist()) == ([0, 1, 1, 2], [0, 1], [1])


def test_arguments_of_a_spawned_process_are_shared():
    tensor = torch.ones(3)
    finish(run(operator.imul, tensor[1:], 0, context=multiprocessing.get_context("spawn")))
    assert tensor.tolist() == [1, 0, 0]


def test_a_pool_writes_in_place_and_returns_the_same_storage():
    tensors = [torch.full((2,), float(each)) for each in range(3)]
    with FORK.Pool(1, maxtasksperchild=1) as pool:
        results = pool.starmap(operator.iadd, [(each, 1) for each in tensors], chunksize=1)
    assert [each.tolist() for each in tensors] == [[1, 1], [2, 2], [3, 3]]
    assert all(map(torch.Tensor.is_set_to, tensors, results))


def test_a_tensor_arrives_after_its_sender_has_ended():
    def send():
        queue.put(tensor := torch.zeros(2))
        queue.put(torch.arange(2))
        tensor.add_(1)

    queue = FORK.Queue()
    finish(run(send))
    assert [queue.get(timeout=60).tolist() for _ in range(2)] == [[1, 1], [0, 1]]


def test_no_write_is_lost_while_another_thread_shares_the_tensor():
    for _ in range(5):
        tensor, count = torch.zeros(1 << 20), 0
        (sharing := threading.Thread(target=tensor.share_memory_)).start()
        while sharing.is_alive():
            tensor[::2].add_(1)
            count += 1
        assert tensor[::2].eq(count).all()


def test_memory_that_an_array_holds_arrives_read_only():
    tensor = torch.zeros(2)
    array = tensor.numpy()
    with pytest.warns(UserWarning, match="read-only copy"):
        received = resent(tensor)
    with pytest.raises(RuntimeError, match="read-only"):
        received.add_(1)
    tensor.add_(1)
    assert array.tolist() == [1, 1] and resent(torch.from_numpy(np.ones(1))).is_shared()


def test_files_and_slices_of_shared_storages_stay_shared(tmp_path):
    storage = torch.UntypedStorage.from_file(path := tmp_path / "a", True, 3)
    queue = FORK.SimpleQueue()
    child = run(lambda: queue.get().fill_(7))
    queue.put(storage[1:])
    finish(child)
    assert path.read_bytes() == b"\0\7\7"


def test_a_message_is_good_once():
    message = ForkingPickler.dumps(torch.ones(1))
    assert ForkingPickler.loads(message).tolist() == [1]
    with pytest.raises(RuntimeError, match="read before"):
        ForkingPickler.loads(message)
    assert resent(torch.ones(0)).shape == (0,) and resent(torch.ones(1, device="meta")).is_meta


@on_linux
def test_descriptors_are_closed_with_the_last_tensor():
    def opened():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    resent(torch.ones(1))
    time.sleep(0.05)  # for the thread that answers to close its end
    before = opened()
    assert sum(resent(torch.ones(1)).item() for _ in range(20)) == 20
    deadline = time.monotonic() + 30
    while opened() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert opened() <= before


PLAIN = """
import resource, sys, opweave
assert "multiprocessing" not in sys.modules
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
import multiprocessing
tensors = [opweave.ones(1) for _ in range(100)]
multiprocessing.reduction.ForkingPickler.dumps(tensors)
print(sum(each.is_shared() for each in tensors))
"""


def test_pythons_own_multiprocessing_shares_more_tensors_than_the_soft_limit_on_files():
    done = subprocess.run([sys.executable, "-c", PLAIN], capture_output=True, text=True, timeout=60)
    assert done.stdout == "100\n", done.stderr
