"""Runs contenders side by side: checks their results, then times them in turns."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.catalog import BASELINE, CONTENDERS, STARTS, default_contenders

ROOT = Path(__file__).resolve().parents[1]
OURS = [sys.executable, "-m", "opweave", "run"]
_SETTLING_SECONDS = 0.2  # for the threads of the last contender to stop spinning
_TOLERANCE, _PERPLEXITY_TOLERANCE = 1e-3, 0.1

# For each contender, its times and the baseline's in the same rounds, or else an "error".
Row = dict[str, dict[str, Any]]
Rows = Iterator[tuple[str, Row]]


@dataclass
class Race:
    peer: str
    # Where ONNX files and Inductor's cache outlast a run.
    folder: Path
    rounds: int
    # In place of each workload's usual contenders.
    chosen: Sequence[str] = ()
    excluded: Sequence[str] = ()

    def python(self, who: str) -> list[str]:
        return OURS if CONTENDERS[who].is_ours else [self.peer]

    def contenders(self, section: str, name: str) -> list[str]:
        wanted = {BASELINE, *(self.chosen or default_contenders(section, name))}
        return [who for who in CONTENDERS if who in wanted and who not in self.excluded]


class Process:
    """A running `benchmarks.worker`. If it is ours, it starts with no compiled kernel."""

    def __init__(self, race: Race, who: str) -> None:
        self._cache = tempfile.TemporaryDirectory()
        variables = {
            "OPWEAVE_CACHE_DIR": self._cache.name,
            "TORCHINDUCTOR_CACHE_DIR": str(race.folder / "inductor"),
            "TORCHINDUCTOR_FREEZING": "1",  # Inductor's fastest setting for a CPU
        }
        self._process = subprocess.Popen(
            [*race.python(who), "-m", "benchmarks.worker", CONTENDERS[who].mode],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=ROOT,
            env=os.environ | variables,
        )

    def call(self, *request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        if not (answer := self._process.stdout.readline()):
            raise ChildProcessError(f"failed with status {self._process.wait()}")
        return json.loads(answer)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.communicate()
        self._cache.cleanup()


def agree(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    def is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
        share = _TOLERANCE if theirs.dtype.kind == "f" else 0
        return np.allclose(ours, theirs, rtol=share, atol=share * theirs.std())

    is_alike = [each.shape for each in found] == [each.shape for each in expected]
    return is_alike and all(map(is_close, found, expected))


def _as_when_cold(entry: dict[str, Any], note: Path) -> dict[str, Any]:
    """Inductor keeps its cache between runs, so its costs are those of the run that filled it."""
    if not note.exists():
        note.write_text(json.dumps({key: entry[key] for key in ("first_seconds", "peak_bytes")}))
    return entry | json.loads(note.read_text())


def _enter(race: Race, section: str, name: str, who: str, running: Any, row: Row) -> dict[str, Any]:
    """Have a contender load a workload, and check its first results against the baseline's."""

    def results(who: str) -> list[np.ndarray]:
        return list(np.load(race.folder / f"{who}.npz").values())

    onnx = str(race.folder / f"{name}.onnx")
    if who in ("onnxruntime", "openvino") and not Path(f"{onnx}.npz").exists():
        running[BASELINE].call("export", onnx)
    entry = running[who].call("load", section, name, onnx, str(race.folder / f"{who}.npz"))
    if who == "int8":  # It may choose other tokens.
        is_right = (
            abs(entry["perplexity"] / row[BASELINE]["perplexity"] - 1) < _PERPLEXITY_TOLERANCE
        )
    else:
        is_right = agree(results(who), results(BASELINE))
    if who == "inductor":
        entry = _as_when_cold(entry, race.folder / f"{section}-{name}.json")
    return entry | {"seconds": []} if is_right else {"error": "wrong result"}


def _paired(row: Row) -> Row:
    baseline = row[BASELINE].get("seconds")
    return {who: x if "error" in x else x | {"baseline": baseline} for who, x in row.items()}


def _race_one(race: Race, section: str, name: str, running: Any, stack: ExitStack) -> Row:
    row: Row = {}
    for who in race.contenders(section, name):
        if who not in running or not running[who].is_alive:
            running[who] = stack.enter_context(closing(Process(race, who)))
        try:
            row[who] = _enter(race, section, name, who, running, row)
        except ChildProcessError as error:
            row[who] = {"error": str(error)}
        if "error" in row[BASELINE]:
            return row
    seconds, settling = (0.1, 0.05) if section == "kernels" else (0.35, _SETTLING_SECONDS)
    for _ in range(race.rounds):
        for who in [who for who in row if "error" not in row[who]]:
            time.sleep(settling)
            try:
                row[who]["seconds"].append(running[who].call("measure", seconds))
            except ChildProcessError as error:
                row[who] = {"error": str(error)}
        if "error" in row[BASELINE]:
            return {BASELINE: row[BASELINE]}
    return _paired(row)


def workloads(race: Race, section: str, names: Sequence[str]) -> Rows:
    running: dict[str, Process] = {}
    with ExitStack() as stack:
        for name in names:
            yield name, _race_one(race, section, name, running, stack)
            if section != "kernels":  # A model's memory and compile time need a fresh process.
                stack.close()


def starts(race: Race, names: Sequence[str]) -> Rows:
    """Whole processes, from their start to their exit. Only the first of each is not warm."""

    def seconds(who: str, code: str, cache: str) -> float:
        start, variables = time.perf_counter(), os.environ | {"OPWEAVE_CACHE_DIR": cache}
        subprocess.run([*race.python(who), "-c", code], check=True, cwd=ROOT, env=variables)
        return time.perf_counter() - start

    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            sides = (BASELINE, "eager")
            times = [
                [seconds(who, STARTS[name], cache) for who in sides]
                for _ in range(min(race.rounds, 3) + 1)
            ]
        columns = zip(sides, zip(*times, strict=True), strict=True)
        yield name, _paired({who: {"first_seconds": x[0], "seconds": x[1:]} for who, x in columns})


def scaling(race: Race) -> Rows:
    command = [*OURS, "--nproc", "2", "-m", "benchmarks.scaling", "--json"]
    printed = subprocess.check_output([*command, f"--rounds={4 * race.rounds}"], cwd=ROOT)
    for name, (baseline, seconds) in json.loads(printed).items():
        yield name, {"eager": {"baseline": baseline, "seconds": seconds}}
