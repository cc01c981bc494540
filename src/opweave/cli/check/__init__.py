"""`opweave check`: the PyTorch names that a project uses and opweave lacks.

The project's code is parsed and never run.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from opweave.cli.check import sources
from opweave.cli.check.names import find_gap
from opweave.cli.check.uses import find_uses
from opweave.compat.alias import as_torch


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def check(options: argparse.Namespace) -> None:
    """Exit with 1 if a name is lacking, and otherwise with 2 if something could not be read."""
    as_torch()
    unread, files, needed, guarded = [], 0, set[str](), set[str]()

    def skip(path: Path | str, reason: object) -> None:
        unread.append(path)
        print(_printable(f"opweave check: cannot read {path}: {reason}"), file=sys.stderr)

    for path in sources.find_files(options.paths, skip):
        try:
            source = sources.read(path, skip)
        except sources.ERRORS as error:
            skip(path, sources.describe(error))
            continue
        files += 1
        findings = {
            (use.line, gap, use.guarded): None
            for use in sorted(find_uses(source.tree))
            if (gap := find_gap(use.name)) and all(map(find_gap, use.alternatives))
        }
        for line, gap, is_guarded in findings:
            (guarded if is_guarded else needed).add(gap.name)
            note = " (guarded)" if is_guarded else ""
            print(_printable(f"{path}:{source.place(line)}: {gap.name} {gap.problem}{note}"))

    summary = f"lacks {_count(len(needed), 'name')}" if needed else "has every name needed"
    if optional := guarded - needed:
        summary += f", and lacks {len(optional)} used only behind a guard"
    if unread:
        summary += ", in what could be read"
    print(f"Checked {_count(files, 'file')}: opweave {summary}.")
    if needed or unread:
        sys.exit(1 if needed else 2)
