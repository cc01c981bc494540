"""Run each job in a forked process, so that a crash, a hang or a huge allocation costs one job."""

from __future__ import annotations

import os
import pickle
import resource
import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

CPU_SECONDS = 25
WALL_SECONDS = 900
MEMORY_BYTES = 6 << 30


def describe(error: BaseException) -> str:
    words = " ".join(str(error).split())
    return f"{type(error).__name__}: {words[:160]}"


def save(path: Path, result: dict[str, Any]) -> None:
    """Write the whole file or none of it, so that an interrupted sweep can resume."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(pickle.dumps(result))
    draft.replace(path)


def load(path: Path) -> dict[str, Any]:
    return pickle.loads(path.read_bytes())


def run_isolated(job: Callable[[], dict[str, Any]], path: Path, failure: str) -> None:
    """Save the job's result at `path`. If it raises or dies, save the status `failure`."""
    path.unlink(missing_ok=True)
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(WALL_SECONDS)
            save(path, job())
        except Exception as error:
            trace = traceback.format_exc()
            save(path, {"status": failure, "reason": describe(error), "traceback": trace})
        finally:
            os._exit(0)
    _, status = os.waitpid(child, 0)
    if not path.exists():
        cause = signal.strsignal(os.WTERMSIG(status)) if os.WIFSIGNALED(status) else "it exited"
        save(path, {"status": failure, "reason": f"The process ended: {cause}"})
