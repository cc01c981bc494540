"""Descriptions of the instruction sets that kernels are compiled for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from opweave.native import llvm
from opweave.native.system import cache_sizes
from opweave.native.types import DTypeLike, value_type


class Target(NamedTuple):
    """What a kernel may assume of the CPU. Cache sizes are per core, in bytes."""

    name: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    checks_bounds: bool

    def lanes(self, dtype: DTypeLike) -> int:
        """How many loaded elements of `dtype` fill one vector register."""
        return self.vector_bytes // max(value_type(dtype).bits // 8, 1)

    @property
    def has_fma(self) -> bool:
        return self.name != "baseline"

    @property
    def converts_float16(self) -> bool:
        return self.name != "baseline"


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Widest first: architecture, CPU model, features, vector bytes, vector registers.
_TARGETS = {
    "avx512": ("x86_64", "x86-64-v4", _AVX512, 64, 32),
    "avx2": ("x86_64", "x86-64-v3", _AVX2, 32, 16),
    "baseline": ("x86_64", "x86-64", (), 16, 16),
    "neon": ("aarch64", "generic", ("neon",), 16, 32),
}

forced_name: ContextVar[str | None] = ContextVar("opweave_target", default=None)


def _host_architecture() -> str:
    return llvm.host_triple().partition("-")[0].replace("arm64", "aarch64")


@cache
def get_target(name: str) -> Target:
    """The target called `name`, whether or not this CPU can run it."""
    if name not in _TARGETS:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(_TARGETS)}")
    architecture, *details = _TARGETS[name]
    is_host = architecture == _host_architecture()
    triple = llvm.host_triple() if is_host else f"{architecture}-unknown-linux-gnu"
    checks_bounds = os.environ.get("OPWEAVE_CHECK_BOUNDS", "0") not in ("", "0")
    return Target._make((name, triple, *details, *cache_sizes(), checks_bounds))


@cache
def host_targets() -> tuple[str, ...]:
    """The names of the targets that this CPU can run, widest first."""
    host = _host_architecture()
    names = tuple(
        name
        for name, (architecture, _, features, _, _) in _TARGETS.items()
        if architecture == host and (name == "neon" or llvm.host_features().issuperset(features))
    )
    if not names:
        raise RuntimeError(f"opweave has no kernels for the {host} architecture")
    return names


def _runnable(name: str) -> Target:
    target = get_target(name)
    if name not in host_targets():
        raise ValueError(f"this CPU cannot run target {name!r}, only {', '.join(host_targets())}")
    return target


@cache
def _default_target() -> Target:
    return _runnable(os.environ.get("OPWEAVE_TARGET") or host_targets()[0])


def current_target() -> Target:
    """The target that kernels are being compiled for."""
    name = forced_name.get()
    return _default_target() if name is None else get_target(name)


@contextmanager
def compiling_for(name: str) -> Iterator[Target]:
    token = forced_name.set(name)
    try:
        yield get_target(name)
    finally:
        forced_name.reset(token)


@contextmanager
def use_target(name: str) -> Iterator[Target]:
    """Make this thread use kernels for `name`, which the CPU must be able to run."""
    with compiling_for(_runnable(name).name) as target:
        yield target
