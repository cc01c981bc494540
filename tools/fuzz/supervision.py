"""Runs numbered cases in a child process, which is replaced when one of them kills it."""

from __future__ import annotations

import ctypes
import faulthandler
import mmap
import os
import pickle
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Protocol

from opweave.native import llvm

CPU_SECONDS = 3.0  # for one case, apart from LLVM's time
WALL_SECONDS = 600
SPARE_BYTES = 512 << 20  # beyond what the process holds when it starts


class Case(NamedTuple):
    """`run` says whether the input was accepted. Whatever it raises is a fault."""

    run: Callable[[], bool]
    describe: Callable[[], str]


class Fuzzer(Protocol):
    def case(self, number: int) -> Case:
        """The case of this number, which depends on nothing that ran before it."""


class Fault(NamedTuple):
    number: int
    symptom: str
    place: str


class Progress(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int64), ("accepted", ctypes.c_int64))


def limit_memory() -> None:
    if sys.platform != "linux":  # elsewhere the limit does not cover mapped memory
        return
    with open("/proc/self/statm") as file:
        held = int(file.read().split()[5]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_DATA, (held + SPARE_BYTES,) * 2)


def _untimed(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        try:
            return function(*args, **kwargs)
        finally:
            signal.setitimer(signal.ITIMER_PROF, left)

    return run


def _work(fuzzer: Fuzzer, stop: int, progress: Progress, faults: IO[bytes], log: IO[bytes]) -> None:
    limit_memory()
    llvm.translate = _untimed(llvm.translate)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    os.dup2(log.fileno(), 1)  # LAPACK prints its complaints
    faulthandler.enable(log, all_threads=False)
    # These signals end the process even inside native code, where Python runs no handler.
    for timer in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(timer, log, all_threads=False, chain=True)
    while progress.number < stop:
        signal.alarm(WALL_SECONDS)
        try:
            signal.setitimer(signal.ITIMER_PROF, 0)
            case = fuzzer.case(progress.number)
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            progress.accepted += case.run()
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            symptom = f"{type(error).__name__}: {str(error)[:200]}"
            pickle.dump(Fault(progress.number, symptom, f"{last.filename}:{last.lineno}"), faults)
            faults.flush()
        progress.number += 1


def _death(number: int, status: int, log: IO[bytes]) -> Fault:
    cause = os.WTERMSIG(status) if os.WIFSIGNALED(status) else None
    symptom = "hang" if cause in (signal.SIGPROF, signal.SIGALRM) else "crash"
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines()
    frames = [line.strip() for line in lines if "/opweave/" in line]
    detail = "it exited" if cause is None else signal.strsignal(cause)
    return Fault(number, f"{symptom}: {detail}", "; ".join(frames[:3]))


def new_progress() -> Progress:
    """Counters that a parent and its children share."""
    return Progress.from_buffer(mmap.mmap(-1, ctypes.sizeof(Progress)))


def faults_in(fuzzer: Fuzzer, numbers: range, progress: Progress) -> Iterator[Fault]:
    progress.number = numbers.start
    while progress.number < numbers.stop:
        with tempfile.TemporaryFile() as faults, tempfile.TemporaryFile() as log:
            if (child := os.fork()) == 0:
                try:
                    _work(fuzzer, numbers.stop, progress, faults, log)
                finally:
                    os._exit(0)
            _, status = os.waitpid(child, 0)
            faults.seek(0)
            while faults.peek(1):
                yield pickle.load(faults)
            if progress.number < numbers.stop:
                yield _death(progress.number, status, log)
                progress.number += 1
