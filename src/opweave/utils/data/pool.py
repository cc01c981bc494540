"""A loader's worker processes: starting them, taking their batches in turn, ending them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import socket
import time
import weakref
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn

from opweave.utils.data import channel
from opweave.utils.data.worker import Outcome, Recipe, WorkerInfo, rebuild_error, serve

_GRACE_SECONDS = 2.0


class _Worker(NamedTuple):
    process: Any
    connection: socket.socket


class _Task(NamedTuple):
    worker: _Worker
    error: Exception | None = None  # why it was not sent, to be raised in its turn


def _end(workers: list[_Worker], owner: int, grace: float = _GRACE_SECONDS) -> None:
    """Hang up, and kill whichever worker has not finished its batch after `grace` seconds."""
    if os.getpid() != owner:  # a forked child holds a copy of its parent's pools
        return
    for _, connection in workers:
        with contextlib.suppress(OSError):  # some systems refuse if the worker has gone
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
    deadline = time.monotonic() + grace
    while workers:
        process = workers.pop().process
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


class WorkerPool:
    """Yields an epoch's batches from worker processes, which end when it is closed or dropped.

    Each worker answers in order, and gets a new task for each answer that is taken. So taking
    answers in the order of asking gives the sampler's order.
    """

    def __init__(self, loader: Any, recipe: Recipe, seed: int) -> None:
        self._timeout, self._in_order = loader.timeout or None, loader.in_order
        self._depth, self._is_persistent = loader.prefetch_factor or 2, loader.persistent_workers
        self._workers: list[_Worker] = []
        self._asked: deque[_Task] = deque()
        self._epoch, self._owner = 0, os.getpid()
        self.close = weakref.finalize(self, _end, self._workers, self._owner)
        context = loader.multiprocessing_context or multiprocessing
        try:
            for index in range(loader.num_workers):
                near, far = socket.socketpair()
                near.settimeout(self._timeout)
                info = WorkerInfo(index, loader.num_workers, seed + index, recipe.dataset)
                arguments = (far, recipe, info, loader.worker_init_fn)
                with far, contextlib.ExitStack() as on_failure:
                    on_failure.enter_context(near)
                    process = context.Process(target=serve, args=arguments, daemon=True)
                    process.start()
                    on_failure.pop_all()
                self._workers.append(_Worker(process, near))
        except BaseException:
            self.close()
            raise

    @property
    def is_usable(self) -> bool:
        return bool(self._workers) and self._owner == os.getpid()

    def start_epoch(self, items: Iterator[Any]) -> None:
        """Begin on a sampler's items. What is still to come of an earlier epoch is discarded."""
        self._items, self._epoch = items, self._epoch + 1
        self._asked.clear()
        for worker in self._workers * self._depth:
            self._ask(worker)

    def _ask(self, worker: _Worker) -> None:
        try:
            packet = channel.encode((self._epoch, next(self._items)))
        except StopIteration:
            return
        except Exception as error:  # noqa: BLE001
            self._asked.append(_Task(worker, error))
            return
        with contextlib.suppress(ConnectionError):  # its death is reported on reading
            worker.connection.sendall(packet)
        self._asked.append(_Task(worker))

    def __next__(self) -> Any:
        while self._asked:
            if not self.is_usable:
                raise RuntimeError("the DataLoader's workers have ended: iterate it afresh")
            if (error := self._asked[0].error) is not None:
                self._ask(self._asked.popleft().worker)
                raise error
            worker = self._await_answer()
            try:
                outcome, value = self._take_answer(worker)
            except BaseException:  # the tasks and the answers may no longer pair up
                self.close()
                raise
            if outcome is Outcome.FAILED:
                raise rebuild_error(*value)
            if outcome is Outcome.BATCH:
                return value
        if not self._is_persistent:
            self.close()
        raise StopIteration

    def _await_answer(self) -> _Worker:
        tasks = [self._asked[0]] if self._in_order else self._asked
        awaited = [each.worker for each in tasks if each.error is None]
        sentinels = {each.process.sentinel: each for each in self._workers}
        ready = wait([*{each.connection for each in awaited}, *sentinels], self._timeout)
        for worker in awaited:
            if worker.connection in ready:
                return worker
        if ready:
            self._report_death(sentinels[ready[0]])
        self._report_timeout()

    def _take_answer(self, worker: _Worker) -> tuple[Outcome | None, Any]:
        """Read an answer and ask for the next. One from an earlier epoch has no outcome."""
        try:
            packet = channel.receive(worker.connection)
        except TimeoutError:  # it stalled in mid-message
            self._report_timeout()
        except OSError:
            self._report_death(worker)
        epoch, outcome, value = pickle.loads(packet)
        if epoch != self._epoch:
            return None, None
        self._asked.remove(_Task(worker))
        if outcome is not Outcome.EXHAUSTED:
            self._ask(worker)
        return outcome, value

    def _report_timeout(self) -> NoReturn:
        self._abort(f"DataLoader timed out after {self._timeout} seconds")

    def _report_death(self, worker: _Worker) -> NoReturn:
        worker.process.join(_GRACE_SECONDS)
        code = worker.process.exitcode
        cause = f"signal {-code}" if code and code < 0 else f"exit code {code}"
        self._abort(f"DataLoader worker (pid {worker.process.pid}) exited unexpectedly: {cause}")

    def _abort(self, message: str) -> NoReturn:
        _end(self._workers, self._owner, grace=0)
        raise RuntimeError(message)
