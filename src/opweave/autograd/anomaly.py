"""Anomaly detection: find the forward line whose gradient failed or became NaN."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from typing import Any

from opweave._interrupts import atomic
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor


class _Settings:
    enabled = False
    check_nan = True


settings = _Settings()


def is_anomaly_enabled() -> bool:
    return settings.enabled


def is_anomaly_check_nan_enabled() -> bool:
    return settings.check_nan


class set_detect_anomaly:
    """Switch anomaly detection for the process. As a context manager, restore it afterwards."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = settings.enabled, settings.check_nan
        settings.enabled, settings.check_nan = mode, check_nan

    @atomic
    def __enter__(self) -> None:
        """The constructor has acted already."""

    @atomic
    def __exit__(self, *_: object) -> None:
        settings.enabled, settings.check_nan = self._before


class detect_anomaly:
    """Inside, a backward step that fails or gives NaN reports where its forward call was made."""

    def __init__(self, check_nan: bool = True) -> None:
        self.check_nan = check_nan

    def __enter__(self) -> None:
        self._before = settings.enabled, settings.check_nan
        settings.enabled, settings.check_nan = True, self.check_nan

    @atomic
    def __exit__(self, *_: object) -> None:
        settings.enabled, settings.check_nan = self._before


def forward_trace() -> str:
    """The user's frames of the current stack."""
    frames = (
        (frame, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__", "").partition(".")[0] != "opweave"
        and not frame.f_code.co_filename.startswith("<binding")
    )
    return "".join(reversed(traceback.StackSummary.extract(frames).format()))


def check_gradients(name: str, found: Sequence[Any]) -> None:
    for index, each in enumerate(found):
        is_data = isinstance(each, Tensor) and each._array is not None
        if settings.check_nan and is_data and aten.isnan(each).any():
            raise RuntimeError(f"Function '{name}' returned nan values in its {index}th output.")
