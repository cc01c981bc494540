"""Names that are safe to write in generated code."""

from __future__ import annotations

import builtins
import functools
import keyword
import re
from collections.abc import Iterable
from typing import Any

from opweave.core.dispatch.base import OperatorBase
from opweave.core.dispatch.namespaces import OpOverloadPacket

_RESERVED = frozenset({*keyword.kwlist, *dir(builtins), "self", "torch", "operator", "math"})


def is_plain_name(name: Any) -> bool:
    """Whether `name` means itself as an identifier. Python rewrites some non-ASCII ones."""
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier()
    return is_word and not keyword.iskeyword(name) and name != "__debug__"


@functools.lru_cache(1024)
def _identifier(wanted: str) -> tuple[str, str]:
    """An identifier that resembles `wanted`, and the same without a number at its end."""
    name = re.sub(r"[^0-9a-zA-Z_]+", "_", wanted) or "_unnamed"
    name = f"_{name}" if name[0].isdigit() else name
    return name, re.sub(r"(?<=.)_\d+$", "", name)


class Namespace:
    """Hands out distinct identifiers that resemble the names asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def create_name(self, wanted: str) -> str:
        name, stem = _identifier(wanted)
        while name in self._taken or name in _RESERVED:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def name_for(target: Any) -> str:
    """What to call the result of a target."""
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    name = name[2:-2] if name.startswith("__") and name.endswith("__") else name
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def qualified_name(target: Any) -> str:
    """The dotted name by which users know a function."""
    if isinstance(target, OperatorBase | OpOverloadPacket):
        is_higher_order = getattr(target, "namespace", None) == "higher_order"
        return f"torch.ops.{'higher_order.' * is_higher_order}{target}"
    module = getattr(target, "__module__", None) or "builtins"
    name = getattr(target, "__name__", type(target).__name__)
    if module.partition(".")[0] in ("opweave", "torch"):
        module = "torch.nn.functional" if ".nn.functional" in module else "torch"
    return f"{module.removeprefix('_')}.{name}".removeprefix("builtins.")
