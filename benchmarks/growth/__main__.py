"""Runs operators and the compiler at one and ten times the size, and flags what grows too fast.

python -m benchmarks.growth                       # everything
python -m benchmarks.growth compiler/ cdist       # the checks whose names contain one of these
"""

import argparse
import sys
import warnings

import opweave as torch
from benchmarks.growth import compiler, operators


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--dtype", help="for operators, in place of the first that each has")
    parser.add_argument("--size", type=int, default=20, help="of the compiler's smaller programs")
    parser.add_argument("--verbose", action="store_true", help="name what is not flagged too")
    options = parser.parse_args()
    dtype = options.dtype and getattr(torch, options.dtype)
    checks = operators.checks(dtype) | compiler.checks(options.size)
    chosen = [name for name in checks if any(part in name for part in options.names)]
    if not chosen:
        parser.error("no check has such a name")
    torch.set_num_threads(1)  # A waiting thread spins, which would count as CPU time.
    warnings.simplefilter("ignore")
    flagged = skipped = 0
    for name in chosen:
        found = checks[name]()
        reason = operators.EXPLAINED.get(name.removeprefix("operators/"))
        flagged, skipped = flagged + bool(found and not reason), skipped + (found is None)
        for line in found or ["can't be stretched" if found is None else "ok"] * options.verbose:
            print(f"{name}: {line}" + f" (known: {reason})" * bool(found and reason), flush=True)
    print(f"{flagged} of {len(chosen)} are flagged, and {skipped} can't be stretched")
    return int(flagged > 0)


if __name__ == "__main__":
    sys.exit(main())
