"""Results as Markdown, written between the marks in the manual and the README."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.catalog import BASELINE, CONTENDERS
from benchmarks.chart import chart
from benchmarks.results import (
    Entry,
    Results,
    Section,
    best_peer,
    contenders_in,
    mean_speeds,
    seconds,
    speed,
    speeds,
)

_PAGES = ("README.md", "docs/speed.md", "docs/distributed.md")
_MARKED = re.compile(r"(<!-- bench: (\w+) -->\n).*?(<!-- end -->)", re.S)
_ALT = "Speeds relative to eager PyTorch"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|---" + "|--:" * (len(titles) - 1) + "|"
    heading, *lines = (f"| {' | '.join(row)} |" for row in (titles, *rows))
    return "\n".join([heading, rule, *lines])


def _time(value: float) -> str:
    unit, size = next((u, s) for u, s in (("s", 1), ("ms", 1e-3), ("µs", 0)) if value >= s)
    amount = value / (size or 1e-6)
    return f"{amount:.{1 if amount < 100 else 0}f} {unit}"


def _ratio(value: float | None, is_ours: bool = True) -> str:
    """A speed, in bold where opweave loses."""
    if value is None:
        return ""
    return f"**{value:.2f}**" if is_ours and round(value, 2) < 1 else f"{value:.2f}"


def _cell(entry: Entry | None, show: Callable[[Entry], str]) -> str:
    return "" if entry is None else entry.get("error") or show(entry)


def _speed_cell(row: dict[str, Entry], who: str) -> str:
    if who == BASELINE:
        return _cell(row.get(who), lambda entry: _time(seconds(entry)))
    return _cell(row.get(who), lambda entry: _ratio(speed(entry), CONTENDERS[who].is_ours))


def _titles(contenders: Iterable[str]) -> list[str]:
    return [CONTENDERS[who].title for who in contenders]


def _lead(found: dict[str, float], best: float) -> str:
    return _ratio(found["compiled"] / best if "compiled" in found else None)


def _speeds(section: Section) -> str:
    shown, means = contenders_in(section), mean_speeds(section)
    rows = [
        [name, *(_speed_cell(row, who) for who in shown), _lead(speeds(row), best_peer(row))]
        for name, row in section["rows"].items()
    ]
    averages = [_ratio(means.get(who), CONTENDERS[who].is_ours) for who in shown[1:]]
    rows.append(["geometric mean", "", *averages, _lead(means, means["best"])])
    return _table(["Workload", *_titles(shown), "Compiled, over the best peer"], rows)


def _share(entry: Entry, peaks: dict[str, float]) -> str:
    least = max(entry[key] / peak for key, peak in peaks.items())
    return f"{least / seconds(entry):.0%}" if least else ""


def _peaks(section: Section) -> str:
    flops, traffic = (section["peaks"][key] / 1e9 for key in ("flops", "traffic"))
    return f"Measured peaks: {flops:.0f} GFLOP/s, and {traffic:.1f} GB/s from memory."


def _kernels(section: Section) -> str:
    shown, peaks = contenders_in(section), section["peaks"]
    titles = [text for title in _titles(shown) for text in (title, "Of peak")]
    rows = [[name] for name in section["rows"]]
    for cells, row in zip(rows, section["rows"].values(), strict=True):
        for who in shown:
            cells += _speed_cell(row, who), _cell(row.get(who), lambda x: _share(x, peaks))
    return f"{_table(['Kernel', *titles], rows)}\n\n{_peaks(section)}"


def _generation(section: Section) -> str:
    columns: dict[str, Callable[[Entry], str]] = {
        "Tokens a second": lambda entry: f"{entry['tokens'] / seconds(entry):.0f}",
        "Speed": lambda entry: _ratio(speed(entry)),
        "Of memory bandwidth": lambda entry: _share(entry, section["peaks"]),
        "Perplexity": lambda entry: f"{entry['perplexity']:.2f}" if "perplexity" in entry else "",
    }
    rows = [
        [f"{name}, {CONTENDERS[who].title}", *(_cell(row[who], x) for x in columns.values())]
        for name, row in section["rows"].items()
        for who in CONTENDERS
        if who in row
    ]
    return f"{_table(['Model', *columns], rows)}\n\n{_peaks(section)}"


def _startup(section: Section) -> str:
    columns: dict[str, Callable[[Entry], str]] = {
        "opweave": lambda entry: _time(seconds(entry)),
        "Speed": lambda entry: _ratio(speed(entry)),
        "opweave, with no kernel cached": lambda entry: _time(entry["first_seconds"]),
    }
    rows = [
        [name, _speed_cell(row, BASELINE), *(show(row["eager"]) for show in columns.values())]
        for name, row in section["rows"].items()
    ]
    return _table(["Program", "PyTorch", *columns], rows)


def _scaling(section: Section) -> str:
    entries = {name: row["eager"] for name, row in section["rows"].items()}
    rows = [[name, _time(seconds(x)), _ratio(speed(x))] for name, x in entries.items()]
    return _table(["Training", "A step", "Samples a second, relative"], rows)


TABLES: dict[str, Callable[[Section], str]] = {
    **dict.fromkeys(("models", "training"), _speeds),
    **{"generation": _generation, "kernels": _kernels, "startup": _startup, "scaling": _scaling},
}


def _whole_models(results: Results) -> dict[str, Section]:
    names = ("models", "training", "generation")
    return {name: results.sections[name] for name in names if name in results.sections}


def _costs(results: Results, key: str, show: Callable[[float], str]) -> str:
    """A table of what is better when low. opweave is in bold where it costs more than its like."""
    rows = {
        f"{name}{'' if title == 'models' else f', {title}'}": row
        for title, section in _whole_models(results).items()
        for name, row in section["rows"].items()
    }
    shown, likes = contenders_in({"rows": rows}), {"eager": BASELINE, "compiled": "inductor"}

    def cell(row: dict[str, Entry], who: str) -> str:
        own, theirs = (row.get(each, {}).get(key) for each in (who, likes.get(who, "")))
        return "" if own is None else f"**{show(own)}**" if own > (theirs or own) else show(own)

    lines = [[name, *(cell(row, who) for who in shown)] for name, row in rows.items()]
    return _table(["Workload", *_titles(shown)], lines) if rows else ""


def _machine(sections: Iterable[Section]) -> str:
    form = "{processor}, {threads} threads, {target}; {peers}."
    return " ".join(dict.fromkeys(form.format(**each["machine"]) for each in sections))


def _summary(results: Results) -> str:
    """The geometric mean of each section of whole models."""
    means = {name: mean_speeds(section) for name, section in _whole_models(results).items()}
    shown = [who for who in CONTENDERS if who != BASELINE and any(who in x for x in means.values())]
    titles = {"models": "Inference", "training": "Training", "generation": "Generation"}
    rows = [
        [titles[name], *(_ratio(found.get(who), CONTENDERS[who].is_ours) for who in shown)]
        for name, found in means.items()
    ]
    return _table(["Speed, with eager PyTorch as 1", *_titles(shown)], rows) if rows else ""


def publish(root: Path, results: Results, held: Results) -> None:
    """Rewrite the marked parts of the pages. `held` has the results that were held to AVX2."""
    blocks = {
        name: f"{TABLES[name](section)}\n\n{_machine([section])}"
        for name, section in results.sections.items()
    }
    blocks["memory"] = _costs(results, "peak_bytes", lambda size: f"{size / 1e6:.0f} MB")
    blocks["first"] = _costs(results, "first_seconds", lambda time: f"{time:.2f} s")
    blocks["avx2"] = "\n\n".join(
        f"{TABLES[name](section)}\n\n{_machine([section])}"
        for name, section in held.sections.items()
    )
    if whole := _whole_models(results):
        (root / "docs" / "speed.svg").write_text(chart(whole), encoding="utf-8")
        blocks["chart"] = f"![{_ALT}](speed.svg)"
        parts = f"![{_ALT}](docs/speed.svg)", _summary(results), _machine(whole.values())
        blocks["summary"] = "\n\n".join(parts)

    def filled(found: re.Match[str]) -> str:
        return f"{found[1]}\n{blocks.get(found[2]) or 'Not measured.'}\n\n{found[3]}"

    for page in _PAGES:
        text = (root / page).read_text(encoding="utf-8")
        (root / page).write_text(_MARKED.sub(filled, text), encoding="utf-8")
