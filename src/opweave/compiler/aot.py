"""Tracing a graph ahead of time, so that a backend sees only functional aten operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.fx import GraphModule

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


class Compiled:
    def __init__(self, gm: GraphModule) -> None:
        self.gm = gm
        self.kernels: list[str] = []

    def __call__(self, *args: Any) -> Any:
        return self.gm.forward(*args)


def aot_graph(gm: GraphModule, example_inputs: Sequence[Any], compile_inner: Backend) -> Compiled:
    """A callable like `gm`."""
    return Compiled(gm)
