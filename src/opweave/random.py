"""Seeding the default generator, and saving its position."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from opweave.core.devices import DeviceUnavailableError
from opweave.core.generator import Generator, default_generator
from opweave.core.tensor import Tensor

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


def manual_seed(seed: int) -> Generator:
    """Restart the default generator, and return it."""
    return default_generator.manual_seed(int(seed))


def seed() -> int:
    """Restart the default generator from an unpredictable seed, and return that."""
    return default_generator.seed()


def initial_seed() -> int:
    """The seed that the default generator last started from."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The position of the default generator, as a tensor of bytes."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Move the default generator to a position from `get_rng_state`."""
    default_generator.set_state(new_state)


@contextlib.contextmanager
def fork_rng(
    devices: Iterable[Any] | None = None,
    enabled: bool = True,
    _caller: str = "fork_rng",
    _devices_kw: str = "devices",
    device_type: str | None = None,
) -> Iterator[None]:
    """Put the default generator back where it was when the block ends."""
    if not enabled or device_type == "meta":
        yield
        return
    if device_type != "cpu" and (listed := list(devices or ())):
        raise DeviceUnavailableError(f"{_caller}: there are no accelerators {listed}")
    before = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(before)
