"""A graph as SVG: its operators in one column, in the order of the program.

An arrow joins neighbours. A value that is used further down runs along a rail on the left, so
no edge passes behind a box, however deep the model is. All text goes through `escape`.
"""

from __future__ import annotations

import linecache
from html import escape
from pathlib import Path
from typing import Any

from opweave.core.tensor import Tensor
from opweave.fx import Graph, Node
from opweave.fx.naming import name_for

_WIDTH, _HEIGHT, _ROW, _MARGIN = 232, 36, 50, 8
_RAIL, _WIDEST_RAILS, _NOTES = 12, 144, 440
_LETTERS, _NOTE_LETTERS = 30, 64
_COLOURS = 6


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, tuple | list):
        return ", ".join(map(_described, value))
    return "" if value is None else str(value)


def _name(node: Node) -> str:
    return str(
        node.meta.get("source", node.name) if node.op == "placeholder" else name_for(node.target)
    )


def _cut_end(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"


def _cut_start(text: str, letters: int) -> str:
    return text if len(text) <= letters else "…" + text[1 - letters :]


def _is_weight(node: Node) -> bool:
    return node.op == "get_attr" or bool(node.meta.get("static"))


def _rows(graph: Graph) -> dict[Node, int]:
    """The nodes that get a box. An input comes just before its first use."""
    rows: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op != "placeholder" and not _is_weight(node):
            for each in (*node.all_input_nodes, node):
                if not _is_weight(each):
                    rows.setdefault(each, len(rows))
    return rows


def _rails(rows: dict[Node, int]) -> dict[Node, int]:
    """For each value that must pass a box, a rail that is free. Short ones lie nearest."""
    ends = {node: max((rows[user] for user in node.users), default=0) for node in rows}
    taken: list[int] = []  # for each rail, a bit for each row that it leads down to
    rails: dict[Node, int] = {}
    for node in sorted(rows, key=lambda each: ends[each] - rows[each]):
        if ends[node] > rows[node] + 1:
            span = (2 << ends[node]) - (2 << rows[node])
            rail = next((n for n, used in enumerate(taken) if not used & span), len(taken))
            taken += [0] * (rail == len(taken))
            taken[rail] |= span
            rails[node] = rail
    return rails


def _weights(node: Node) -> str:
    """Such as `layer.0.weight, bias`."""
    first, *others = [_name(each) for each in node.all_input_nodes if _is_weight(each)] or [""]
    owner = first[: first.rfind(".") + 1]
    return ", ".join([first, *(each.removeprefix(owner) for each in others)])


def _source(node: Node) -> str:
    if not node.op.startswith("call_") or (at := node.meta.get("location")) is None:
        return ""
    return f"{Path(at.filename).name}:{at.line}  {linecache.getline(at.filename, at.line).strip()}"


def _box(node: Node, left: int, top: int, source: str) -> str:
    value, middle, right = _described(node.meta.get("val")), left + _WIDTH // 2, left + _WIDTH + 12
    details = "\n".join(
        [f"{_name(node)}: {value}", _weights(node), node.meta.get("stack_trace") or ""]
    )
    cut = _cut_start if node.op == "placeholder" else _cut_end
    texts = (
        ("name", middle, 15, cut(_name(node), _LETTERS)),
        ("value", middle, 29, _cut_end(value, _LETTERS + 3)),
        ("weights", right, 15, _cut_start(_weights(node), _NOTE_LETTERS)),
        ("source", right, 29, _cut_end(source, _NOTE_LETTERS)),
    )
    return (
        f'<g class="{node.op.partition("_")[0]}"><title>{escape(details)}</title>'
        f'<rect x="{left}" y="{top}" width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        + "".join(
            f'<text class="{kind}" x="{x}" y="{top + y}">{escape(text)}</text>'
            for kind, x, y, text in texts
            if text
        )
        + "</g>"
    )


def drawing(graph: Graph) -> str:
    rows = _rows(graph)
    rails = _rails(rows)
    count = max(rails.values(), default=-1) + 1
    step = min(_RAIL, _WIDEST_RAILS / (count or 1))
    left = _MARGIN + round(step * count) + _RAIL
    tops = {node: _MARGIN + row * _ROW for node, row in rows.items()}
    shapes, latest = [], ""
    for node, top in tops.items():
        if any(rows[user] == rows[node] + 1 for user in node.users):
            arrow = f"M{left + _WIDTH // 2} {top + _HEIGHT}v{_ROW - _HEIGHT}m-4 -5l4 5l4 -5"
            shapes.append(f'<path d="{arrow}"/>')
        if node in rails:
            x = round(left - _RAIL - step * rails[node], 1)
            stops = sorted(tops[user] + 10 for user in node.users if rows[user] > rows[node] + 1)
            line = f"M{left} {top + _HEIGHT - 10}H{x + 5}q-5 0 -5 5V{stops[-1] - 5}"
            line += "".join(f"M{x} {y - 5}q0 5 5 5H{left}m-5 -4l5 4l-5 4" for y in stops)
            shapes.append(f'<path class="rail{rails[node] % _COLOURS}" d="{line}"/>')
        source = _source(node)
        shapes.append(_box(node, left, top, "" if source == latest else source))
        latest = source or latest
    width, height = left + _WIDTH + _NOTES, len(rows) * _ROW + 2 * _MARGIN - (_ROW - _HEIGHT)
    head = f'<svg width="{width}" height="{height}" role="img" aria-label="The graph">'
    return f"{head}{''.join(shapes)}</svg>"
