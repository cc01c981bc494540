"""The HTML page of `explain`. All text goes through `escape`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from opweave.core.tensor import Tensor
from opweave.fx import Graph, Node
from opweave.fx.naming import name_for

_WIDTH, _HEIGHT, _COLUMN, _ROW, _MARGIN, _LETTERS = 184, 40, 208, 64, 12, 23
_STYLE = """
:root { color-scheme: light dark; --line: #8a94a3; --box: #8882; --call: #4a86e833 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
td, th { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0;
  border-bottom: 1px solid var(--box); overflow-wrap: anywhere }
code, pre, svg { font: 12px ui-monospace, monospace }
pre, .drawing { overflow: auto; max-height: 80vh; border: 1px solid var(--box); padding: .5rem }
summary { cursor: pointer; font-weight: 600; margin: .5rem 0 }
rect { fill: Canvas; stroke: var(--line) } rect + rect { fill: var(--box) }
.call rect + rect { fill: var(--call) } g:hover rect { stroke-width: 2 }
path { fill: none; stroke: var(--line) }
text { fill: currentColor; text-anchor: middle } text + text { opacity: .7; font-size: 11px }
"""


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, tuple | list):
        return ", ".join(map(_described, value))
    return "" if value is None else str(value)


def _layout(graph: Graph) -> dict[Node, tuple[int, int]]:
    """Each node's column and row: below all that it uses, and under the first of them if free."""
    rows: dict[Node, int] = {}
    for node in graph.nodes:
        rows[node] = 1 + max((rows[each] for each in node.all_input_nodes), default=-1)
    # A weight belongs beside its user, and not at the top.
    for node in reversed(graph.nodes):
        if not node.all_input_nodes and node.users:
            rows[node] = min(rows[each] for each in node.users) - 1
    places: dict[Node, tuple[int, int]] = {}
    taken: set[tuple[int, int]] = set()
    for node in sorted(rows, key=lambda each: (rows[each], not each.all_input_nodes)):
        column = min((places[each][0] for each in node.all_input_nodes), default=0)
        while (column, rows[node]) in taken:
            column += 1
        taken.add((column, rows[node]))
        places[node] = column, rows[node]
    return places


def _label(node: Node) -> str:
    if node.op == "placeholder":
        text = node.meta.get("source", node.name)
        return text if len(text) <= _LETTERS else "…" + text[1 - _LETTERS :]
    return _shortened(name_for(node.target))


def _shortened(text: str) -> str:
    return text if len(text) <= _LETTERS else text[: _LETTERS - 1] + "…"


def _drawing(graph: Graph) -> str:
    places = _layout(graph)
    corners = {n: (_MARGIN + c * _COLUMN, _MARGIN + r * _ROW) for n, (c, r) in places.items()}
    edges, boxes = [], []
    for node, (x, y) in corners.items():
        middle = x + _WIDTH // 2
        for used in node.all_input_nodes:
            start, top = corners[used][0] + _WIDTH // 2, corners[used][1] + _HEIGHT
            # An edge that skips rows swings out, so that boxes don't hide it.
            swing = _COLUMN * 2 // 3 if y - top > _ROW else 0
            bends = f"{start + swing} {top + 16} {middle + swing} {y - 16}"
            edges.append(f'<path d="M{start} {top} C{bends} {middle} {y}"/>')
        value = _described(node.meta.get("val"))
        details = f"{node.meta.get('source', node.name)}: {value}\n{node.meta['stack_trace']}"
        box = f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        boxes.append(
            f'<g class="{node.op.partition("_")[0]}"><title>{escape(details)}</title>{box}{box}'
            f'<text x="{middle}" y="{y + 17}">{escape(_label(node))}</text>'
            f'<text x="{middle}" y="{y + 32}">{escape(_shortened(value))}</text></g>'
        )
    width = max(x for x, _ in corners.values()) + _COLUMN + _MARGIN
    height = max(y for _, y in corners.values()) + _HEIGHT + _MARGIN
    head = f'<svg width="{width}" height="{height}" role="img" aria-label="The graph">'
    return f'<div class="drawing">{head}{"".join(edges + boxes)}</svg></div>'


def _section(title: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{escape(title)}</summary>{content}</details>"


def _listing(lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    return f"<pre>{escape(text)}</pre>"


def page(title: str, summary: str, parts: Sequence[Any], breaks: Sequence[Any]) -> str:
    body = [f"<h1>{escape(title)}</h1><p>{escape(summary)}</p>"]
    if breaks:
        body.append("<h2>Graph breaks</h2><table><tr><th>Where<th>Source<th>Reason")
        body += [
            f"<tr><td>{escape(str(at))}<td><code>{escape(source)}</code><td>{escape(reason)}"
            for reason, at, source in breaks
        ]
        body.append("</table>")
    for number, part in enumerate(parts, 1):
        body.append(f"<h2>Graph {number}</h2><p>{escape(part.lines)}</p>")
        body.append(_section(f"Operators ({part.operators})", _drawing(part.graph.graph), True))
        if part.kernels:
            body.append(_section(f"Kernels ({len(part.kernels)})", _listing(part.kernels), True))
        body.append(_section(f"Guards ({len(part.guards)})", _listing(part.guards)))
        body.append(_section("Code", _listing([part.graph.print_readable(False)])))
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
    )
    return "\n".join([head, *body, "</html>\n"])
