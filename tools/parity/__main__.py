"""Record every architecture under PyTorch, replay it under opweave, and write docs/parity.md."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tools.parity import report
from tools.parity.isolation import load

ROOT = Path(__file__).parents[2]
_VERSIONS = "from importlib.metadata import version as v; print(v('torch'), v('transformers'))"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.parity", description=__doc__)
    parser.add_argument("--peer", required=True, help="a Python that has PyTorch and transformers")
    parser.add_argument("--python", default=sys.executable, help="a Python that has opweave")
    parser.add_argument("--cache", type=Path, default=ROOT / ".parity_cache")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", metavar="MODEL_TYPE", help="run these and no others")
    choice.add_argument("--failures", action="store_true", help="keep what agreed last time")
    options = parser.parse_args()

    peer = subprocess.check_output([options.peer, "-c", _VERSIONS], text=True)
    torch_version, transformers_version = peer.split()
    if transformers_version != (ours := version("transformers")):
        parser.error(f"the peer has transformers {transformers_version}, but this side has {ours}")
    folder = options.cache.resolve() / f"{torch_version}-{transformers_version}"
    records, verdicts = folder / "records", folder / "verdicts"

    def sweep(*command: object) -> None:
        offline = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        only = ["--only", *options.only] if options.only else []
        subprocess.run([*map(str, command), *only], cwd=ROOT, env=offline, check=True)

    side = ("-m", "tools.parity.sweep", records)
    again = ["disagrees", "fails", "unbuilt", *([] if options.failures else ["agrees"])]
    sweep(options.peer, *side)
    sweep(options.python, "-m", "opweave", "run", *side, "--verdicts", verdicts, "--again", *again)

    results = {path.name: load(path) for path in sorted(verdicts.glob("*")) if not path.suffix}
    if not options.only:
        page = report.page(results, torch_version.partition("+")[0], transformers_version)
        (ROOT / "docs" / "parity.md").write_text(page)
    # Over hundreds of random models a few differ by rounding alone, and the page lists those.
    statuses = [results[name]["status"] for name in options.only or results]
    allowed = 0 if options.only else statuses.count("agrees") // 50
    return "fails" in statuses or statuses.count("disagrees") > allowed


if __name__ == "__main__":
    sys.exit(main())
