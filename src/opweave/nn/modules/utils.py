"""Helpers that other libraries' layers import."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opweave.nn.base.layers import repeated

__all__ = ["consume_prefix_in_state_dict_if_present"]


def _ntuple(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:  # noqa: ARG001
    return partial(repeated, count=n)


_single, _pair, _triple, _quadruple = map(_ntuple, range(1, 5))


def _reverse_repeat_tuple(t: Any, n: int) -> tuple[Any, ...]:
    """`(a, b)` as `(b, b, a, a)` if `n` is 2, which is the order that `pad` takes."""
    return tuple(each for each in t[::-1] for _ in range(n))


def consume_prefix_in_state_dict_if_present(state_dict: dict[str, Any], prefix: str) -> None:
    """Take `prefix`, such as "module.", off the keys that have it, in place."""
    for key in [each for each in state_dict if each.startswith(prefix)]:
        state_dict[key.removeprefix(prefix)] = state_dict.pop(key)
    versions = getattr(state_dict, "_metadata", {})
    for path in [each for each in versions if each and f"{each}.".startswith(prefix)]:
        versions[path[len(prefix) :]] = versions.pop(path)
