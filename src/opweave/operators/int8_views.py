"""A matrix of int8 with a scale for each row, seen as floats that can be read and written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from opweave.core import dtypes, geometry, pytree
from opweave.core.dispatch.mode_stacks import ModeKey
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.tags import Tag
from opweave.core.state import state
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo

_LARGEST = 127
_ELEMENTS_AT_ONCE = 1 << 20


def rounded(weight: Tensor, label: str = "a quantized weight") -> tuple[Tensor, Tensor]:
    """The integers and the scales that come nearest to a float matrix."""
    weight = weight.detach()
    integers = aten.zeros(weight.shape, dtype=dtypes.int8, device=weight.device)
    scales = weight.new_ones(len(weight))
    limits, step = finfo(weight.dtype), _ELEMENTS_AT_ONCE // (weight.shape[1] + 1) + 1
    for start in range(0, len(weight) if weight.numel() and not weight.is_meta else 0, step):
        part = slice(start, start + step)
        rows = weight[part].to(dtypes.accumulator(weight.dtype))
        scales[part] = (rows.abs().amax(1) / _LARGEST).clamp_min(limits.tiny * limits.eps)
        integers[part] = (rows / scales[part, None]).round().clamp(-_LARGEST, _LARGEST)
    if not (weight.is_meta or scales.isfinite().all()):
        raise ValueError(f"{label} has values that are not finite")
    return integers, scales


def _widened(integers: Tensor, scales: Tensor) -> Tensor:
    return (integers.to(scales.dtype) * scales.unsqueeze(1)).contiguous()


def _refuse(action: str) -> NoReturn:
    raise RuntimeError(f"a quantized weight can't {action}: clone() it for a float copy")


@dataclass(frozen=True)
class _Place:
    """Tells tied weights apart, as libraries do by addresses. No number, as no floats are there."""

    storage: int
    offset: int


class Int8View(Tensor):
    """A view of the float matrix, which exists only while an operator works on it.

    An operator gets the rows that the view spans, and those that it changes are rounded again.
    """

    integers: Tensor
    scales: Tensor

    @staticmethod
    def __new__(cls: type[Int8View], integers: Tensor, scales: Tensor, window: Tensor) -> Int8View:
        view = Tensor._make_wrapper_subclass(
            cls,
            window.shape,
            window.stride(),
            window._offset,
            None,
            scales.dtype,
            device=scales.device,
        )
        view.integers, view.scales = integers, scales
        return view

    def __init__(self, *_: Tensor) -> None:
        """`__new__` has done it all."""

    def _shown_in(self, floats: Tensor, first_row: int = 0) -> Tensor:
        start = self._offset - first_row * self.integers.shape[1] if self.numel() else 0
        return floats.as_strided(self._shape, self.stride(), start)

    def _rows(self) -> slice:
        if not self.numel():
            return slice(0, 0)
        last = self._offset + geometry.span(self._shape, self._strides) - 1
        return slice(self._offset // self.integers.shape[1], last // self.integers.shape[1] + 1)

    def _floats(self) -> Tensor:
        rows = self._rows()
        return self._shown_in(_widened(self.integers[rows], self.scales[rows]), rows.start)

    @classmethod
    def __torch_dispatch__(
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if Tag.inplace_view in func.tags:
            _refuse(f"take part in {func}")
        if func.is_view and isinstance(args[0], cls):
            return args[0]._viewed(func, args[1:], kwargs or {})
        bound = func._forms.bind(args, kwargs or {})
        edits = {
            id(view): _Edit(view)
            for view in pytree.tree_leaves([bound[index] for index in func.written])
            if isinstance(view, cls)
        }

        def real(view: Int8View) -> Tensor:
            return edits[id(view)].shown if id(view) in edits else view._floats()

        args, kwargs = pytree.tree_map_only(cls, real, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for edit in edits.values():
            edit.commit()
        return result

    def _viewed(self, view: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def wrap(window: Tensor) -> Int8View:
            if window.dtype is not self.dtype:
                _refuse(f"be viewed as {window.dtype}")
            if window._offset + geometry.span(window._shape, window._strides) > whole.numel():
                raise RuntimeError("the view is out of bounds for the quantized weight")
            # As any view does, it keeps these values if the weight is given other `data`.
            return Int8View(self.integers.detach(), self.scales.detach(), window)

        whole = _outline(self.integers, self.scales)
        return pytree.tree_map(wrap, view(self._shown_in(whole), *args, **kwargs))

    def is_whole(self, transposed: bool) -> bool:
        """Whether this is all of the matrix, or of its transpose."""
        whole = _outline(self.integers, self.scales, transposed)
        return (self._shape, self.stride()) == (whole._shape, whole.stride())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        transposed = not self.is_whole(transposed=False)
        if not self.is_whole(transposed) or value.dim() != 2 or not value.is_floating_point():
            _refuse(f"take {value.dtype} of size {list(value.shape)} as its data")
        if isinstance(value, Int8View) and value.is_whole(transposed):
            self.integers.data, self.scales.data = value.integers, value.scales
        else:
            self.integers.data, self.scales.data = rounded(value.t() if transposed else value)
        whole = _outline(self.integers, self.scales, transposed)
        self._shape, self._strides, self._dtype = whole._shape, whole._strides, whole._dtype

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and "_is_param" in vars(self):  # its layer would send it no gradient
            _refuse("learn")
        vars(Tensor)["requires_grad"].fset(self, value)

    def numpy(self, *, force: bool = False) -> Array:
        """The values now. A write to them could not reach the weight, so NumPy refuses it."""
        array = self._floats().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._floats().tolist()

    def data_ptr(self) -> _Place:  # type: ignore[override]
        return _Place(id(self.integers.untyped_storage()), self.integers._offset + self._offset)

    def untyped_storage(self) -> NoReturn:
        _refuse("give a storage")

    def __repr__(self) -> str:
        return repr(self._floats())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


class _Edit:
    """The floats that an operator writes to in place of a view."""

    def __init__(self, view: Int8View) -> None:
        rows = view._rows()
        self._integers, self._scales = view.integers[rows], view.scales[rows]
        self._floats, self._shape = _widened(self._integers, self._scales), view.shape
        self._before, self.shown = self._floats.clone(), view._shown_in(self._floats, rows.start)

    def commit(self) -> None:
        if self.shown.shape != self._shape:
            _refuse("be resized")
        if not self._floats.is_meta:
            changed = (self._floats != self._before).any(1)
            self._integers[changed], self._scales[changed] = rounded(self._floats[changed])


def _outline(integers: Tensor, scales: Tensor, transposed: bool = False) -> Tensor:
    whole = aten.empty(integers.shape, dtype=scales.dtype, device="meta")
    return whole.t() if transposed else whole


def int8_weight(integers: Tensor, scales: Tensor, transposed: bool) -> Tensor:
    """The matrix as floats. A trace gets a plain copy, and must see that none writes to it."""
    is_traced = any(stack.find(key) for stack in state.mode_stacks.values() for key in ModeKey)
    if not (is_traced or state.fake_modes or state.exporting):
        view = Int8View(integers, scales, _outline(integers, scales, transposed))
        vars(view)["_is_param"] = True  # libraries tie weights through `get_parameter`
        return view
    rows = _widened(integers, scales)
    copy = rows.t() if transposed else rows
    if state.stand_ins is not None:
        state.stand_ins.append(copy)
    return copy
