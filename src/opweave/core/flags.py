"""The settings that choose kernels and precision. `opweave.backends` is their public face.

Assignment is for the whole process. Inside `scoped`, a thread has values of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from opweave._interrupts import scope
from opweave.core.dispatch.overload import forget_routes
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import OWN_FLAGS
from opweave.core.state import changed_keys, state

Value = TypeVar("Value")


class Flag(Generic[Value]):
    """A setting. `picks_kernels` marks one that a `by_flags` kernel reads."""

    def __init__(self, name: str, default: Value, *, picks_kernels: bool = False) -> None:
        self.name, self.shared, self.picks_kernels = name, default, picks_kernels
        self._kind = type(default)

    def get(self) -> Value:
        value: Value = state.flags.get(self, self.shared)
        return value

    def set(self, value: Value) -> None:
        """Set the value of the enclosing `scoped` block if there is one, or else the process's."""
        self.check(value)
        if self in state.flags:
            state.flags[self] = value
        elif value is not self.shared:
            self.shared = value
            if self.picks_kernels:
                forget_routes()

    def check(self, value: Value) -> None:
        if not isinstance(value, self._kind):
            raise RuntimeError(f"{self.name} must be a {self._kind.__name__}, but got {value!r}")


class Choice(Flag[str]):
    """A setting that is one of a few words."""

    def __init__(self, name: str, *choices: str) -> None:
        super().__init__(name, choices[0])
        self.choices = choices

    def check(self, value: str) -> None:
        if value not in self.choices:
            raise RuntimeError(f"{self.name} must be one of {self.choices}, but got {value!r}")


class _Permission(str):
    """Reads as its word, and is still only a permission when it is assigned again."""


# No kernel multiplies in bfloat16, so rounding to it is never faster.
BF16_IF_FASTER = _Permission("bf16")


class Precision(Choice):
    """How float32 is computed, by a backend or one of its operations. "none" inherits."""

    _UNSET = ""

    def __init__(self, name: str, parent: Precision | None = None, unset: str = "none") -> None:
        is_cuda = name.startswith("cuda")
        narrowest = () if is_cuda else ("bf16",)
        super().__init__(f"{name}fp32_precision", "none", "ieee", "tf32", *narrowest)
        self.parent, self.unset, self.picks_kernels = parent, unset, not is_cuda
        self.shared = self._UNSET

    def own(self) -> str:
        return self.get() or self.unset

    def _nearest_set(self) -> str | None:
        if (value := self.get()) not in (self._UNSET, "none"):
            return value
        return self.parent._nearest_set() if self.parent else None

    def effective(self) -> str:
        if (value := self._nearest_set()) is None:
            return self.own()
        return value if value in self.choices else "none"

    def rounds(self) -> bool:
        """Whether float32 factors are rounded to bfloat16."""
        return (chosen := self.effective()) == "bf16" and chosen is not BF16_IF_FASTER


@scope
def scoped(values: Mapping[Flag[Any], Any]) -> Iterator[None]:
    """Give this thread its own values for some flags. `None` keeps a flag's present value."""
    for flag, value in values.items():
        if value is not None:
            flag.check(value)
    outer = {flag: state.flags[flag] for flag in values if flag in state.flags}
    inner = {flag: flag.get() if new is None else new for flag, new in values.items()}

    def leave() -> None:
        for flag in values:
            state.flags.pop(flag, None)
        state.flags.update(outer)

    try:
        state.flags.update(inner)
        with changed_keys(include=OWN_FLAGS * any(flag.picks_kernels for flag in values)):
            yield
    finally:
        try:
            leave()
        except BaseException:  # an interrupt has cut it short
            leave()
            raise


def by_flags(choose: Callable[[], Kernel]) -> Layer:
    """The kernel that `choose` picks from the flags.

    The choice is cached with the route, so it costs nothing per call, except in a thread that has
    values of its own.
    """

    def build(op: Any, keys: int) -> Kernel:
        if keys & OWN_FLAGS:
            return lambda *args: choose()(*args)
        # Routes are shared, and may be built on behalf of a thread with other values.
        own, state.flags = state.flags, {}
        try:
            return choose()
        finally:
            state.flags = own

    return Layer(build)


tuned_kernels = Flag("mkldnn.enabled", True, picks_kernels=True)
# How many kernels of built-in operators a `Library` has replaced. Compiled code would skip them.
replaced_kernels = Flag("replaced_kernels", 0)

_generic = Precision("")
_cpu, _cuda = Precision("mkldnn.", _generic), Precision("cuda.", _generic)
# By backend and operation.
PRECISIONS = {
    ("generic", "all"): _generic,
    ("mkldnn", "all"): _cpu,
    **{("mkldnn", op): Precision(f"mkldnn.{op}.", _cpu) for op in ("matmul", "conv", "rnn")},
    ("cuda", "all"): _cuda,
    ("cuda", "matmul"): Precision("cuda.matmul.", _cuda),
    **{("cuda", op): Precision(f"cuda.{op}.", _cuda, unset="tf32") for op in ("conv", "rnn")},
}
matmul_precision, conv_precision = PRECISIONS["mkldnn", "matmul"], PRECISIONS["mkldnn", "conv"]

flash_attention = Flag("enable_flash_sdp", True)
math_attention = Flag("enable_math_sdp", True)
prefers_math_attention = Flag("set_priority", False)

deterministic = Flag("mode", False)
deterministic_warn_only = Flag("warn_only", False)
fill_uninitialized_memory = Flag("fill_uninitialized_memory", True)
