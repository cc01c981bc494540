"""Sources of random bits: the Mersenne Twister, seeded and saved as PyTorch's CPU generator is."""

from __future__ import annotations

import ctypes
import operator
import os
import struct
from typing import Any, Self

import numpy as np

from opweave.core import devices, dtypes
from opweave.core.storage import Array
from opweave.core.tensor import Tensor, adopt
from opweave.kernels.random import WORDS, draw_words
from opweave.native.locks import awaited_lock

_MANY = 4096  # fewer words are not worth loading a kernel for
_HALF, _PAIR = np.dtype(">u4"), np.dtype(">u8")  # the first word of a pair is the high one
_FIRST_SEED = 67280421310721
# The seed, the count of words left, "is seeded", the next word's index, the words, and then a
# spare normal value with a flag that it is there.
_STATE = struct.Struct(f"=QiiQ{WORDS}Q8xd8xi12x")

# Held for the whole of a draw. One lock serves every generator, so that a fork can wait for it
# and no child starts in the middle of another thread's draw.
drawing = awaited_lock()


class Generator:
    """A stream of random bits."""

    def __init__(self, device: devices.device | str = "cpu") -> None:
        self._device = devices.device(device)
        if self._device.type != "cpu":
            raise devices.DeviceUnavailableError(f"a generator runs on the CPU, not on '{device}'")
        self.manual_seed(_FIRST_SEED)

    @property
    def device(self) -> devices.device:
        return self._device

    def manual_seed(self, seed: int) -> Self:
        """Restart the stream. Only the seed's lowest 32 bits choose it."""
        if not hasattr(seed, "__index__"):
            raise RuntimeError(f"a seed is an integer, not {type(seed).__name__}")
        if not -(1 << 63) <= (seed := operator.index(seed)) < 1 << 64:
            raise ValueError(f"the seed {seed} does not fit in 64 bits")
        with drawing:
            self._seed = seed % (1 << 64)
            self._twister: Any = None  # made on first use, since `numpy.random` is slow to import
            self._spare_normal: float | None = None
        return self

    def seed(self) -> int:
        """Restart the stream from an unpredictable seed, and return that."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def _stream(self) -> Any:
        if self._twister is None:
            self._engine = np.random.MT19937(0)
            self._twister = np.random.RandomState(self._engine)
            self._twister.seed(self._seed % (1 << 32))
        return self._twister

    def _bits(self, count: int, *, wide: bool) -> Array:
        """The next `count` integers of 32 bits, or of 64 if `wide`."""
        with drawing:
            if self._twister is None:
                self._stream()
            if count << wide >= _MANY:
                out = np.empty(count, np.uint64 if wide else np.uint32)
                draw_words(out.dtype)(out, self._engine_state())
                return out
            words: Any = self._engine.random_raw(count << wide)
        return (
            words.astype(_HALF).view(_PAIR).astype(np.uint64) if wide else words.astype(np.uint32)
        )

    def _engine_state(self) -> Array:
        """The memory of NumPy's twister, so that it and the kernel advance one stream."""
        address = self._engine.ctypes.state_address
        return np.asarray((ctypes.c_uint32 * (WORDS + 1)).from_address(address))

    def _state_bytes(self) -> bytes:
        with drawing:
            _, words, index, *_ = self._stream().get_state()
            spare = (self._spare_normal or 0.0, self._spare_normal is not None)
            left = WORDS + 1 - index
            return _STATE.pack(self._seed, left, 1, index % WORDS, *words.tolist(), *spare)

    def _continue_from(self, data: bytes) -> None:
        if len(data) != _STATE.size:
            raise RuntimeError(f"a generator's state has {_STATE.size} bytes, not {len(data)}")
        seed, left, is_seeded, _, *words, spare, has_spare = _STATE.unpack(data)
        if not (is_seeded and 0 < left <= WORDS and any(words)):
            raise RuntimeError("these bytes are not a generator's state")
        key = np.array(words, np.uint64).astype(np.uint32)
        with drawing:
            self._device = devices.CPU
            self.manual_seed(seed)._stream().set_state(("MT19937", key, WORDS + 1 - left))
            self._spare_normal = spare if has_spare else None

    def get_state(self) -> Tensor:
        """The position in the stream, as bytes that PyTorch's CPU generator also accepts."""
        data = np.frombuffer(self._state_bytes(), np.uint8).copy()
        return adopt(data, data.shape, dtypes.uint8)

    def set_state(self, new_state: Tensor) -> Self:
        """Continue from what `get_state` returned."""
        is_bytes = isinstance(new_state, Tensor) and new_state._dtype is dtypes.uint8
        if not is_bytes or new_state._array is None:
            raise TypeError("a generator's state is a CPU tensor of torch.uint8")
        self._continue_from(new_state._array.tobytes())
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The second entry is the offset of an accelerator's stream.
        return type(self), (self._device,), (self._seed, None, self.get_state())

    def __setstate__(self, state: tuple[int, None, Tensor] | bytes) -> None:
        if isinstance(state, bytes):  # from opweave 0.1
            self._continue_from(state)
        else:
            self.set_state(state[2])

    def clone_state(self) -> Generator:
        """Another generator at the same position."""
        return Generator().set_state(self.get_state())


default_generator = Generator()
default_generator.seed()
