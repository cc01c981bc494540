"""Run each library's cases under PyTorch and under opweave, and compare the results."""

from __future__ import annotations

import argparse
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools.libraries import cases
from tools.parity.comparison import worst_error

ROOT = Path(__file__).parents[2]
LIBRARIES = [each.name.removeprefix("with_") for each in pkgutil.iter_modules(cases.__path__)]
# Relative to the largest value of each result.
TOLERANCE, TRAINING_TOLERANCE = 1e-4, 1e-3


def record(command: list[str], library: str, only: list[str], file: Path) -> dict[str, Any]:
    arguments = ["-m", "tools.libraries.recording", library, str(file), *only]
    done = subprocess.run([*command, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} did not run under {' '.join(command)}:\n{done.stderr[-3000:]}")
    return pickle.loads(file.read_bytes())


def verdict(case: str, ours: Any, theirs: Any) -> tuple[str, str]:
    """A result is a dictionary of arrays, or the text of a traceback."""
    if isinstance(ours, str):
        return "FAILS", f"\n{ours}"
    if isinstance(theirs, str):
        return "not compared", f"under PyTorch: {theirs.splitlines()[-1][:100]}"
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        return "DISAGREES", f"only one side has {unmatched[0]}"
    errors = [worst_error({name: ours[name]}, {name: theirs[name]}) for name in theirs]
    tolerance = TRAINING_TOLERANCE if case.startswith("train") else TOLERANCE
    if wrong := [words for error, words in errors if error > tolerance]:
        return "DISAGREES", "; ".join(wrong[:10])
    error, words = max(errors)
    return "agrees", words if error else "exactly"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.libraries", description=__doc__)
    parser.add_argument("--peer", required=True, help="a Python with PyTorch and the libraries")
    parser.add_argument("--peer-path", type=Path, help="a folder of packages to add to the peer")
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--cases", nargs="+", default=[], help="run these and no others")
    parser.add_argument("--cache", type=Path, help="a folder that keeps PyTorch's results")
    options = parser.parse_args()
    statuses, peer = [], [options.peer]
    if options.peer_path:
        peer[:0] = "env", f"PYTHONPATH={options.peer_path.resolve()}"
    with tempfile.TemporaryDirectory() as scratch:
        for library in options.only:
            kept = (options.cache or Path(scratch)).resolve() / "-".join([library, *options.cases])
            kept.parent.mkdir(parents=True, exist_ok=True)
            if not kept.exists():
                record(peer, library, options.cases, kept)
            theirs = pickle.loads(kept.read_bytes())
            command = [sys.executable, "-m", "opweave", "run"]
            for case, ours in record(command, library, options.cases, Path(scratch, "x")).items():
                status, words = verdict(case, ours, theirs[case])
                statuses.append(status)
                print(f"{library:22}{case:28}{status:13}{words}", flush=True)
    print(f"{statuses.count('agrees')} of {len(statuses)} cases agree.")
    return any(map(str.isupper, statuses))


if __name__ == "__main__":
    sys.exit(main())
