"""`explain`: what `compile` makes of a call."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from opweave.capture.errors import Location
from opweave.capture.program import Program
from opweave.capture.segments import Segment, Settings
from opweave.compiler import pages, registry
from opweave.compiler.modules import OptimizedModule
from opweave.fx import GraphModule

_GUARDS_SHOWN = 12


class GraphBreak(NamedTuple):
    reason: str
    location: Location
    source: str


class Part(NamedTuple):
    """One graph, with the conditions for using it and the kernels that run it."""

    graph: GraphModule
    guards: list[str]
    kernels: list[str]
    end: GraphBreak | None = None

    @property
    def operators(self) -> int:
        return sum(node.op.startswith("call_") for node in self.graph.graph.nodes)

    @property
    def lines(self) -> str:
        """Where its first and last operators were called."""
        calls = [node for node in self.graph.graph.nodes if node.op.startswith("call_")]
        ends = (node.meta["location"] for node in (calls[0], calls[-1]))
        return " to ".join(dict.fromkeys(f"{Path(at.filename).name}:{at.line}" for at in ends))


def _table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [head, *([" ".join(str(cell).split()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@dataclass
class Explanation:
    """Print it for a table, or `save` it as a page with the graphs drawn."""

    title: str
    result: Any
    parts: list[Part]
    break_reasons: list[GraphBreak]

    @property
    def graphs(self) -> list[GraphModule]:
        return [part.graph for part in self.parts]

    @property
    def graph_count(self) -> int:
        return len(self.parts)

    @property
    def graph_break_count(self) -> int:
        return len(self.break_reasons)

    @property
    def op_count(self) -> int:
        return sum(part.operators for part in self.parts)

    @property
    def summary(self) -> str:
        counts = self.graph_count, self.graph_break_count, self.op_count
        nouns = "graph", "graph break", "operator"
        return ", ".join(
            f"{n} {noun}{'s' * (n != 1)}" for n, noun in zip(counts, nouns, strict=True)
        )

    def __str__(self) -> str:
        numbered = list(enumerate(self.parts, 1))
        guards: list[tuple[int, str]] = []
        for number, part in numbered:
            guards += [(number, each) for each in part.guards[:_GUARDS_SHOWN]]
            if (rest := len(part.guards) - _GUARDS_SHOWN) > 0:
                guards.append((number, f"... and {rest} more"))
        tables: dict[tuple[str, ...], Sequence[Sequence[Any]]] = {
            ("graph", "operators", "kernels", "guards", "lines"): [
                (n, p.operators, len(p.kernels), len(p.guards), p.lines) for n, p in numbered
            ],
            ("break at", "source", "reason"): [
                (f"{Path(at.filename).name}:{at.line}", source, reason)
                for reason, at, source in self.break_reasons
            ],
            ("graph", "calls", "kernel"): [
                (n, calls, name) for n, p in numbered for name, calls in Counter(p.kernels).items()
            ],
            ("graph", "guard"): guards,
        }
        shown = (_table(head, rows) for head, rows in tables.items() if rows)
        return "\n\n".join([f"{self.title}: {self.summary}", *shown])

    __repr__ = __str__

    def html(self) -> str:
        """One page that loads nothing else."""
        return pages.page(self.title, self.summary, self.parts, self.break_reasons)

    def _repr_html_(self) -> str:
        """For a notebook. The frame keeps the page's styles to itself."""
        style = "width: 100%; height: 40rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.html())}"></iframe>'

    def save(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(self.html(), encoding="utf-8")


def _graph_break(segment: Segment) -> GraphBreak | None:
    if (cause := segment.interruption) is None or (at := cause.location) is None:
        return None
    return GraphBreak(cause.reason, at, linecache.getline(at.filename, at.line).strip())


def _graph_breaks(segments: Sequence[Segment]) -> list[GraphBreak]:
    causes = [each for each in segments if each.interruption and not each.interruption.routine]
    # After a break, others that only follow from it say nothing new.
    listed = filter(None, map(_graph_break, causes or segments))
    return list({each.location: each for each in reversed(list(listed))}.values())[::-1]


def explain(
    fn: Callable[..., Any], *, backend: Any = "inductor", dynamic: bool | None = None
) -> Callable[..., Explanation]:
    """A function that calls `fn` once, compiled afresh, and describes the graphs that this took."""
    if not callable(fn):
        raise TypeError(f"explain needs a function or a module, not {type(fn).__name__}")
    function = fn._orig_mod if isinstance(fn, OptimizedModule) else fn
    settings = Settings(registry.lookup_backend(backend), False, dynamic)

    def run(*args: Any, **kwargs: Any) -> Explanation:
        result = (program := Program(settings))(function, args, kwargs)
        parts = [
            Part(
                each.module,
                each.check.conditions,
                [*map(str, getattr(each.graph, "kernels", ()))],
                _graph_break(each),
            )
            for each in program.segments
            if each.module is not None
        ]
        title = getattr(function, "__qualname__", type(function).__name__)
        return Explanation(title, result, parts, _graph_breaks(program.segments))

    return run
