"""Runs a function in several processes, and ends them all if one fails."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

_KILL_AFTER = 30.0


class ProcessException(Exception):
    def __init__(self, msg: str, error_index: int, pid: int, *details: Any) -> None:
        super().__init__(msg, error_index, pid, *details)
        self.msg, self.error_index, self.pid = msg, error_index, pid

    def __str__(self) -> str:
        return self.msg


class ProcessRaisedException(ProcessException):
    """A process raised an exception, whose traceback is in the message."""


class ProcessExitedException(ProcessException):
    """A process was killed, or exited with a code other than 0."""

    def __init__(
        self, msg: str, error_index: int, pid: int, exit_code: int, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, pid, exit_code, signal_name)
        self.exit_code, self.signal_name = exit_code, signal_name


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _work(function: Callable[..., Any], index: int, args: Any, errors: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        function(index, *args)
    except KeyboardInterrupt:
        pass  # The parent has it too.
    except Exception:  # noqa: BLE001
        errors.send(traceback.format_exc())
        raise SystemExit(1) from None


class ProcessContext:
    """The processes that `start_processes` began."""

    def __init__(self, processes: list[Any], errors: list[Connection]) -> None:
        self.processes = processes
        self._running = {each.sentinel: index for index, each in enumerate(processes)}
        self._unread = {each: index for index, each in enumerate(errors)}
        self._tracebacks: dict[int, str] = {}

    def pids(self) -> list[int]:
        return [each.pid for each in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until a process ends, and say whether all have. If one failed, raise its error.

        The others then get `grace_period` seconds to end by themselves.
        """
        if not self._running:
            return True
        # A long traceback fills its pipe, so it must be read before its process can end.
        ready = wait([*self._unread, *self._running], timeout)
        for pipe in [each for each in self._unread if each.poll()]:
            index = self._unread.pop(pipe)
            with pipe:
                try:
                    self._tracebacks[index] = pipe.recv()
                except EOFError:
                    continue
        ended = [self._running.pop(each) for each in ready if each in self._running]
        for index in ended:
            self.processes[index].join()
        if failed := [*self._tracebacks, *(i for i in ended if self.processes[i].exitcode)]:
            self._end_all(grace_period or 0)
            raise self._error(failed[0])
        return not self._running

    def _end_all(self, grace_period: float) -> None:
        for patience, action in (grace_period, "terminate"), (_KILL_AFTER, "kill"):
            deadline = time.monotonic() + patience
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
            for process in self.processes:
                getattr(process, action)()
        for process in self.processes:
            process.join()
        self._running.clear()

    def _error(self, index: int) -> ProcessException:
        pid, code = self.processes[index].pid, self.processes[index].exitcode
        if text := self._tracebacks.get(index):
            message = f"\n\n-- Process {index} terminated with the following error:\n{text}"
            return ProcessRaisedException(message, index, pid)
        name = next((each.name for each in signal.Signals if each == -code), None)
        cause = f"signal {name}" if name else f"exit code {code}"
        message = f"process {index} terminated with {cause}"
        return ProcessExitedException(message, index, pid, code, name)


def start_processes(
    fn: Callable[..., Any],
    args: Any = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Run `fn(index, *args)` in `nprocs` processes. Wait for them, or return their context."""
    starter: Any = multiprocessing.get_context(start_method)
    processes, errors = [], []
    for index in range(nprocs):
        reader, writer = starter.Pipe(duplex=False)
        with writer:
            process = starter.Process(target=_work, args=(fn, index, args, writer), daemon=daemon)
            process.start()
        processes.append(process)
        errors.append(reader)
    context = ProcessContext(processes, errors)
    if not join:
        return context
    while not context.join():
        pass
    return None


spawn = start_processes
