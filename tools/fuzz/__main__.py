"""Run a fuzzer with every native load and store checked. Start it in the repository's root."""

from __future__ import annotations

import argparse
import os
import sys

from tools.fuzz import supervision
from tools.fuzz.checkpoints import CheckpointFuzzer
from tools.fuzz.operators import OperatorFuzzer, ProgramFuzzer

FUZZERS = {"operators": OperatorFuzzer, "programs": ProgramFuzzer, "checkpoints": CheckpointFuzzer}
_CASES_PER_PROCESS = 10_000  # compiled kernels stay loaded, and count against the memory limit


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
    parser.add_argument("fuzzer", choices=FUZZERS)
    parser.add_argument("--cases", type=int, default=100_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", type=int, metavar="N", help="run one case in this process")
    options = parser.parse_args()
    os.environ["OPWEAVE_CHECK_BOUNDS"] = "1"
    fuzzer = FUZZERS[options.fuzzer](options.seed)
    if options.replay is not None:
        supervision.limit_memory()
        case = fuzzer.case(options.replay)
        print(case.describe(), flush=True)
        print("accepted" if case.run() else "refused")
        return 0
    progress, count, stop = supervision.new_progress(), 0, options.first + options.cases
    for start in range(options.first, stop, _CASES_PER_PROCESS):
        numbers = range(start, min(start + _CASES_PER_PROCESS, stop))
        for fault in supervision.faults_in(fuzzer, numbers, progress):
            count += 1
            print(f"case {fault.number}: {fault.symptom}\n  {fault.place}", flush=True)
            print(f"  {fuzzer.case(fault.number).describe()}", flush=True)
    print(f"{options.cases} cases, {progress.accepted} accepted, {count} faults")
    return 1 if count else 0


if __name__ == "__main__":
    sys.exit(main())
