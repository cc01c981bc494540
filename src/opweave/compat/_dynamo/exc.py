"""The errors of `compile`."""

from opweave.capture.errors import (
    BackendCompilerFailed,
    FailOnRecompileLimitHit,
    RecompileError,
    Unsupported,
)

__all__ = ["BackendCompilerFailed", "FailOnRecompileLimitHit", "RecompileError", "Unsupported"]
