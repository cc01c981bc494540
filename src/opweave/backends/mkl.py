"""Intel's MKL, which opweave does not use."""

from opweave.backends.properties import Verbosity as verbose
from opweave.core.absent_devices import is_available

__all__ = ["VERBOSE_OFF", "VERBOSE_ON", "is_available", "verbose"]

VERBOSE_OFF, VERBOSE_ON = range(2)
