"""Measure what matters in a server: `make bench-serving`.

load     examples/serve_embeddings.py under gunicorn on loopback, on PyTorch and on opweave
workers  the throughput of twice as many workers as cores, each with a thread for every core
growth   resident memory over many requests of random lengths

This Python needs `opweave[serve]` and psutil. The peer, which only `load` uses, needs PyTorch,
transformers, fastapi, gunicorn and uvicorn-worker.
"""

import argparse
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).resolve().parents[1]
OURS = [sys.executable, "-m", "opweave", "run"]
WORKLOADS = [*OURS, str(ROOT / "benchmarks" / "serving_workloads.py")]
CORES = len(psutil.Process().cpu_affinity())
CLIENTS = 2 * CORES
WORDS = "the keeper of a small lighthouse wrote long letters about cold soup and passing ships"
MOST_WORDS = 60
TURNS = 7  # the rows alternate, so that drift cancels


@contextmanager
def server(python: list[str], compiled: bool) -> Iterator[tuple[int, psutil.Process]]:
    """Gunicorn with one single-threaded worker for each core: its port, and its first process."""
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryFile() as log:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [*python, "-m", "gunicorn", "--preload", f"--workers={CORES}"]
        command += ["--worker-class=uvicorn_worker.UvicornWorker", "--no-control-socket"]
        command += [f"--bind=fd://{descriptor}", "--keep-alive=600"]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "COMPILE": str(int(compiled))}
        process = subprocess.Popen(
            [*command, "examples.serve_embeddings:app"],
            cwd=ROOT,
            env=variables,
            stderr=log,
            pass_fds=[descriptor],
        )
        listener.close()  # so that requests fail if the server does
        try:
            yield port, psutil.Process(process.pid)
        except OSError:
            log.seek(0)
            sys.stderr.buffer.write(log.read())
            raise
        finally:
            process.terminate()
            process.wait()


def ask(port: int, texts: list[str]) -> bytes:
    # A connection for each request goes to a worker that is free; lasting ones may all go to one.
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        body, headers = json.dumps({"texts": texts}), {"Content-Type": "application/json"}
        connection.request("POST", "/embed", body, headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise OSError(f"the server answered {reply.status}: {reply.read()!r}")
        return reply.read()


def latencies(port: int, seconds: float, seed: int) -> list[float]:
    """Of the requests of clients that each send one text as soon as the last is answered."""

    def client(number: int) -> list[float]:
        rng, times = random.Random(seed * CLIENTS + number), []
        while (start := time.perf_counter()) < end:
            ask(port, [" ".join(rng.choices(WORDS.split(), k=rng.randint(3, MOST_WORDS)))])
            times.append(time.perf_counter() - start)
        return times

    end = time.perf_counter() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        return [each for times in pool.map(client, range(CLIENTS)) for each in times]


def load(peer: str, seconds: float) -> None:
    setups = {"PyTorch": ([peer], False), "opweave": (OURS, False), "compiled": (OURS, True)}
    servers, starts, answers = {}, {}, []
    times: dict[str, list[float]] = {name: [] for name in setups}
    spent = dict.fromkeys(setups, 0.0)
    with ExitStack() as stack:
        for name, setup in setups.items():
            start = time.perf_counter()
            port, _ = servers[name] = stack.enter_context(server(*setup))
            answers.append(json.loads(ask(port, [WORDS, "Soup."]))["embeddings"])
            starts[name] = time.perf_counter() - start
            np.testing.assert_allclose(answers[-1], answers[0], atol=1e-5)
            latencies(port, seconds, 0)
        for turn in range(1, TURNS + 1):
            for name, (port, _) in servers.items():
                start = time.perf_counter()
                times[name] += latencies(port, seconds / TURNS, turn)
                spent[name] += time.perf_counter() - start
        print("| Server | Requests a second | Median | p99 | Memory (PSS) | First answer |")
        print("|---" * 6 + "|")
        for name, (_, first) in servers.items():
            memory = sum(each.memory_full_info().pss for each in (first, *first.children()))
            median, p99 = np.percentile(times[name], (50, 99)) * 1e3
            cells = f"{len(times[name]) / spent[name]:.0f} | {median:.0f} ms | {p99:.0f} ms"
            print(f"| {name} | {cells} | {memory >> 20} MB | {starts[name]:.1f} s |", flush=True)


def workers(seconds: float) -> None:
    def rate(chosen: list[subprocess.Popen[str]]) -> float:
        for each in chosen:
            print(seconds / TURNS, file=each.stdin, flush=True)
        return sum(float(next(each.stdout or iter(()))) for each in chosen)

    def start(count: int, threads: int) -> list[subprocess.Popen[str]]:
        pipe, variables = subprocess.PIPE, os.environ | {"OMP_NUM_THREADS": str(threads)}
        options = {"stdin": pipe, "stdout": pipe, "text": True, "env": variables}
        command = [*WORKLOADS, "worker"]
        return [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(count)]

    with ExitStack() as stack:
        single, crowded = start(CORES, 1), start(2 * CORES, CORES)
        for each in single + crowded:
            next(each.stdout or iter(()))
        setups = {(CORES, 1): single, (CORES, CORES): crowded[:CORES], (2 * CORES, CORES): crowded}
        turns = [[rate(each) for each in setups.values()] for _ in range(TURNS)]
    print("| Workers | Threads each | Calls a second | Share of the first row |")
    print("|---" * 4 + "|")
    for place, (count, threads) in enumerate(setups):
        calls = statistics.median(turn[place] for turn in turns)
        share = statistics.median(turn[place] / turn[0] for turn in turns)
        print(f"| {count} | {threads} | {calls:.0f} | {share:.0%} |", flush=True)


def growth() -> None:
    def measure(run: tuple[object, ...]) -> str:
        command, variables = [*WORKLOADS, "growth"], os.environ | {"OMP_NUM_THREADS": "1"}
        before, most = json.loads(
            subprocess.check_output([*command, *map(str, run)], env=variables)
        )
        name, mode, warm_up, requests, rows, longest = run
        sizes = f"{name}, {mode} | up to {rows} x {longest} | {warm_up:,} | {requests:,}"
        return f"| {sizes} | {before >> 20} MB | {most / before - 1:.1%} |"

    sizes = {"tiny": (1000, 20_000, 2, 256), "minilm": (100, 500, 1, 128)}
    runs = [(name, mode, *sizes[name]) for name in sizes for mode in ("eager", "compiled")]
    print("| Model | Tokens | Warm-up | Requests | Memory after warm-up | Growth |")
    print("|---" * 6 + "|")
    with ThreadPoolExecutor(CORES) as pool:
        for row in pool.map(measure, runs):
            print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", help="a Python that has PyTorch")
    parser.add_argument("--seconds", type=float, default=6, help="of timing for each row")
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    options = parser.parse_args()
    parts = {
        "load": lambda: load(options.peer, options.seconds),
        "workers": lambda: workers(options.seconds),
        "growth": growth,
    }
    chosen = options.parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    if "load" in chosen and not options.peer:
        parser.error("load needs --peer")
    for name in chosen:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
