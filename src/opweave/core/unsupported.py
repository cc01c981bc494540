"""Names that libraries import unconditionally, for features that opweave lacks."""

from __future__ import annotations

from typing import Any, NoReturn

_DOC = "Unsupported."


def unsupported(name: str) -> Any:
    """A stand-in for the class or function `torch.<name>` that raises when it is called.

    It is a class, so that it also serves in annotations, in `isinstance` and as a base.
    """

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"opweave does not support torch.{name}")

    module, _, member = f"opweave.{name}".rpartition(".")
    return type(member, (), {"__new__": refuse, "__module__": module, "__doc__": _DOC})


def is_unsupported(value: object) -> bool:
    return isinstance(value, type) and value.__doc__ == _DOC
