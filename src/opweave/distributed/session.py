"""This process's use of MPI, from its start to the end of the job.

Every MPI call is made under one lock, and nothing waits inside MPI: requests are polled, so that
timeouts and Ctrl-C work. A rank that exits says so first, and nobody waits for it in vain.
"""

from __future__ import annotations

import atexit
import faulthandler
import importlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from opweave.distributed.errors import DistBackendError
from opweave.native.locks import renewed_lock

_POLL_SECONDS, _LONGEST_SECONDS = 0.001, 1e9


class Departure(NamedTuple):
    """When a rank was heard to exit, and how many collectives it had started in each group."""

    time: float
    started: Counter[Hashable]


def _start_mpi(seconds: float) -> Any:
    try:
        settings = importlib.import_module("mpi4py").rc
        settings.initialize = settings.finalize = False
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # The latter if it finds no MPI library.
        raise ImportError(
            "torch.distributed needs mpi4py and an MPI library: pip install mpi4py mpich"
        ) from error
    if not mpi.Is_initialized():
        # This waits for every rank with the GIL held, so only a native timer can end it.
        faulthandler.dump_traceback_later(min(seconds, _LONGEST_SECONDS), file=2, exit=True)
        try:
            mpi.Init_thread(mpi.THREAD_SERIALIZED)
        finally:
            faulthandler.cancel_dump_traceback_later()
        atexit.register(_finalize, mpi, os.getpid())
    return mpi


def _finalize(mpi: Any, process: int) -> None:
    if os.getpid() == process and not mpi.Is_finalized():
        mpi.Finalize()


class Session:
    def __init__(self, seconds: float) -> None:
        self.mpi = _start_mpi(seconds)
        self.started: Counter[Hashable] = Counter()
        self.departed: dict[int, Departure] = {}
        # Unfinished work, which must stay alive with its buffers even if its owner drops it.
        self.pending: dict[Any, None] = {}
        self.failed: list[Any] = []
        self._lock, self._process = renewed_lock(), os.getpid()
        self._has_work = threading.Event()
        self._helper: threading.Thread | None = None
        self._goodbyes = self.mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._goodbyes.rank, self._goodbyes.size
        self._has_failed, self._excepthook = False, sys.excepthook
        sys.excepthook = self._note_failure
        atexit.register(self._leave)

    @contextmanager
    def calling(self) -> Iterator[Any]:
        """Surrounds every use of MPI, and gives mpi4py's module."""
        if os.getpid() != self._process:
            raise DistBackendError("a forked child can't use its parent's process groups")
        with self._lock:
            try:
                yield self.mpi
            except self.mpi.Exception as error:
                raise DistBackendError(
                    f"MPI failed; do all ranks agree on sizes? {error}"
                ) from None

    def hear_goodbyes(self) -> None:
        with self.calling() as mpi:
            status = mpi.Status()
            while message := self._goodbyes.improbe(status=status):
                self.departed[status.source] = Departure(time.monotonic(), message.recv())

    def keep_moving(self) -> None:
        """Have the pending work advance while the caller computes: MPI needs to be called."""
        if self._helper is None and self.mpi.Query_thread() >= self.mpi.THREAD_SERIALIZED:
            self._helper = threading.Thread(target=self._poll, name="opweave MPI", daemon=True)
            self._helper.start()
        self._has_work.set()

    def _advance_pending(self) -> None:
        for work in list(self.pending):
            work.advance()

    def _poll(self) -> None:
        while self._has_work.wait():
            time.sleep(_POLL_SECONDS)
            with self._lock:
                self._advance_pending()
                if not self.pending:
                    self._has_work.clear()

    def _note_failure(self, *error: Any) -> None:
        self._has_failed = not (sys.flags.inspect or hasattr(sys, "ps1"))
        self._excepthook(*error)

    def _leave(self) -> None:
        """After an uncaught error, end the job. Otherwise wait until every rank is leaving."""
        if os.getpid() != self._process or self.mpi.Is_finalized():
            return
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._lock.acquire()  # for good, which stops the helper
        if self._has_failed and self.size > 1:
            time.sleep(0.2)  # for the launcher to pass on the traceback
            self.mpi.COMM_WORLD.Abort(1)
        others = [rank for rank in range(self.size) if rank != self.rank]
        sent = [self._goodbyes.isend(self.started, rank) for rank in others]
        while len(self.departed) < len(others) or not self.mpi.Request.testall(sent)[0]:
            self.hear_goodbyes()
            self._advance_pending()  # The others may need what this rank did not wait for.
            time.sleep(_POLL_SECONDS)
