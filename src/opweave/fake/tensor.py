"""`FakeTensor`: a tensor that says it is on the CPU and has no data."""

from __future__ import annotations

import copy
from typing import Any

from opweave.core import devices, geometry
from opweave.core.dispatch.interpreters import Wrapper
from opweave.core.keys import AUTOGRAD, META, SIGNS, Key
from opweave.core.state import CPU_KEYS, META_KEYS
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor, disabled_torch_function, on_storage, with_signs
from opweave.native.locks import cached_property


class FakeStorage(UntypedStorage):
    """The memory that fake tensors would share. `known` has the bytes of a small constant."""

    known: UntypedStorage | None
    _layout: tuple[geometry.Shape, geometry.Strides | None, int]
    _device: devices.device

    @classmethod
    def under(cls, tensor: Tensor) -> FakeStorage:
        storage = object.__new__(cls)
        storage._bytes = storage._watch = storage.filename = None
        storage._resizable = True
        storage._layout = tensor._shape, tensor._strides, tensor._dtype.itemsize
        storage._device, storage.known = tensor.device, None
        return storage

    # Symbolic arithmetic is slow, and little asks for the length.
    @cached_property
    def _nbytes(self) -> int:
        shape, strides, width = self._layout
        return geometry.span(shape, strides) * width

    @property
    def device(self) -> devices.device:
        return self._device


class FakeTensor(Tensor):
    """Made by a `FakeTensorMode`. Operators give it their results' sizes, which may be symbolic."""

    __slots__ = ("fake_mode",)
    __torch_function__ = disabled_torch_function
    fake_mode: Any

    def untyped_storage(self) -> FakeStorage:
        if self._storage is None:
            self._storage = FakeStorage.under(self)
        return self._storage  # type: ignore[return-value]

    @property
    def fake_device(self) -> devices.device:
        return self.device

    @property
    def constant(self) -> Tensor | None:
        """The real tensor that this is, if it follows from small constants alone."""
        if (known := getattr(self._storage, "known", None)) is None:
            return None
        if any(type(n) is not int for n in (*self._shape, *(self._strides or ()), self._offset)):
            return None
        real = on_storage(known, self._dtype, self._shape, self._strides, self._offset)
        return with_signs(real, self._keys & SIGNS)

    def __deepcopy__(self, memo: dict[int, Any]) -> FakeTensor:
        twin = memo[id(self)] = fake_of(self, self.fake_mode, self._keys)
        twin._storage = FakeStorage.under(twin)
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin.requires_grad_(self.requires_grad)

    def __repr__(self) -> str:
        sizes = ", ".join(map(str, self._shape)) + "," * (self.ndim == 1)
        details = [f"size=({sizes})", f"dtype={self._dtype}"]
        details += ["device='meta'"] * self.is_meta + ["requires_grad=True"] * self.requires_grad
        return f"FakeTensor(..., {', '.join(details)})"


def fake_keys(backend: int, tensor: Tensor) -> int:
    """The keys of a fake on `backend` that is an inference tensor if `tensor` is one."""
    keys = (META_KEYS if backend & META else CPU_KEYS) | Key.Fake.bit | tensor._keys & SIGNS
    return keys if tensor._keys & AUTOGRAD else keys & ~AUTOGRAD


def fake_of(model: Tensor, mode: Any, backend: int) -> FakeTensor:
    """A fake that is laid out as `model` is, and shares its storage if that is fake."""
    fake = object.__new__(FakeTensor)
    fake._array = None  # type: ignore[assignment]
    fake._shape, fake._strides, fake._offset = model._shape, model._strides, model._offset
    fake._dtype, fake._keys, fake.fake_mode = model._dtype, fake_keys(backend, model), mode
    fake._storage = model._storage if isinstance(model._storage, FakeStorage) else None
    fake._base = fake._version_cell = fake._autograd = None
    return fake


def is_fake(value: Any) -> bool:
    """Whether `value` is a fake tensor, or a transform's wrapper around one."""
    while isinstance(value, Wrapper):
        value = value._inner
    return isinstance(value, Tensor) and bool(value._keys & Key.Fake.bit)
