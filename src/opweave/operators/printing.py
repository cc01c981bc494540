"""Tensors as text, laid out as PyTorch lays them out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.dispatch.overrides import overridable, without_overrides
from opweave.core.dispatch.public import tensor_method
from opweave.core.dispatch.signs import resolved
from opweave.core.keys import SIGNS
from opweave.core.quantization import quantizer_of
from opweave.core.storage import Array
from opweave.core.tensor import Tensor


class _Options:
    precision = 4
    threshold = 1000.0
    edgeitems = 3
    linewidth = 80
    sci_mode: bool | None = None


_PROFILES: dict[str, dict[str, Any]] = {
    "default": {},
    "short": {"precision": 2, "edgeitems": 2},
    "full": {"threshold": math.inf},
}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. A `profile` resets every option before the others apply.

    Tensors of more than `threshold` elements show only `edgeitems` at each end of a dimension.
    """
    if profile is not None:
        if profile not in _PROFILES:
            raise ValueError(f"the profile is one of {', '.join(_PROFILES)}, not {profile!r}")
        _options.__dict__ = dict(_PROFILES[profile])
    given = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    vars(_options).update({name: value for name, value in given.items() if value is not None})
    _options.sci_mode = sci_mode


def get_printoptions() -> dict[str, Any]:
    return {name: getattr(_options, name) for name in vars(_Options) if name[0] != "_"}


@contextmanager
def printoptions(**kwargs: Any) -> Iterator[None]:
    """`set_printoptions` for the length of a `with` block."""
    before = get_printoptions()
    set_printoptions(**kwargs)
    try:
        yield
    finally:
        set_printoptions(**before)


class _Column:
    """One notation and width for a set of real numbers."""

    def __init__(self, values: Array) -> None:
        self.notation, self.point = "", ""
        if values.dtype.kind == "f":
            values = values[np.isfinite(values) & (values != 0)]
            self._choose_notation(np.abs(values))
        self.width = 0
        self.width = max((len(self.text(each)) for each in values.ravel().tolist()), default=1)

    def _choose_notation(self, sizes: Array) -> None:
        scientific = _options.sci_mode if sizes.size else False
        if scientific is None:
            least, most = float(sizes.min()), float(sizes.max())
            scientific = most / least > 1000 or most > 1e8 or least < 1e-4
        if scientific:
            self.notation = f".{_options.precision}e"
        elif (sizes == np.ceil(sizes)).all():
            self.notation, self.point = ".0f", "."
        else:
            self.notation = f".{_options.precision}f"

    def text(self, value: Any) -> str:
        point = self.point if self.point and math.isfinite(value) else ""
        return f"{value:{self.notation}}{point}".rjust(self.width)


class _ComplexColumn:
    def __init__(self, values: Array) -> None:
        self.real, self.imaginary = _Column(values.real), _Column(values.imag)
        self.width = self.real.width + self.imaginary.width + 1

    def text(self, value: complex) -> str:
        imaginary = self.imaginary.text(value.imag).lstrip()
        return f"{self.real.text(value.real)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"


class _Grid:
    """The nested brackets of an array's values, with the middle of long dimensions left out."""

    def __init__(self, array: Array, kind: str) -> None:
        self.edge = edge = _options.edgeitems
        summarised = array.size > _options.threshold
        self.is_cut = [summarised and size > 2 * edge for size in array.shape]
        if any(self.is_cut):
            sizes = zip(array.shape, self.is_cut, strict=True)
            kept = [np.r_[:edge, n - edge : n] if cut else np.arange(n) for n, cut in sizes]
            array = array[np.ix_(*kept)]
        self.values = array.astype(np.float64) if kind == "f" else array
        self.column = (_ComplexColumn if kind == "c" else _Column)(self.values)

    def text(self, indent: int) -> str:
        return self._block(self.values.tolist(), self.is_cut, indent)

    def _block(self, values: Any, is_cut: list[bool], indent: int) -> str:
        if not is_cut:
            return self.column.text(values)
        items = [self._block(each, is_cut[1:], indent + 1) for each in values]
        if is_cut[0]:
            items.insert(self.edge, "..." if len(is_cut) > 1 or not self.edge else " ...")
        if len(is_cut) == 1:
            count = max(1, (_options.linewidth - indent) // (self.column.width + 2))
            items = [", ".join(items[i : i + count]) for i in range(0, len(items), count)]
        separator = "," + "\n" * max(1, len(is_cut) - 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"


def _quantization_notes(tensor: Tensor) -> list[str]:
    quantizer = scale, zero_point, axis = quantizer_of(tensor)
    if axis is not None:
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    notes = [
        f"quantization_scheme={quantizer.scheme}",
        f"scale={scale}",
        f"zero_point={zero_point}",
    ]
    return notes if axis is None else [*notes, f"axis={axis}"]


def _notes(tensor: Tensor, array: Array | None) -> list[str]:
    """What the values alone don't show."""
    default = dtypes.get_default_dtype()
    notes = [] if tensor.device.type == "cpu" else [f"device='{tensor.device}'"]
    implied = [default]
    if array is not None and array.size:
        implied += [dtypes.int64, dtypes.bool, default.to_complex()]
        shows_size = _options.edgeitems > 0
    else:
        shows_size = array is not None and tensor.ndim == 1
    if not shows_size or tensor.is_quantized:
        notes.append(f"size={tensor._shape}")
    if tensor._dtype not in implied:
        notes.append(f"dtype={tensor._dtype}")
    if tensor.is_quantized and array is not None:
        notes += _quantization_notes(tensor)
    if (node := tensor.grad_fn) is not None:
        notes.append(f"grad_fn=<{type(node).__name__}>")
    elif tensor.requires_grad:
        notes.append("requires_grad=True")
    return notes


def _describe(tensor: Tensor, contents: str | None) -> str:
    values = resolved(tensor.detach()) if tensor._keys & SIGNS else tensor
    opening = "tensor(" if type(tensor) is Tensor else f"{type(tensor).__name__}("
    if contents is None:
        shown = tensor.dequantize() if tensor.is_quantized else values
        if (array := shown._array) is None:
            contents = "..."
        else:
            contents = _Grid(array, shown._dtype.kind).text(len(opening)) if array.size else "[]"
    text = opening + contents
    used = len(text.rpartition("\n")[2]) + 2
    for note in _notes(tensor, values._array):
        if used + len(note) + 2 > _options.linewidth:
            text, used = f"{text},\n{' ' * len(opening)}{note}", len(opening) + len(note)
        else:
            text, used = f"{text}, {note}", used + len(note) + 2
    return f"{text})"


@tensor_method
@overridable
def __repr__(self: Tensor, *, tensor_contents: str | None = None) -> str:
    with without_overrides():
        return _describe(self, tensor_contents)


@tensor_method
@overridable
def __format__(self: Tensor, format_spec: str) -> str:
    has_data = self._array is not None or (self._keys & SIGNS and not self.is_meta)
    if not self._shape and has_data and type(self) is Tensor:
        return format(self.item(), format_spec)
    return object.__format__(self, format_spec)
