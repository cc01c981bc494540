"""Dispatch keys. Inside opweave a set of keys is an `int` with one bit for each."""

from __future__ import annotations

import enum
from collections.abc import Iterator


class DispatchKey(enum.Enum):
    """One concern of an operator call. Of the keys that a call has, the last listed acts first."""

    Undefined = enum.auto()

    CPU = enum.auto()
    CUDA = enum.auto()
    MPS = enum.auto()
    XPU = enum.auto()
    PrivateUse1 = enum.auto()
    QuantizedCPU = enum.auto()
    QuantizedCUDA = enum.auto()
    SparseCPU = enum.auto()
    SparseCUDA = enum.auto()
    NestedTensorCPU = enum.auto()
    NestedTensorCUDA = enum.auto()
    Meta = enum.auto()

    Fake = enum.auto()
    Python = enum.auto()
    BackendSelect = enum.auto()
    FuncTorchDynamicLayerBackMode = enum.auto()
    Functionalize = enum.auto()
    Conjugate = enum.auto()
    Negative = enum.auto()
    Stranded = enum.auto()
    ADInplaceOrView = enum.auto()
    AutogradOther = enum.auto()
    AutogradCPU = enum.auto()
    AutogradCUDA = enum.auto()
    AutogradMPS = enum.auto()
    AutogradXPU = enum.auto()
    AutogradPrivateUse1 = enum.auto()
    AutogradNestedTensor = enum.auto()
    AutogradMeta = enum.auto()
    AutocastCPU = enum.auto()
    AutocastXPU = enum.auto()
    AutocastCUDA = enum.auto()
    FuncTorchBatched = enum.auto()
    FuncTorchVmapMode = enum.auto()
    PythonTLSSnapshot = enum.auto()
    PreDispatch = enum.auto()
    FuncTorchDynamicLayerFrontMode = enum.auto()
    PythonDispatcher = enum.auto()

    # Alias keys: no call has them, and a kernel registered for one serves the keys it covers.
    Autograd = enum.auto()
    CompositeImplicitAutograd = enum.auto()
    CompositeImplicitAutogradNestedTensor = enum.auto()
    CompositeExplicitAutograd = enum.auto()
    CompositeExplicitAutogradNonFunctional = enum.auto()
    FuncTorchBatchedDecomposition = enum.auto()

    def __init__(self, value: int) -> None:
        self.bit = 0 if value == 1 else 1 << (value - 2)

    @classmethod
    def parse(cls, key: DispatchKey | str) -> DispatchKey:
        if isinstance(key, DispatchKey):
            return key
        if key not in cls.__members__:
            raise RuntimeError(f"{key!r} is not a dispatch key")
        return cls.__members__[key]


Key = DispatchKey
_BY_BIT_LENGTH = tuple(Key)


def bits(*keys: DispatchKey) -> int:
    return sum({key.bit for key in keys})


def _span(first: DispatchKey, last: DispatchKey) -> int:
    return 2 * last.bit - first.bit


RUNTIME = _span(Key.CPU, Key.PythonDispatcher)
BACKENDS = _span(Key.CPU, Key.Meta)
AUTOGRAD = _span(Key.AutogradOther, Key.AutogradMeta)
AUTOCAST = _span(Key.AutocastCPU, Key.AutocastCUDA)
META = Key.Meta.bit
SIGNS = bits(Key.Conjugate, Key.Negative)
_NESTED = bits(Key.NestedTensorCPU, Key.NestedTensorCUDA)
_SPARSE = bits(Key.SparseCPU, Key.SparseCUDA)

# Facts that travel with the keys and select no kernel. Layers read them when a route is built,
# so a call that has nothing to record, for instance, never enters autograd at all.
_FIRST_FACT = 1 << len(Key)
MAY_REQUIRE_GRAD = _FIRST_FACT  # of a tensor
OVERRIDES_FUNCTIONS = _FIRST_FACT << 1  # of a tensor: its class has a `__torch_function__`
FUNCTION_MODE = _FIRST_FACT << 2  # of a thread
GRAD_MODE = _FIRST_FACT << 3  # of a thread
FAKE_OBJECT = _FIRST_FACT << 4  # of an argument: it stands in for a script object
OWN_FLAGS = _FIRST_FACT << 5  # of a thread: its own flag values may pick other kernels

# A thread keeps the keys that it excludes in the same integer as those it includes, shifted.
EXCLUDED_SHIFT = len(Key) + 8
_INCLUDED = (1 << EXCLUDED_SHIFT) - 1

ALIASES = {
    Key.Autograd: AUTOGRAD,
    Key.CompositeImplicitAutograd: BACKENDS | AUTOGRAD,
    Key.CompositeImplicitAutogradNestedTensor: _NESTED | Key.AutogradNestedTensor.bit,
    Key.CompositeExplicitAutograd: BACKENDS & ~_NESTED,
    Key.CompositeExplicitAutogradNonFunctional: BACKENDS & ~_NESTED & ~_SPARSE,
    Key.FuncTorchBatchedDecomposition: Key.FuncTorchBatched.bit,
}

BACKENDS_UNDER = {
    Key.AutogradOther: _SPARSE | bits(Key.QuantizedCPU, Key.QuantizedCUDA),
    Key.AutogradCPU: Key.CPU.bit,
    Key.AutogradCUDA: Key.CUDA.bit,
    Key.AutogradMPS: Key.MPS.bit,
    Key.AutogradXPU: Key.XPU.bit,
    Key.AutogradPrivateUse1: Key.PrivateUse1.bit,
    Key.AutogradNestedTensor: _NESTED,
    Key.AutogradMeta: Key.Meta.bit,
}


def effective(keys: int) -> int:
    """The keys and facts that remain once the excluded ones are taken out."""
    return keys & _INCLUDED & ~(keys >> EXCLUDED_SHIFT)


_UNOBSERVED = bits(Key.CPU, Key.BackendSelect, Key.ADInplaceOrView) | AUTOGRAD | AUTOCAST
_RECORDED = GRAD_MODE | MAY_REQUIRE_GRAD


def is_unobserved(keys: int) -> bool:
    """Whether a call would reach its CPU kernel unseen by autograd, modes and subclasses."""
    return not effective(keys) & ~(_UNOBSERVED | _RECORDED) and keys & _RECORDED != _RECORDED


def highest(keys: int) -> DispatchKey:
    return _BY_BIT_LENGTH[(keys & RUNTIME).bit_length()]


def at_or_above(key: DispatchKey) -> int:
    """The keys that have had their turn once `key` has. The autograd keys share one turn."""
    lowest = Key.AutogradOther if key.bit & AUTOGRAD else key
    return RUNTIME & ~(lowest.bit - 1) & ~Key.PythonDispatcher.bit


class DispatchKeySet:
    """An immutable set of dispatch keys."""

    __slots__ = ("bits",)

    def __init__(self, key: DispatchKey = Key.Undefined) -> None:
        self.bits = ALIASES.get(key, key.bit)

    @classmethod
    def from_raw_repr(cls, raw: int) -> DispatchKeySet:
        keys = cls()
        keys.bits = raw
        return keys

    def raw_repr(self) -> int:
        return self.bits

    def has(self, key: DispatchKey) -> bool:
        return bool(self.bits & key.bit)

    def add(self, key: DispatchKey) -> DispatchKeySet:
        return self | DispatchKeySet(key)

    def remove(self, key: DispatchKey) -> DispatchKeySet:
        return self - DispatchKeySet(key)

    def highestPriorityTypeId(self) -> DispatchKey:
        return highest(self.bits)

    def __or__(self, other: DispatchKeySet) -> DispatchKeySet:
        return self.from_raw_repr(self.bits | other.bits)

    def __and__(self, other: DispatchKeySet) -> DispatchKeySet:
        return self.from_raw_repr(self.bits & (other.bits | ~RUNTIME))

    def __sub__(self, other: DispatchKeySet) -> DispatchKeySet:
        return self.from_raw_repr(self.bits & ~(other.bits & RUNTIME))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DispatchKeySet) and not (self.bits ^ other.bits) & RUNTIME

    def __hash__(self) -> int:
        return hash(self.bits & RUNTIME)

    def __iter__(self) -> Iterator[DispatchKey]:
        return (key for key in Key if self.bits & RUNTIME & key.bit)

    def __repr__(self) -> str:
        return f"DispatchKeySet({', '.join(key.name for key in self)})"
