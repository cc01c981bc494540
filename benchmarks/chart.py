"""The speeds of whole models as an SVG bar chart."""

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

from benchmarks.catalog import BASELINE, CONTENDERS
from benchmarks.results import Section, mean_speeds, speeds

_COLOURS = {
    **{"inductor": "#c9ccd1", "onnxruntime": "#9aa0a8", "openvino": "#666d76"},
    **{"eager": "#7db9f0", "compiled": "#0b62c4", "int8": "#e8872b"},
}
_WIDTH, _LEFT, _RIGHT, _LEGEND = 960, 44, 12, 60
_PANEL, _PLOT, _BAR = 262, 190, 17

# The speeds of the contenders, for each label.
Groups = dict[str, dict[str, float]]


def _text(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="{colour}"/>'


def _panel(title: str, groups: Groups, left: float, right: float, top: float) -> Iterator[str]:
    highest = math.ceil(max(x for group in groups.values() for x in (1, *group.values())) + 0.1)
    floor, unit, room = top + 30 + _PLOT, _PLOT / highest, (right - left) / len(groups)
    yield _text(left, top + 14, title, 'font-weight="bold" font-size="14"')
    for tick in range(0, highest + 1, math.ceil(highest / 8)):
        yield _box(left, floor - tick * unit, right - left, 1, "#e4e6e9")
        yield _text(left - 6, floor - tick * unit + 4, f"{tick}\u00d7", 'text-anchor="end"')
    for position, (label, group) in enumerate(groups.items()):
        bars = [(who, group[who]) for who in _COLOURS if who in group]
        middle, width = (
            left + (position + 0.5) * room,
            min(2 * _BAR, 0.86 * room / max(len(bars), 1)),
        )
        for index, (who, value) in enumerate(bars):
            x, y = middle + (index - len(bars) / 2) * width, floor - value * unit
            yield _box(x + 0.5, y, width - 1, value * unit, _COLOURS[who])
            clear = min(y, floor - unit) if y < floor - unit + 14 else y  # of PyTorch's line
            style = 'text-anchor="middle" font-size="10"'
            yield _text(x + width / 2, clear - 4, f"{value:.1f}", style)
        yield _text(middle, floor + 17, label, 'text-anchor="middle" font-size="11"')
    yield _box(left, floor - unit, right - left, 1, "#d1342f")


def chart(sections: dict[str, Section]) -> str:
    groups = {
        title: {name: speeds(row) for name, row in section["rows"].items()}
        for title, section in sections.items()
    }
    if len(groups.get("models", ())) > 1:
        groups["models"]["geometric mean"] = mean_speeds(sections["models"])
    titles = {"models": "Inference", "training": "A training step", "generation": "Generation"}
    lines = [[x for x in line if x in groups] for line in (["models"], ["training", "generation"])]
    parts, top = [], _LEGEND
    for line in filter(None, lines):
        for column, name in enumerate(line):
            start, width = column * _WIDTH / len(line), _WIDTH / len(line)
            parts += _panel(titles[name], groups[name], start + _LEFT, start + width - _RIGHT, top)
        top += _PANEL
    heading = "Speed relative to eager PyTorch: higher is faster"
    parts.append(_text(_LEFT, 22, heading, 'font-weight="bold" font-size="16"'))
    present = {who for panel in groups.values() for group in panel.values() for who in group}
    x = _LEFT
    for who in [BASELINE, *(each for each in _COLOURS if each in present)]:
        mark = (42, 1, "#d1342f") if who == BASELINE else (36, 12, _COLOURS[who])
        parts += _box(x, mark[0], 12, *mark[1:]), _text(x + 17, 46, CONTENDERS[who].title, "")
        x += 42 + 7 * len(CONTENDERS[who].title)
    size = f'width="{_WIDTH}" height="{top}" viewBox="0 0 {_WIDTH} {top}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, _box(0, 0, _WIDTH, top, "#ffffff"), *parts, "</svg>\n"])
