"""Bugs in `compile` itself, as opposed to what it declines to do."""

from __future__ import annotations

import traceback
import warnings

from opweave.capture.errors import is_interrupt


class CompilerFaultWarning(RuntimeWarning):
    """`compile` failed for a reason of its own, so the code runs eagerly."""


def report_fault(error: Exception) -> str:
    """Warn of an error that was caught, and describe it. The caller goes on eagerly."""
    if isinstance(error, CompilerFaultWarning):
        raise error  # a filter has made an error of an earlier report
    if is_interrupt(error):
        raise error
    place = traceback.extract_tb(error.__traceback__)[-1]
    fault = f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
    message = f"a bug in opweave's compiler makes this code run eagerly: {fault}"
    warnings.warn(message, CompilerFaultWarning, stacklevel=2)
    return fault
