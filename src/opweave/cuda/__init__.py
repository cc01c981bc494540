"""NVIDIA GPUs, which opweave does not use: probes find none, and the rest raises."""

from opweave.core.absent_devices import *  # noqa: F403
from opweave.core.unsupported import unsupported as _unsupported
from opweave.cuda import amp as amp

CUDAGraph = _unsupported("cuda.CUDAGraph")
Event = _unsupported("cuda.Event")
Stream = _unsupported("cuda.Stream")
StreamContext = _unsupported("cuda.StreamContext")
current_device = _unsupported("cuda.current_device")
current_stream = _unsupported("cuda.current_stream")
device = _unsupported("cuda.device")
get_device_capability = _unsupported("cuda.get_device_capability")
get_device_name = _unsupported("cuda.get_device_name")
get_device_properties = _unsupported("cuda.get_device_properties")
graph = _unsupported("cuda.graph")
set_device = _unsupported("cuda.set_device")
stream = _unsupported("cuda.stream")
synchronize = _unsupported("cuda.synchronize")


class OutOfMemoryError(RuntimeError):
    """Never raised: it is here for the handlers that name it."""
