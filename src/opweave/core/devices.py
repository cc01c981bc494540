"""Devices, layouts and memory formats."""

from __future__ import annotations

from typing import Any

from opweave._interrupts import atomic
from opweave.core.keys import Key
from opweave.core.state import state

_TYPES = (
    *("cpu", "meta", "cuda", "mps", "xpu", "xla", "hpu", "hip", "ipu", "mtia", "maia"),
    *("lazy", "vulkan", "ve", "privateuseone"),
)


class device:
    """Where a tensor lives. Any of PyTorch's devices can be named; `cpu` and `meta` can be used.

    As a context manager it is the default device of the thread's factory functions.
    """

    __slots__ = ("_type", "_index")

    def __init__(self, type: str | device | int, index: int | None = None) -> None:
        if isinstance(type, int):
            raise RuntimeError(f"device {type} would be an accelerator, and there is none")
        if not isinstance(type, str | device):
            raise TypeError(f"a device is named by a string such as 'cpu', not by {type!r}")
        name, colon, number = str(type).partition(":")
        if name not in _TYPES:  # array_api_compat reads the types from these words
            raise RuntimeError(f"Expected one of {', '.join(_TYPES)} device type, not {type!r}")
        if colon and not (number.isascii() and number.isdigit()):
            raise RuntimeError(f"Invalid device string {type!r}: a number must follow the colon")
        if index is not None and (colon or index < 0):
            raise RuntimeError(f"invalid index {index} for device {type!r}")
        self._type, self._index = name, int(number) if colon else index

    @property
    def type(self) -> str:
        return self._type

    @property
    def index(self) -> int | None:
        return self._index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self._type, self._index))

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self._type, self._index)

    def __str__(self) -> str:
        return self._type if self._index is None else f"{self._type}:{self._index}"

    def __repr__(self) -> str:
        index = "" if self._index is None else f", index={self._index}"
        return f"device(type={self._type!r}{index})"

    def __enter__(self) -> device:
        state.outer_devices += [state.default_device]
        state.default_device = self
        return self

    @atomic
    def __exit__(self, *_: object) -> None:
        state.default_device = state.outer_devices[-1]
        del state.outer_devices[-1]


CPU, META = device("cpu"), device("meta")
_BACKENDS = {"cpu": Key.CPU.bit, "meta": Key.Meta.bit}


def backend_key(place: device) -> int:
    """The dispatch key of a device's tensors. Refuses the devices that opweave lacks."""
    if (key := _BACKENDS.get(place._type)) is None:
        # PyTorch's CPU builds raise AssertionError here, and programs probe for both.
        raise DeviceUnavailableError(f"device '{place}' is not available: opweave runs on the CPU")
    return key


class DeviceUnavailableError(RuntimeError, AssertionError):
    """A tensor was asked for on a device other than `cpu` or `meta`."""


def get_default_device() -> device:
    """The device of tensors made without a `device` argument."""
    return state.default_device or CPU


def set_default_device(place: device | str | None) -> None:
    """Choose this thread's default device; `None` restores the CPU."""
    state.default_device = None if place is None else device(place)


class _Named:
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"torch.{self.name}"

    def __reduce__(self) -> str:
        return self.name


class layout(_Named):
    """How a tensor's elements are stored. Every opweave tensor is `strided`."""


class memory_format(_Named):
    """The order of a dense tensor's dimensions in memory."""


strided = layout("strided")
sparse_coo = layout("sparse_coo")
sparse_csr = layout("sparse_csr")
jagged = layout("jagged")

contiguous_format = memory_format("contiguous_format")
preserve_format = memory_format("preserve_format")
channels_last = memory_format("channels_last")
channels_last_3d = memory_format("channels_last_3d")
