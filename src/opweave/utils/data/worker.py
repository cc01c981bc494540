"""Making batches, in the caller's process or in a worker's."""

from __future__ import annotations

import contextlib
import enum
import gc
import multiprocessing
import os
import pickle
import queue
import random
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

import opweave
from opweave.utils.data import channel
from opweave.utils.data.collation import only_stacks_tensors
from opweave.utils.data.dataset import fetch_samples, gather_rows
from opweave.utils.data.sampler import Batches, until_exhausted

_PARENT_CHECK_SECONDS = 1.0


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any  # this process's copy


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Which of a loader's workers this process is, if any."""
    return _worker_info


class Recipe(NamedTuple):
    """How a loader makes its batches."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_stream: bool
    is_batched: bool
    batch_size: int
    drop_last: bool

    def start_epoch(self) -> Callable[[Any], Any]:
        """A function from a sampler's item to a batch. A stream ends with `StopIteration`."""
        dataset, collate = self.dataset, self.collate
        if self.is_stream:
            items = until_exhausted(iter(dataset))
            items = Batches(items, self.batch_size, self.drop_last) if self.is_batched else items
            return lambda _: collate(next(items))
        if self.is_batched and only_stacks_tensors(collate):
            return lambda at: gather_rows(dataset, at) or collate(fetch_samples(dataset, at))
        if self.is_batched:
            return lambda indices: collate(fetch_samples(dataset, indices))
        return lambda index: collate(dataset[index])


class Outcome(enum.Enum):
    BATCH = enum.auto()
    EXHAUSTED = enum.auto()
    FAILED = enum.auto()


class _Text(str):
    """Prints as itself even in a `KeyError`, which shows the `repr` of its argument."""

    __repr__ = str.__str__


def rebuild_error(kind: type[BaseException], text: str) -> BaseException:
    try:
        return kind(_Text(text) if issubclass(kind, KeyError) else text)
    except Exception:  # noqa: BLE001  # its constructor wants other arguments
        return RuntimeError(text)


def _failure(epoch: int, error: Exception, worker: int) -> memoryview:
    text = (
        f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n"
        f"Original {''.join(traceback.format_exception(error))}"
    )
    # A `StopIteration` would end the caller's loop in silence.
    kind = RuntimeError if isinstance(error, StopIteration) else type(error)
    try:
        return channel.encode((epoch, Outcome.FAILED, (kind, text)))
    except (pickle.PicklingError, AttributeError):  # the class is local to a function
        return channel.encode((epoch, Outcome.FAILED, (RuntimeError, text)))


def _listen(
    connection: socket.socket, tasks: queue.SimpleQueue[Any], stop: threading.Event
) -> None:
    """Queue tasks until the loader hangs up. Should its process die, end this one at once."""
    parent: Any = multiprocessing.parent_process()
    parent_id, watched = os.getppid(), [parent.sentinel, connection]
    # Other children of the parent may hold its sentinel open, hence the check of its id.
    while parent.sentinel not in (ready := wait(watched, _PARENT_CHECK_SECONDS)):
        if os.getppid() != parent_id:
            break
        try:
            if ready:
                tasks.put(channel.receive(connection))
        except OSError:
            watched.remove(connection)
            stop.set()
            tasks.put(None)
    os._exit(1)


def _deliver(connection: socket.socket, replies: queue.SimpleQueue[memoryview]) -> None:
    with contextlib.suppress(OSError):  # the loader has hung up, which `_listen` handles
        while True:
            connection.sendall(replies.get())


def _seed(info: WorkerInfo) -> None:
    random.seed(info.seed)
    opweave.manual_seed(info.seed)
    high, low = divmod(info.seed - info.id, 1 << 32)
    np.random.seed(np.random.SeedSequence([info.id, low, high, 0]).generate_state(4))


def serve(
    connection: socket.socket,
    recipe: Recipe,
    info: WorkerInfo,
    prepare: Callable[[int], Any] | None,
) -> None:
    """Answer each task `(epoch, item)` with `(epoch, outcome, value)`, in order."""
    global _worker_info
    _worker_info = info
    gc.freeze()  # the parent's garbage may wait, as it is freed, for threads that are not here
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the loader's process to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # and so is any handler that was inherited
    connection.settimeout(None)
    opweave.set_num_threads(1)
    _seed(info)
    # With threads for both directions, neither process waits for the other to read.
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    replies: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
    stop = threading.Event()
    threading.Thread(target=_listen, args=(connection, tasks, stop), daemon=True).start()
    threading.Thread(target=_deliver, args=(connection, replies), daemon=True).start()
    started = None
    while (task := tasks.get()) is not None and not stop.is_set():
        epoch, item = pickle.loads(task)
        try:
            if prepare is not None:
                prepare(info.id)
                prepare = None
            if epoch != started:
                fetch, started = recipe.start_epoch(), epoch
            replies.put(channel.encode((epoch, Outcome.BATCH, fetch(item))))
        except Exception as error:  # noqa: BLE001
            if recipe.is_stream and isinstance(error, StopIteration):
                replies.put(channel.encode((epoch, Outcome.EXHAUSTED, None)))
            else:
                replies.put(_failure(epoch, error, info.id))
