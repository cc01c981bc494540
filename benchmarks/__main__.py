"""Time opweave beside its peers, save the results, and rewrite the manual's tables and chart."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import limits, racing, report
from benchmarks.catalog import BASELINE, CONTENDERS, SECTIONS, STARTS
from benchmarks.results import Results, speed
from opweave import get_num_threads, native

WORKLOADS = {**SECTIONS, "startup": STARTS, "scaling": {"scaling": None}}
# For opweave, ATen and Inductor, oneDNN in PyTorch and OpenVINO, and MKL.
HELD_TO_AVX2 = {
    "OPWEAVE_TARGET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
VERSIONS = """
from importlib.metadata import distributions
found = {each.name.lower(): each.version for each in distributions()}
names = [name for name in ("torch", "onnxruntime", "openvino", "transformers") if name in found]
print(", ".join(f"{name} {found[name]}" for name in names))
"""


def describe_machine(peer: str) -> dict[str, Any]:
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text() if details.exists() else "")
    return {
        "processor": model[1] if model else platform.machine(),
        "threads": get_num_threads(),
        "target": native.current_target().name,
        "peers": subprocess.check_output([peer, "-c", VERSIONS], text=True).strip(),
    }


def parse_options() -> argparse.Namespace:
    listing = "\n".join(f"{name}: {' '.join(names)}" for name, names in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="by default, all; `report` times nothing")
    add("--peer", metavar="PYTHON", help="one with PyTorch and the other peers")
    add("--only", nargs="+", metavar="NAME", help="the workloads whose names start like this")
    add("--who", nargs="+", choices=list(CONTENDERS), default=(), help="whom to time, with torch")
    add("--avx2", action="store_true", help="hold all to AVX2, and keep those results apart")
    add("--rounds", type=int, default=5)
    add("--trial", action="store_true", help="print the results, and save nothing")
    add("--cache", type=Path, default=racing.ROOT / ".bench_cache", help="for the peers' files")
    options = parser.parse_args()
    if unknown := {*options.sections} - {*WORKLOADS, "report"}:
        parser.error(f"no section {unknown.pop()!r}: choose from {', '.join(WORKLOADS)}")
    options.plan = {
        section: [name for name in names if name.startswith(tuple(options.only or [""]))]
        for section, names in WORKLOADS.items()
        if section in (options.sections or WORKLOADS)
    }
    if options.plan and not any(options.plan.values()):
        parser.error("--only matches no workload of these sections")
    if options.plan and (options.rounds < 1 or not shutil.which(options.peer or "")):
        parser.error("timing needs a Python as --peer, and at least one round")
    return options


def measure(options: argparse.Namespace, results: Results) -> bool:
    """Run what was asked for, and tell whether opweave got through all of it."""
    machine, is_fine = describe_machine(options.peer), True
    folder = options.cache.resolve() / re.sub(r"\W+", "-", "{target} {peers}".format(**machine))
    folder.mkdir(parents=True, exist_ok=True)
    # ONNX Runtime has no switch to hold it back.
    excluded = ["onnxruntime"] * (options.avx2 and native.host_targets()[0] != "avx2")
    peer = os.path.abspath(shutil.which(options.peer) or options.peer)
    race = racing.Race(peer, folder, options.rounds, options.who, excluded)
    for section, names in options.plan.items():
        if not names:
            continue
        start, peaks = time.perf_counter(), {}
        if section in ("kernels", "generation"):
            peaks = {"flops": limits.flops_per_second(), "traffic": limits.bytes_per_second()}
            print(f"peak: {peaks['flops'] / 1e9:.0f} GFLOP/s, {peaks['traffic'] / 1e9:.1f} GB/s")
        if section in SECTIONS:
            rows = racing.workloads(race, section, names)
        else:
            rows = racing.starts(race, names) if section == "startup" else racing.scaling(race)
        for name, row in rows:
            results.add(section, machine, peaks, name, row)
            cells = (f"{who} {x.get('error') or f'{speed(x):.2f}'}" for who, x in row.items())
            print(f"{name}: {', '.join(cells)}", flush=True)
            failed = [who for who in row if "error" in row[who]]
            is_fine &= not any(CONTENDERS[who].is_ours or who == BASELINE for who in failed)
        print(f"\n{report.TABLES[section](results.sections[section])}")
        print(f"\n{section} took {time.perf_counter() - start:.0f} s\n", flush=True)
    return is_fine


def main() -> None:
    options = parse_options()
    if options.avx2:
        os.environ.update(HELD_TO_AVX2)
    folder = racing.ROOT / "benchmarks" / "results"
    usual, held = folder / "native.json", folder / "avx2.json"
    path = None if options.trial else held if options.avx2 else usual
    is_fine = not options.plan or measure(options, Results(path))
    if not options.trial:
        report.publish(racing.ROOT, Results(usual), Results(held))
    sys.exit(0 if is_fine else "opweave, or the PyTorch that checks it, failed a workload")


if __name__ == "__main__":
    main()
