"""Messages between a loader and one of its workers, over a private pair of sockets.

Tensors travel by value. Nothing needs shared memory, which containers keep small, and a process
that dies leaves nothing behind.
"""

from __future__ import annotations

import io
import pickle
import socket
from typing import Any

import numpy as np

import opweave
from opweave.core import dtypes
from opweave.core.dispatch.signs import resolved
from opweave.core.tensor import Tensor, adopt

_HEADER_BYTES = 8


def _rebuild(data: np.ndarray, name: str, shape: tuple[int, ...]) -> Tensor:
    dtype = getattr(opweave, name)
    return adopt(data.view(dtype.numpy).reshape(shape), shape, dtype)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Send only the elements that a plain tensor shows, not the storage that it views."""
        if type(value) is not Tensor or value.requires_grad or value.is_meta or vars(value):
            return NotImplemented
        data = resolved(value).contiguous()._array.reshape(-1).view(dtypes.uint8.numpy)
        data = data if data.flags.writeable else data.copy()
        return _rebuild, (data, str(value.dtype).rpartition(".")[2], value._shape)


def encode(message: Any) -> memoryview:
    buffer = io.BytesIO()
    buffer.seek(_HEADER_BYTES)
    _Pickler(buffer, protocol=5).dump(message)
    packet = buffer.getbuffer()
    packet[:_HEADER_BYTES] = (len(packet) - _HEADER_BYTES).to_bytes(_HEADER_BYTES)
    return packet


def _read(connection: socket.socket, count: int) -> memoryview:
    whole = rest = np.empty(count, np.uint8).data
    while rest:
        if not (received := connection.recv_into(rest)):
            raise ConnectionResetError("the other process has hung up")
        rest = rest[received:]
    return whole


def receive(connection: socket.socket) -> memoryview:
    """The next message, still pickled."""
    return _read(connection, int.from_bytes(_read(connection, _HEADER_BYTES)))
