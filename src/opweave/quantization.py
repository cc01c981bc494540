"""The older name of `ao.quantization`."""

from opweave.ao.quantization import *  # noqa: F403
