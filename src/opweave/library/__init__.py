"""Custom operators. Libraries may declare them on import, but calling one raises."""

from typing import Any

from opweave.core.unsupported import unsupported


def custom_op(name: str, fn: Any = None, /, **options: Any) -> Any:
    operator = unsupported("library.custom_op")
    return operator if fn is not None else lambda _: operator


def register_fake(op: Any, func: Any = None, /, **options: Any) -> Any:
    return func if func is not None else lambda rule: rule


def register_autograd(op: Any, backward: Any, /, **options: Any) -> None:
    """Accept a gradient, which is never needed because the operator can't be called."""
