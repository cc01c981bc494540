"""`Work`: communication that has started."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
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
    """An MPI request, and what is left to do after it. `absent` names a rank that it lacks."""

    def __init__(
        self,
        name: str,
        session: Session,
        request: Any,
        timeout: timedelta,
        absent: Callable[[], int | None],
        finish: Callable[[], object],
        tensors: Sequence[Tensor],
    ) -> None:
        self._name, self._session, self._request, self._timeout = name, session, request, timeout
        self._absent, self._finish, self._tensors = absent, finish, list(tensors)
        self._status = session.mpi.Status()
        self._error: Exception | None = None
        self._future: Future[list[Tensor]] | None = None
        session.pending[self] = None

    def advance(self) -> bool:
        """Let MPI work, from any thread, and tell whether this is over."""
        try:
            with self._session.calling():
                if self in self._session.pending and self._request.Test(self._status):
                    del self._session.pending[self]
                    # Letting go of the buffers ends their loan to NumPy.
                    finish, self._finish, self._request = self._finish, lambda: None, None
                    finish()
        except Exception as error:
            self._session.pending.pop(self, None)
            self._error = error
        return self not in self._session.pending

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
