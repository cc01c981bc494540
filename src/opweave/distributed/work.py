"""`Work`: communication that has started."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

from opweave.core.tensor import Tensor
from opweave.distributed.errors import DistBackendError
from opweave.distributed.session import Session
from opweave.futures import Future
from opweave.native import timeline

# A long wait, as for a rank that saves a checkpoint, should not keep a core busy.
_BUSY_SECONDS, _SLEEP_SECONDS = 0.5, 0.0005


class Work:
    """`stages` yields the MPI requests that it waits for, and is given the status of the latest.

    `absent` names a rank that the requests lack.
    Works that share a `queue` run one at a time, so that all ranks call MPI in one order.
    """

    def __init__(
        self,
        name: str,
        session: Session,
        stages: Callable[[Any], Iterator[Sequence[Any]]],
        queue: deque[Work],
        timeout: timedelta,
        absent: Callable[[], int | None],
        tensors: Sequence[Tensor],
    ) -> None:
        self._name, self._session, self._timeout = name, session, timeout
        self._absent, self._tensors = absent, list(tensors)
        self._requests: list[Any] = []
        self._is_over = False
        self._status = session.mpi.Status()
        self._steps, self._queue = stages(self._status), queue
        self._error: Exception | None = None
        self._future: Future[list[Tensor]] | None = None
        session.pending[self] = None
        queue.append(self)

    def advance(self) -> bool:
        """Let MPI work, from any thread, and tell whether this is over."""
        with self._session.calling():
            while not self._is_over and self._queue[0]._take_turn():
                self._queue.popleft()
        return self._is_over

    def _take_turn(self) -> bool:
        try:
            with self._session.calling():
                while not self._is_over:
                    if not self._requests:
                        self._step()
                    elif self._requests[-1].Test(self._status):
                        self._requests.pop()
                    else:
                        return False
        except Exception as error:  # noqa: BLE001
            self._error, self._is_over = error, True
            self._session.failed.append((self._steps, self._requests))  # MPI may use the buffers.
        self._session.pending.pop(self, None)
        return True

    def _step(self) -> None:
        try:
            self._requests = [*next(self._steps)]
        except StopIteration:  # The end of the steps also ends the loan of the buffers to NumPy.
            self._is_over = True
        except BaseException:  # Steps that were cut short must not look finished.
            self._error, self._is_over = DistBackendError(f"{self._name} was interrupted"), True
            raise

    def is_completed(self) -> bool:
        return self.advance()

    def is_success(self) -> bool:
        return self.advance() and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the end, for at most `timeout` or else the group's."""
        line = timeline.current
        with nullcontext() if line is None else line.span(f"mpi:{self._name}", "cpu_op"):
            self._poll((timeout or self._timeout).total_seconds())
        if self._error is not None:
            raise self._error
        future, self._future = self._future, None
        if future is not None:
            future.set_result(self._tensors)
        return True

    def _poll(self, seconds: float) -> None:
        start = time.monotonic()
        while not self.advance():
            waited = time.monotonic() - start
            if waited > seconds:
                raise DistBackendError(f"{self._name} timed out after {seconds:g} s")
            if waited < _BUSY_SECONDS:
                os.sched_yield()
                continue
            time.sleep(_SLEEP_SECONDS)
            self._session.hear_goodbyes()
            if (rank := self._absent()) is not None:
                raise DistBackendError(f"{self._name} can't finish: rank {rank} has exited")

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = Future()
            self._future._drive = lambda block: (block or self.advance()) and self.wait()
        return self._future

    def _source_rank(self) -> int:
        """The rank in its group from which a finished `irecv` got its tensor."""
        return int(self._status.source)
