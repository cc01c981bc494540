"""The saved times, and the figures that follow from them."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.catalog import CONTENDERS

Entry = dict[str, Any]
# Has "machine", "peaks" and "rows", each of which has an entry for each contender.
Section = dict[str, Any]


class Results:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.sections: dict[str, Section] = {}
        if path and path.exists():
            self.sections = json.loads(path.read_text())

    def add(
        self,
        section: str,
        machine: dict[str, Any],
        peaks: dict[str, float],
        name: str,
        row: dict[str, Entry],
    ) -> None:
        """Save new entries. The section's others stay, unless they are from another machine."""
        if self.sections.get(section, {}).get("machine") != machine:
            self.sections[section] = {"machine": machine, "peaks": {}, "rows": {}}
        saved = self.sections[section]
        # The best that was ever seen, so that a slow measurement flatters no share.
        saved["peaks"] = {key: max(x, saved["peaks"].get(key, 0)) for key, x in peaks.items()}
        saved["rows"].setdefault(name, {}).update(row)
        if self.path:
            text = json.dumps(self.sections, indent=1)
            text = re.sub(r"\[[^][]*\]", lambda found: " ".join(found[0].split()), text)
            self.path.parent.mkdir(exist_ok=True)
            (draft := self.path.with_suffix(".new")).write_text(text + "\n")
            draft.replace(self.path)


def speed(entry: Entry) -> float:
    """The baseline's time over the contender's, as the median of the rounds."""
    pairs = zip(entry["baseline"], entry["seconds"], strict=True)
    return statistics.median(theirs / own for theirs, own in pairs)


def seconds(entry: Entry) -> float:
    return statistics.median(entry["seconds"])


def speeds(row: dict[str, Entry]) -> dict[str, float]:
    return {who: speed(entry) for who, entry in row.items() if "error" not in entry}


def contenders_in(section: Section) -> list[str]:
    return [who for who in CONTENDERS if any(who in row for row in section["rows"].values())]


def best_peer(row: dict[str, Entry]) -> float:
    return max((x for who, x in speeds(row).items() if not CONTENDERS[who].is_ours), default=1)


def mean_speeds(section: Section) -> dict[str, float]:
    """The geometric mean for each contender that ran every workload, and for the "best" peers."""
    rows = [speeds(row) | {"best": best_peer(row)} for row in section["rows"].values()]
    complete = [who for who in [*CONTENDERS, "best"] if all(who in row for row in rows)]
    return {who: statistics.geometric_mean(row[who] for row in rows) for who in complete}
