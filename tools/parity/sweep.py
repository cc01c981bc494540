"""One side of the sweep. Under PyTorch it records, and under `opweave run` it replays."""

from __future__ import annotations

import argparse
import functools
import gc
import time
import warnings
from pathlib import Path

import torch
import transformers

from tools.parity import recording, replaying, running
from tools.parity.isolation import load, run_isolated

# Running these before forking loads what nearly every model needs.
_WARM_UP = ("llama", "bert")


def _wanted(names: list[str], folder: Path, options: argparse.Namespace) -> list[str]:
    if options.only:
        return [name for name in options.only if name in names]
    return [
        name
        for name in names
        if not (folder / name).exists() or load(folder / name)["status"] in options.again
    ]


def _report(name: str, path: Path, start: float) -> None:
    result = load(path)
    seconds = time.perf_counter() - start
    print(f"{name:32} {seconds:5.1f} s  {result['status']}  {result.get('reason', '')}", flush=True)


def record(records: Path, options: argparse.Namespace) -> None:
    for name in _WARM_UP:
        recording.record(name)
    gc.freeze()
    for name in _wanted(recording.architectures(), records, options):
        start = time.perf_counter()
        run_isolated(functools.partial(recording.record, name), records / name, "unbuilt")
        _report(name, records / name, start)


def replay(records: Path, verdicts: Path, options: argparse.Namespace) -> None:
    for name in _WARM_UP:
        if (records / name).exists():
            replaying.replay(name, load(records / name))
    gc.freeze()
    names = [name for name in recording.architectures() if (records / name).exists()]
    for name in _wanted(names, verdicts, options):

        def job(name: str = name) -> dict[str, object]:
            found = load(records / name)
            return found if found["status"] == "unbuilt" else replaying.replay(name, found)

        start = time.perf_counter()
        run_isolated(job, verdicts / name, "fails")
        _report(name, verdicts / name, start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path)
    parser.add_argument("--verdicts", type=Path, help="replay, and keep the verdicts here")
    parser.add_argument("--only", nargs="*", default=[])
    parser.add_argument("--again", nargs="*", default=[], help="the statuses to run again")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    running.settle_ties()
    (options.verdicts or options.records).mkdir(parents=True, exist_ok=True)
    if options.verdicts:
        replay(options.records, options.verdicts, options)
    else:
        record(options.records, options)


if __name__ == "__main__":
    main()
