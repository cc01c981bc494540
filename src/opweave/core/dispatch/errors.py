"""Errors that say which operator was called, and with what."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opweave.core.tensor import Tensor


def name_operator(error: Exception, name: str) -> None:
    """Put the operator's name before the message of an error that opweave raised.

    Each enclosing call does this in turn, so the name that stays is the one the user wrote.
    Errors from users' kernels, modes and hooks keep their text. A lack of memory is raised as
    a `RuntimeError`, which is what programs catch.
    """
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    module = trace.tb_frame.f_globals.get("__name__", "") if trace else ""
    if module.partition(".")[0] not in ("opweave", "numpy"):
        return
    if isinstance(error, MemoryError):
        raise RuntimeError(f"can't allocate memory: {error}") from error
    if [*map(type, error.args)] == [str]:
        plain = vars(error).setdefault("_plain_message", error.args[0])
        error.args = (f"{name}(): {plain}",)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return "Tensor"
    if isinstance(value, list | tuple):
        kinds = dict.fromkeys(type(item).__name__ for item in value)
        return f"{type(value).__name__} of {' and '.join(kinds) or 'nothing'}"
    return "None" if value is None else type(value).__name__


def mismatch_message(
    name: str, schemas: Iterable[object], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str:
    given = [*map(_describe, args), *(f"{key}={_describe(value)}" for key, value in kwargs.items())]
    expected = "".join(f"\n * {schema}" for schema in schemas)
    return (
        f"{name}() received an invalid combination of arguments: got ({', '.join(given)}), "
        f"but expected one of:{expected}"
    )
