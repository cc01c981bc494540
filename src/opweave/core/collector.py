"""Holding Python's cycle collector off while a trace or a compiler makes its many small objects."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator

from opweave._interrupts import scope

_pauses: set[object] = set()


def _resume_in_child() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)


@scope
def collector_paused() -> Iterator[None]:
    """Full collections would walk every loaded library, several times over, and find little."""
    if not gc.isenabled():
        yield
        return
    _pauses.add(token := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(token)
