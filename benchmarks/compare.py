"""Time opweave beside PyTorch, in turns so that drift cancels: `make bench`.

This Python runs opweave, and `--peer` is one with PyTorch and transformers.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

WORKER = str(Path(__file__).with_name("workloads.py"))
START = "import {0}; {0}.ones(2) + {0}.ones(2)"
ROUNDS = 7


def starting(python: str, module: str) -> float:
    start = time.perf_counter()
    subprocess.run([python, "-c", START.format(module)], check=True)
    return time.perf_counter() - start


def measuring(worker: subprocess.Popen[str]) -> float:
    assert worker.stdin and worker.stdout
    time.sleep(0.25)  # lets the other side's threads stop spinning
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def report(name: str, theirs: Callable[[], float], ours: Callable[[], float]) -> None:
    _, *pairs = [(theirs(), ours()) for _ in range(ROUNDS + 1)]
    speed = statistics.median(a / b for a, b in pairs)
    times = (statistics.median(column) for column in zip(*pairs, strict=True))
    cells = (f"{t * 1e3:.0f} ms" if t > 1e-3 else f"{t * 1e6:.1f} µs" for t in times)
    print(f"| {name} | {' | '.join(cells)} | {speed:.2f} |", flush=True)


def race(name: str, peer: str) -> None:
    def launch(*python: str) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        return subprocess.Popen([*python, WORKER, name], stdin=pipe, stdout=pipe, text=True)

    with launch(peer) as theirs, launch(sys.executable, "-m", "opweave", "run") as ours:
        report(name, lambda: measuring(theirs), lambda: measuring(ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True)
    parser.add_argument("names", nargs="*", help="workloads to run; by default, all")
    options = parser.parse_args()
    listed = subprocess.check_output([options.peer, WORKER], text=True).splitlines()
    print("| Workload | PyTorch | opweave | Speed |\n|---|---|---|---|")
    report(
        "start, import, add",
        lambda: starting(options.peer, "torch"),
        lambda: starting(sys.executable, "opweave"),
    )
    for name in options.names or listed:
        race(name, options.peer)


if __name__ == "__main__":
    main()
