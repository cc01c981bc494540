"""Meta's accelerators, which opweave does not use: probes find none."""

from opweave.core.absent_devices import *  # noqa: F403
