"""Backends by name. A backend takes a `GraphModule` and example inputs, and gives a callable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opweave.compiler.aot import aot_graph
from opweave.compiler.backend import compile_graph
from opweave.fx import GraphModule

Backend = Callable[..., Callable[..., Any]]


def eager(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Run the graph's calls one by one, as Python would."""
    return gm.forward


def aot_eager(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Trace the graph into functional operators, and run those one by one."""
    return aot_graph(gm, example_inputs, eager)


BUILT_IN: dict[str, Backend] = {"inductor": compile_graph, "aot_eager": aot_eager, "eager": eager}
_backends = dict(BUILT_IN)
_tags: dict[str, frozenset[str]] = {}
_default: str | Backend = "inductor"


def register_backend(
    compiler_fn: Backend | None = None, name: str | None = None, tags: Sequence[str] = ()
) -> Any:
    """Give a backend a name, by default its own. Usable as a decorator."""
    if compiler_fn is None:
        return functools.partial(register_backend, name=name, tags=tags)
    if (name := name or compiler_fn.__name__) in _backends:
        raise AssertionError(f"there is already a backend named {name!r}")
    _backends[name], _tags[name] = compiler_fn, frozenset(tags)
    return compiler_fn


def list_backends(exclude_tags: Sequence[str] | None = ("debug", "experimental")) -> list[str]:
    """The names that `compile` accepts as its `backend`, but for those registered with a tag."""
    excluded = set(exclude_tags or ())
    return sorted(name for name in _backends if excluded.isdisjoint(_tags.get(name, ())))


def set_default_backend(backend: str | Backend | None) -> None:
    """Choose the backend of later calls of `compile` that name none. `None` is "inductor"."""
    global _default
    if backend is not None:
        lookup_backend(backend)
    _default = "inductor" if backend is None else backend


def get_default_backend() -> str | Backend:
    return _default


def lookup_backend(backend: str | Backend) -> Backend:
    if callable(backend):
        return backend
    if not isinstance(backend, str) or backend not in _backends:
        raise RuntimeError(f"Invalid backend: {backend!r} is not one of {list_backends(())}")
    return _backends[backend]
