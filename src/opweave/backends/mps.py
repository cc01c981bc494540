"""Apple GPUs, which opweave does not use."""

from opweave.core.absent_devices import is_available

is_built = is_available
