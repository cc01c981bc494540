"""`compile`: the way in to capture and the backends."""

from __future__ import annotations

import functools
from typing import Any

from opweave.compiler.modules import OptimizedModule
from opweave.nn.modules.module import Module


def compile(
    model: Any = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """A function or module that gives the results of `model`. Nothing is captured yet."""
    if model is None:
        return functools.partial(compile, backend=backend)
    if not callable(model):
        raise RuntimeError(f"compile needs a function or a module, not {type(model).__name__}")
    return OptimizedModule(model, _forwarding) if isinstance(model, Module) else model


def _forwarding(module: Module) -> Any:
    return module.__call__


def reset() -> None:
    """Forget all compiled code."""
