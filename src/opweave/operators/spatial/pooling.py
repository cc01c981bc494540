"""Max and average pooling over sliding, adaptive and fractional windows, and unpooling.

Each operator is written for any number of axes and declared for two and three. One axis is the
second of two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape, check_shape
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.kernels import pooling as kernels
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.softmax import check_floating, check_matches
from opweave.operators.spatial.layout import by_samples, check_planes, per_axis, spec_like

_LARGEST_OPTION = (1 << 31) - 1
_BY_SAMPLES = by_samples()


def _axes(rank: int, width: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)) -> Any:
    """The width, stride, padding and dilation of each axis."""
    return zip(
        per_axis("kernel_size", width, rank, 1),
        per_axis("stride", stride or width, rank, 1),
        per_axis("padding", padding, rank, 0),
        per_axis("dilation", dilation, rank, 1),
        strict=True,
    )


def _slid_shape(self: Tensor, rank: int, ceil_mode: bool, *options: Shape) -> Shape:
    check_planes(self, rank)
    counts = []
    for size, axis in zip(self._shape[-rank:], _axes(rank, *options), strict=True):
        width, stride, padding, dilation = axis
        if any(each > _LARGEST_OPTION for each in axis):
            raise RuntimeError(f"the sizes of a window must be at most {_LARGEST_OPTION}: {axis}")
        if padding > width // 2:
            raise RuntimeError(f"padding {padding} must be at most half of kernel size {width}")
        extent = dilation * (width - 1) + 1
        # Rounding up adds a last window, unless that would start beyond the input.
        last = 2 * padding - extent + (stride - 1 if ceil_mode else 0)
        counts.append((size + (min(last, padding - 1) if ceil_mode else last)) // stride + 1)
    if any(count < 1 for count in counts):
        raise RuntimeError(f"output size {counts} is too small, for input size {list(self._shape)}")
    return (*self._shape[:-rank], *counts)


def slid_tables(sizes: Shape, counts: Shape, rank: int, pad_counts: bool, *options: Shape) -> Any:
    rows = zip(sizes[-rank:], counts[-rank:], _axes(rank, *options), strict=True)
    return [kernels.sliding(size, count, *axis, pad_counts) for size, count, axis in rows]


def _adapted_shape(self: Tensor, rank: int, output_size: Shape) -> Shape:
    check_floating(self._dtype)
    if self.ndim - rank not in (1, 2) or any(size == 0 for size in self._shape[-rank:]):
        check_planes(self, rank)
    if len(output_size) != rank:
        raise RuntimeError(f"output_size must have {rank} elements, not {list(output_size)}")
    check_shape(shape := (*self._shape[:-rank], *output_size))
    return shape


def adapted_tables(sizes: Shape, counts: Shape, rank: int) -> Any:
    return list(map(kernels.adaptive, sizes[-rank:], counts[-rank:]))


def _result(self: Tensor, rank: int, shape: Shape, dtype: dtypes.dtype | None = None) -> Spec:
    is_batch = len(shape) == rank + 2
    return spec_like(self, shape, dtype) if is_batch else Spec(shape, dtype or self._dtype)


def _with_indices(self: Tensor, rank: int, shape: Shape) -> tuple[Spec, Spec]:
    if self._dtype.kind not in "iu":
        check_floating(self._dtype)
    return _result(self, rank, shape), _result(self, rank, shape, dtypes.int64)


def _maxima(out: Sequence[Spec], self: Array, tables: Any) -> tuple[Array, Array]:
    values, indices = out[0].allocate(), out[1].allocate()
    kernels.maxima(values, indices, self, tables)
    return values, indices


def _filled(out: Spec, fill: Callable[..., None], *args: Any) -> Array:
    fill(result := out.allocate(), *args)
    return result


def _taken(planes: Tensor, indices: Tensor, rank: int) -> Tensor:
    return planes.flatten(-rank).gather(-1, indices.flatten(-rank)).reshape(indices._shape)


def _declare_max(rank: int) -> None:
    axes = f"int[{rank}]"
    options = (
        f"Tensor self, {axes} kernel_size, {axes} stride=[], {axes} padding=0, {axes} dilation=1,"
        " bool ceil_mode=False"
    )
    name, adaptive_name = f"max_pool{rank}d_with_indices", f"adaptive_max_pool{rank}d"
    hidden: Any = {"expose": Expose.NOWHERE, "out": "out(out, indices)"}

    @primitive(f"{name}({options}) -> (Tensor, Tensor)", **hidden)
    def sliding(self: Tensor, *rest: Any) -> tuple[Spec, Spec]:
        return _with_indices(self, rank, _slid_shape(self, rank, rest[4], *rest[:4]))

    @sliding.kernel
    def _(out: Any, self: Array, *rest: Any) -> Any:
        return _maxima(out, self, slid_tables(self.shape, out[0].shape, rank, False, *rest[:4]))

    @primitive(f"{adaptive_name}(Tensor self, {axes} output_size) -> (Tensor, Tensor)", **hidden)
    def adaptive(self: Tensor, output_size: Shape) -> tuple[Spec, Spec]:
        check_planes(self, rank)
        return _with_indices(self, rank, _adapted_shape(self, rank, output_size))

    @adaptive.kernel
    def _(out: Any, self: Array, output_size: Shape) -> Any:
        return _maxima(out, self, adapted_tables(self.shape, output_size, rank))

    @primitive(
        f"{adaptive_name}_backward(Tensor grad_output, Tensor self, Tensor indices) -> Tensor",
        expose=Expose.NOWHERE,
        out="grad_input(grad_input)",
    )
    def backward(grad: Tensor, self: Tensor, indices: Tensor) -> Spec:
        shape = _adapted_shape(self, rank, grad._shape[-rank:])
        check_matches("grad_output", grad, shape, self._dtype)
        check_matches("indices", indices, shape, dtypes.int64)
        return _result(self, rank, self._shape)

    @backward.kernel
    def _(out: Spec, grad: Array, self: Array, indices: Array) -> Array:
        return _filled(out, kernels.maxima_backward, grad, indices, rank)

    sliding.derivative_by("self", backward.name, "self", "result1")
    adaptive.derivative_by("self", backward.name, "self", "result1")
    backward.derivatives(grad_output=lambda grad, indices: _taken(grad, indices, rank))
    for each in (sliding, adaptive, backward):
        each.batching(_BY_SAMPLES)

    composite(f"max_pool{rank}d({options}) -> Tensor", expose=Expose.FUNCTION, out=False)(
        lambda *args: getattr(aten, name).default(*args)[0]
    )
    composite(
        f"{name}_backward(Tensor grad_output, Tensor self, {axes} kernel_size, {axes} stride,"
        f" {axes} padding, {axes} dilation, bool ceil_mode, Tensor indices) -> Tensor",
        expose=Expose.NOWHERE,
        out="grad_input(grad_input)",
    )(lambda grad, self, *rest: getattr(aten, backward.name)(grad, self, rest[-1]))
    composite(
        f"fractional_max_pool{rank}d(Tensor self, {axes} kernel_size, {axes} output_size,"
        " Tensor random_samples) -> (Tensor, Tensor)",
        expose=Expose.NOWHERE,
        out="output(output, indices)",
    )(partial(_fractional, rank))


def _declare_average(rank: int) -> None:
    axes, name = f"int[{rank}]", f"avg_pool{rank}d"

    @primitive(
        f"{name}(Tensor self, {axes} kernel_size, {axes} stride=[], {axes} padding=0,"
        " bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None) -> Tensor",
        expose=Expose.NOWHERE,
    )
    def forward(self: Tensor, *rest: Any) -> Spec:
        if self._dtype is not dtypes.int64:
            check_floating(self._dtype)
        if rest[5] == 0:
            raise RuntimeError("divisor_override must not be zero")
        return _result(self, rank, _slid_shape(self, rank, rest[3], *rest[:3]))

    @forward.kernel
    def _(out: Spec, self: Array, *rest: Any) -> Array:
        tables = slid_tables(self.shape, out.shape, rank, rest[4], *rest[:3])
        return _filled(out, kernels.means, self, tables, rest[5] or 0)

    @primitive(
        f"{name}_backward(Tensor grad_output, Tensor self, {axes} kernel_size, {axes} stride,"
        f" {axes} padding, bool ceil_mode, bool count_include_pad, int? divisor_override)"
        " -> Tensor",
        expose=Expose.NOWHERE,
        out="grad_input(grad_input)",
    )
    def backward(grad: Tensor, self: Tensor, *rest: Any) -> Spec:
        check_floating(self._dtype)
        check_matches("grad_output", grad, forward.rule(self, *rest).shape, self._dtype)
        return _result(self, rank, self._shape)

    @backward.kernel
    def _(out: Spec, grad: Array, self: Array, *rest: Any) -> Array:
        tables = slid_tables(self.shape, grad.shape, rank, rest[4], *rest[:3])
        return _filled(out, kernels.means_backward, grad, tables, rest[5] or 0)

    window = ("kernel_size", "stride", "padding", "ceil_mode")
    saved = (*window, "count_include_pad", "divisor_override")
    forward.derivative_by("self", backward.name, "self", *saved)
    backward.derivative_by("grad_output", name, *saved)
    forward.batching(_BY_SAMPLES)
    backward.batching(_BY_SAMPLES)


def _declare_adaptive_average(rank: int) -> None:
    name = f"_adaptive_avg_pool{rank}d"
    signature = f"(Tensor self, SymInt[{rank}] output_size) -> Tensor"

    @primitive(name + signature)
    def forward(self: Tensor, output_size: Shape) -> Spec:
        return _result(self, rank, _adapted_shape(self, rank, output_size))

    @forward.kernel
    def _(out: Spec, self: Array, output_size: Shape) -> Array:
        return _filled(out, kernels.means, self, adapted_tables(self.shape, output_size, rank), 0)

    @primitive(f"{name}_backward(Tensor grad_output, Tensor self) -> Tensor", expose=Expose.NOWHERE)
    def backward(grad: Tensor, self: Tensor) -> Spec:
        shape = _adapted_shape(self, rank, grad._shape[-rank:])
        check_matches("grad_output", grad, shape, self._dtype)
        return _result(self, rank, self._shape)

    @backward.kernel
    def _(out: Spec, grad: Array, self: Array) -> Array:
        tables = adapted_tables(self.shape, grad.shape, rank)
        return _filled(out, kernels.means_backward, grad, tables, 0)

    forward.derivative_by("self", backward.name, "self")
    backward.derivatives(
        grad_output=lambda grad, grad_output_shape: getattr(aten, name)(
            grad, grad_output_shape[-rank:]
        )
    )
    forward.batching(_BY_SAMPLES)
    backward.batching(_BY_SAMPLES)

    @composite(name[1:] + signature, expose=Expose.NOWHERE)
    def _(self: Tensor, output_size: Shape) -> Any:
        _adapted_shape(self, rank, output_size)
        if all(known(size == 1) for size in output_size):
            return self.mean(tuple(range(-rank, 0)), True)
        return getattr(aten, name).default(self, output_size)


def _fractional(rank: int, self: Tensor, widths: Shape, counts: Shape, samples: Tensor) -> Any:
    """Windows at nearly even, random steps. Each channel has its own, fixed by `samples`."""
    check_planes(self, rank)
    check_floating(self._dtype)
    if len(widths) != rank or len(counts) != rank:
        raise RuntimeError(f"kernel_size {widths} and output_size {counts} need {rank} ints each")
    planes = self if self.ndim == rank + 2 else self.unsqueeze(0)
    if samples.ndim == 3:
        samples = samples[: planes._shape[0]]
    check_matches("random_samples", samples, (*planes._shape[:2], rank), self._dtype)
    # Images take their samples with the width first.
    shifts = samples.detach().unbind(2)[:: -1 if rank == 2 else 1]
    corners, offsets = self.new_zeros((), dtype=dtypes.int64), self.new_zeros(1, dtype=dtypes.int64)
    arange = partial(aten.arange, device=self.device)
    per_axis("kernel_size", widths, rank, 1)
    for axis, (size, width, count) in enumerate(
        zip(self._shape[-rank:], widths, counts, strict=True)
    ):
        if not 0 <= count <= size - width + 1:
            raise RuntimeError(f"{count} windows of size {width} do not fit in an axis of {size}")
        pace = (size - width) / (count - 1) if count > 1 else 0.0
        shift, steps = shifts[axis].unsqueeze(2), arange(count)
        starts = ((steps + shift) * pace).long() - (shift * pace).long()
        starts = starts.masked_fill(steps == count - 1, size - width)
        corners = corners.unsqueeze(-1) * size + starts.unflatten(2, (*(1,) * axis, count))
        offsets = (offsets.unsqueeze(1) * size + arange(width)).flatten()
    members = corners.unsqueeze(-1) + offsets
    values, winners = planes.flatten(2).gather(2, members.flatten(2)).view(members._shape).max(-1)
    indices = members.gather(-1, winners.unsqueeze(-1))
    shape = (*self._shape[:-rank], *counts)
    return aten._unsafe_view(values.contiguous(), shape), aten._unsafe_view(indices, shape)


def _unpool(rank: int, self: Tensor, indices: Tensor, output_size: Shape, *window: Shape) -> Any:
    check_planes(self, rank)
    check_matches("indices", indices, self._shape, dtypes.int64)
    if window:
        per_axis("stride", window[0], rank, 1)
    shape = _adapted_shape(self, rank, output_size)
    blank = self.new_zeros((*shape[:-rank], prod(output_size)))
    return aten._unsafe_view(blank.scatter(-1, indices.flatten(-rank), self.flatten(-rank)), shape)


def _on_rows(operator: str, fillers: Sequence[int]) -> Callable[..., Any]:
    """Pool one axis as a single row, with `fillers` as the options for the other axis."""

    def body(self: Tensor, *args: Any) -> Any:
        check_planes(self, 1)
        options = list(args)
        for position, filler in enumerate(fillers):
            if len(args[position]) > 1:
                raise RuntimeError(f"expected one int for one axis, not {list(args[position])}")
            options[position] = args[position] and (filler, *args[position])
        result = getattr(aten, operator).default(self.unsqueeze(-2), *options)
        if isinstance(result, Tensor):
            return _without_rows(result)
        return tuple(map(_without_rows, result))

    return body


def _without_rows(result: Tensor) -> Any:
    return aten._unsafe_view(result, (*result._shape[:-2], result._shape[-1]))


for _rank in (2, 3):
    _declare_max(_rank)
    _declare_average(_rank)
    _declare_adaptive_average(_rank)


def _declare_unpool(rank: int, window: str) -> None:
    unpool = composite(
        f"max_unpool{rank}d(Tensor self, Tensor indices, SymInt[{rank}] output_size{window})"
        " -> Tensor",
        expose=Expose.NOWHERE,
    )(partial(_unpool, rank))

    # As in PyTorch, windows that share their maximum each get its gradient.
    @unpool.derivative("self")
    def _(grad: Tensor, indices: Tensor) -> Tensor:
        return grad.flatten(-rank).gather(-1, indices.flatten(-rank)).view(indices._shape)


_declare_unpool(2, "")
_declare_unpool(3, ", int[3] stride, int[3] padding")

_WINDOW = "int[1] kernel_size, int[1] stride=[], int[1] padding=0"
_DILATED = f"{_WINDOW}, int[1] dilation=1, bool ceil_mode=False"
_AVERAGED = f"{_WINDOW}, bool ceil_mode=False, bool count_include_pad=True"
for _name, _options, _returns, _fillers in (
    ("max_pool1d", _DILATED, "Tensor", (1, 1, 0, 1)),
    ("max_pool1d_with_indices", _DILATED, "(Tensor, Tensor)", (1, 1, 0, 1)),
    ("avg_pool1d", _AVERAGED, "Tensor", (1, 1, 0)),
    ("adaptive_avg_pool1d", "int[1] output_size", "Tensor", (1,)),
    ("adaptive_max_pool1d", "int[1] output_size", "(Tensor, Tensor)", (1,)),
):
    composite(f"{_name}(Tensor self, {_options}) -> {_returns}", expose=Expose.FUNCTION, out=False)(
        _on_rows(_name.replace("1d", "2d"), _fillers)
    )
