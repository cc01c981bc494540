"""The HTML page of `explain`. All text goes through `escape`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from opweave.compiler.drawing import drawing

_STYLE = """
:root { color-scheme: light dark; --line: #8a94a3; --box: #8882; --call: #4a86e833;
  --warning: #e8a03033 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h1 + p { margin-top: 0 }
h2 { margin: 2rem 0 .5rem; font-size: 1.25rem } h3 { margin: 0; font-size: 1rem }
small { font-weight: 400; opacity: .7 }
table { border-collapse: collapse; width: 100% }
td, th { text-align: left; vertical-align: baseline; padding: .25rem .8rem .25rem .3rem;
  border-bottom: 1px solid var(--box) }
code { overflow-wrap: anywhere } code, pre, svg { font: 12px ui-monospace, monospace }
pre, .drawing { overflow: auto; border: 1px solid var(--box); border-radius: 6px; padding: .5rem }
pre { max-height: 70vh } summary { cursor: pointer; font-weight: 600; margin: .5rem 0 }
.graph { display: grid; grid-template-columns: minmax(0, 1fr) 20rem; gap: 1.5rem }
.graph aside { position: sticky; top: 1rem; align-self: start; max-height: 95vh; overflow: auto }
.graph td:first-child { text-align: right; white-space: nowrap; width: 1% }
@media (max-width: 60rem) { .graph { display: block } .graph aside { position: static } }
.slow, .break { background: var(--warning) } .break { padding: .5rem .8rem; border-radius: 6px }
svg { display: block } rect { fill: var(--box); stroke: var(--line) }
.call rect { fill: var(--call) } g:hover rect, path:hover { stroke-width: 3 }
path { fill: none; stroke: var(--line); stroke-width: 1.5 }
.rail0 { stroke: #4a86e8 } .rail1 { stroke: #d9822b } .rail2 { stroke: #2fa37a }
.rail3 { stroke: #b56ad6 } .rail4 { stroke: #d9566c } .rail5 { stroke: #97912c }
text { fill: currentColor; white-space: pre } .name, .value { text-anchor: middle }
.value, .source, .weights { font-size: 11px } .value, .source { opacity: .7 }
"""


def _section(title: str, lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"


def _place(at: Any) -> str:
    return f'<span title="{escape(str(at))}">{escape(Path(at.filename).name)}:{at.line}</span>'


def _overview(parts: Sequence[Any], breaks: Sequence[Any]) -> Iterable[str]:
    if breaks:
        yield "<h2>Graph breaks</h2><table><tr><th>Where<th>Source<th>Reason"
        for reason, at, source in breaks:
            yield f"<tr><td>{_place(at)}<td><code>{escape(source)}</code><td>{escape(reason)}"
        yield "</table>"
    if len(parts) > 1:
        yield "<h2>Graphs</h2><table><tr><th>Graph<th>Lines<th>Operators<th>Kernels<th>Guards"
        for number, part in enumerate(parts, 1):
            yield f'<tr><td><a href="#graph{number}">Graph {number}</a><td>{escape(part.lines)}'
            yield f"<td>{part.operators}<td>{len(part.kernels)}<td>{len(part.guards)}"
        yield "</table>"


def _kernels(names: Sequence[str]) -> Iterable[str]:
    yield f"<h3>Kernels ({len(names)})</h3><table>"
    for name, count in Counter(names).items():
        style = ' class="slow"' if name.startswith(("python:", "eager:")) else ""
        yield f"<tr{style}><td>{count} &times;<td><code>{escape(name)}</code>"
    yield "</table>"


def _graph(number: int, part: Any) -> Iterable[str]:
    yield f'<h2 id="graph{number}">Graph {number} <small>{escape(part.lines)}</small></h2>'
    yield _section(f"Guards ({len(part.guards)})", part.guards)
    yield _section("Code", [part.graph.print_readable(False)])
    if len(set(part.kernels)) < len(part.kernels):
        yield _section("Kernels in order", part.kernels)
    yield f'<div class="graph"><div class="drawing">{drawing(part.graph.graph)}</div><aside>'
    yield from _kernels(part.kernels) if part.kernels else ()
    yield "</aside></div>"
    if part.end is not None:
        reason, at, source = part.end
        yield f'<p class="break">Break at {_place(at)}: {escape(reason)}<br>'
        yield f"<code>{escape(source)}</code></p>"


def page(title: str, summary: str, parts: Sequence[Any], breaks: Sequence[Any]) -> str:
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        f"<h1>{escape(title)}</h1><p>{escape(summary)}</p>",
        *_overview(parts, breaks),
        *(line for number, part in enumerate(parts, 1) for line in _graph(number, part)),
    ]
    return "\n".join([*lines, "</html>\n"])
