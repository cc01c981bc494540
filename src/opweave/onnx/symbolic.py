"""What libraries call on import to give their operators symbolic functions."""

from collections.abc import Callable
from typing import Any


def register_custom_op_symbolic(
    symbolic_name: str,
    symbolic_fn: Callable[..., Any],  # noqa: ARG001
    opset_version: int,  # noqa: ARG001
) -> None:
    """Accept a rule for a library's own operator. Exporting it still needs `register_lowering`."""
    if symbolic_name.partition("::")[0] in ("", "aten", "prim"):
        raise NotImplementedError(
            f"opweave takes no symbolic function for a built-in operator: for {symbolic_name}, "
            "use opweave.onnx.register_lowering"
        )
