"""Batch and group normalisation, and their gradients.

Each is two sweeps over the data: sums for each channel, then an affine map for each channel. The
few numbers in between are worked out in double precision. An array is `(samples, channels,
length)`, or `(samples, length, channels)` if it is interleaved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from opweave.kernels.memory import empty
from opweave.kernels.rows import DType, compute_dtype, contiguous, require_shape, rows_per_task
from opweave.native import (
    Array,
    Pointer,
    Value,
    Var,
    array_arg,
    broadcast,
    cast,
    current_target,
    f64,
    fma,
    i64,
    kernel,
    loop,
    math,
    parallel,
    parallel_ranges,
    reduce_sum,
    require,
    scalar_arg,
    scratch,
    select,
    value_type,
    vectors,
)

_MOST_PARTS = 16
_LEAST_PART = 16384
_ROWS_IN_REGISTERS = 8


class _Sums:
    """Running sums of `u` and `u * (x - centre)`, where `u` is a gradient or else `x - centre`."""

    def __init__(self, x: Pointer, grad: Pointer | None) -> None:
        self.x, self.grad, self.lanes = x, grad, current_target().lanes(x.dtype)
        self.plain, self.product = (Var(0.0, f64.vector(self.lanes)) for _ in range(2))

    def add(self, at: Value, mask: Value | None, centre: Value) -> None:
        deviation = cast((self.x + at).load(self.lanes, mask), f64) - centre
        if mask is not None:
            deviation = select(mask, deviation, 0.0)
        factor = deviation
        if self.grad is not None:
            factor = cast((self.grad + at).load(self.lanes, mask), f64)
        self.plain.value += factor
        self.product.value = fma(factor, deviation, self.product.value)

    def of_row(self, start: Value, length: Value, centre: Value) -> tuple[Value, Value]:
        for index, mask in vectors(length, self.lanes):
            self.add(start + index, mask, centre)
        return reduce_sum(self.plain.value), reduce_sum(self.product.value)


def _data_args(dtype: DType, with_grad: bool) -> tuple[Array, Pointer | None]:
    x = array_arg("x", dtype, 3, contiguous=True)
    if not with_grad:
        return x, None
    grad = array_arg("grad", dtype, 3, contiguous=True)
    require_shape(grad, *x.shape)
    return x, grad.data


def _sizes(x: Array, interleaved: bool) -> tuple[Value, Value, Value]:
    return x.shape[0], x.shape[1 + interleaved], x.shape[2 - interleaved]


def _table_arg(name: str, dtype: Any, count: int, samples: Value, channels: Value) -> Array:
    """Declare `count` numbers for each channel, shared by the samples or given for each."""
    table = array_arg(name, dtype, 3, contiguous=True)
    is_shared = table.shape[0] == 1
    require_shape(table, select(is_shared, 1, samples), count, channels)
    return table._replace(strides=(select(is_shared, 0, count * channels), channels))


@kernel
def sums_kernel(dtype: DType, interleaved: bool, with_grad: bool) -> None:
    """`run(x, [grad], centres, sums)`, where `sums` is `(samples, parts, 2, channels)`."""
    x, grad = _data_args(dtype, with_grad)
    samples, channels, length = _sizes(x, interleaved)
    centres = _table_arg("centres", np.float64, 1, samples, channels)
    out = array_arg("sums", np.float64, 4, writable=True, contiguous=True)
    parts, lanes = out.shape[1], current_target().lanes(dtype)
    require_shape(out, samples, parts if interleaved else 1, 2, channels)
    if not interleaved:
        for row in parallel(samples * channels, rows_per_task(length)):
            sample, channel = row // channels, row % channels
            totals = _Sums(x.data, grad).of_row(row * length, length, centres.at(sample)[channel])
            out.at(sample, 0, 0)[channel], out.at(sample, 0, 1)[channel] = totals
        return
    for task in parallel(samples * parts, rows_per_task(length // parts * channels)):
        sample, part = task // parts, task % parts
        for channel, mask in vectors(2 * channels, lanes):
            (out.at(sample, part) + channel).store(broadcast(0.0, lanes), mask)
        stop = length * (part + 1) // parts
        for first in loop(length * part // parts, stop, _ROWS_IN_REGISTERS):
            for channel, mask in vectors(channels, lanes):
                sums, centre = _Sums(x.data, grad), (centres.at(sample) + channel).load(lanes, mask)
                for row in loop(first, math.minimum(first + _ROWS_IN_REGISTERS, stop)):
                    sums.add((sample * length + row) * channels + channel, mask, centre)
                for which, total in enumerate((sums.plain, sums.product)):
                    place = out.at(sample, part, which) + channel
                    place.store(place.load(lanes, mask) + total.value, mask)


def _map_vector(
    out: Pointer, x: Pointer, grad: Pointer | None, at: Value, mask: Any, terms: Sequence[Value]
) -> None:
    lanes = current_target().lanes(x.dtype)
    values = fma((x + at).load(lanes, mask) - terms[0], terms[1], terms[2])
    if grad is not None:
        values = fma((grad + at).load(lanes, mask), terms[3], values)
    (out + at).store(values, mask)


def _map_all(x: Array, grad: Pointer | None, table: Array, interleaved: bool) -> None:
    """Declare the argument `out`, and fill it."""
    samples, dtype = x.shape[0], x.data.dtype
    count, lanes = 3 + (grad is not None), current_target().lanes(dtype)
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    require_shape(out, *x.shape)
    _, rows, width = x.shape
    for start, stop in parallel_ranges(samples * rows, rows_per_task(width)):
        for sample in loop(start // rows, (stop - 1) // rows + 1):
            base, places = sample * rows, [table.at(sample, each) for each in range(count)]
            for row in loop(math.maximum(start, base), math.minimum(stop, base + rows)):
                terms = [] if interleaved else [place[row - base] for place in places]
                for index, mask in vectors(width, lanes):
                    if interleaved:
                        terms = [(place + index).load(lanes, mask) for place in places]
                    _map_vector(out.data, x.data, grad, row * width + index, mask, terms)


@kernel
def affine_kernel(dtype: DType, interleaved: bool, with_grad: bool) -> None:
    """`run(x, [grad], terms, out)`: `(x - terms[0]) * terms[1] + terms[2] [+ grad * terms[3]]`."""
    x, grad = _data_args(dtype, with_grad)
    samples, channels, _ = _sizes(x, interleaved)
    table = _table_arg("terms", compute_dtype(dtype), 3 + with_grad, samples, channels)
    _map_all(x, grad, table, interleaved)


@kernel
def frozen_kernel(dtype: DType, interleaved: bool, given: DType, present: tuple[bool, ...]) -> None:
    """`run(x, eps, [mean], variance, [weight], [bias], out)`: all of inference in one call."""
    x, _ = _data_args(dtype, False)
    channels, type = _sizes(x, interleaved)[1], value_type(dtype)
    eps, lanes = scalar_arg("eps", type), current_target().lanes(dtype)
    arrays = [array_arg("a parameter", given, 1, contiguous=True) if on else None for on in present]
    for array in filter(None, arrays):
        require_shape(array, channels)
    terms = scratch(compute_dtype(dtype), 3 * channels)
    for at, mask in vectors(channels, lanes):
        mean, variance, weight, bias = (
            cast(
                default if array is None else (array.data + at).load(lanes, mask),
                type.vector(lanes),
            )
            for array, default in zip(arrays, (0, 1, 1, 0), strict=True)
        )
        for row, term in enumerate((mean, weight / math.sqrt(variance + eps), bias)):
            (terms + row * channels + at).store(term, mask)
    _map_all(x, None, x._replace(data=terms, strides=(cast(0, i64), channels)), interleaved)


def _batch_totals(channels: Value) -> Callable[[Value], list[Value]]:
    """Declare `sums`, from `sums_kernel`. The function adds up a channel's over the batch."""
    sums = array_arg("sums", np.float64, 4, contiguous=True)
    require_shape(sums, *sums.shape[:2], 2, channels)

    def totals(channel: Value) -> list[Value]:
        found = [Var(0.0), Var(0.0)]
        for part in loop(sums.shape[0] * sums.shape[1]):
            for which, total in enumerate(found):
                total.value += sums.data[(2 * part + which) * channels + channel]
        return [total.value for total in found]

    return totals


def _vector_arg(name: str, dtype: DType, channels: Value, *, writable: bool = False) -> Array:
    array = array_arg(name, dtype, 1, writable=writable)
    require_shape(array, channels)
    return array


def _terms_arg(dtype: DType, count: int) -> Array:
    terms = array_arg("terms", compute_dtype(dtype), 3, writable=True)
    require_shape(terms, 1, count, terms.shape[2])
    return terms


@kernel
def batch_terms_kernel(dtype: DType, given: DType) -> None:
    """`run(terms, sums, centres, weight, bias, count, eps, means, scales, variances)`.

    It works out batch norm's `terms` for `affine_kernel`, and the moments.
    """
    terms = _terms_arg(dtype, 3)
    totals, channels = _batch_totals(terms.shape[2]), terms.shape[2]
    centres = _vector_arg("centres", f64.dtype, channels)
    affine = [_vector_arg(name, given, channels) for name in ("weight", "bias")]
    count, eps = scalar_arg("count", f64), scalar_arg("eps", f64)
    moments = [
        _vector_arg(name, compute_dtype(dtype), channels, writable=True)
        for name in ("means", "scales", "variances")
    ]
    for channel in loop(channels):
        offset, square = (total / count for total in totals(channel))
        mean = centres.at(channel).load() + offset
        variance = math.maximum(square - offset * offset, 0.0)
        scale, (gain, shift) = 1 / math.sqrt(variance + eps), (a.at(channel).load() for a in affine)
        for row, term in enumerate((mean, scale * gain, shift)):
            terms.at(0, row, channel).store(term)
        for array, moment in zip(moments, (mean, scale, variance), strict=True):
            array.at(channel).store(moment)


@kernel
def batch_backward_terms_kernel(dtype: DType, given: DType, moments: DType) -> None:
    """`run(terms, sums, means, scales, weight, count, of_weight, of_bias)`, for the gradients."""
    terms = _terms_arg(dtype, 4)
    totals, channels = _batch_totals(terms.shape[2]), terms.shape[2]
    means, scales = (
        _vector_arg("means", f64.dtype, channels),
        _vector_arg("scales", moments, channels),
    )
    weight, count = _vector_arg("weight", given, channels), scalar_arg("count", f64)
    results = [_vector_arg(n, given, channels, writable=True) for n in ("of_weight", "of_bias")]
    for channel in loop(channels):
        (plain, product), scale = totals(channel), cast(scales.at(channel).load(), f64)
        factor = scale * weight.at(channel).load()
        share = -factor / count
        found = (means.at(channel).load(), share * product * scale * scale, share * plain, factor)
        for row, term in enumerate(found):
            terms.at(0, row, channel).store(term)
        for array, gradient in zip(results, (product * scale, plain), strict=True):
            array.at(channel).store(gradient)


@kernel
def group_kernel(dtype: DType) -> None:
    """`run(x, affine, groups, eps, out, moments)`: both sweeps while a group is in the cache."""
    x, _ = _data_args(dtype, False)
    samples, channels, length = x.shape
    affine = array_arg("affine", np.float64, 2, contiguous=True)
    groups, eps = scalar_arg("groups", i64), scalar_arg("eps", f64)
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    moments = array_arg("moments", np.float64, 3, writable=True, contiguous=True)
    require((groups > 0) & (channels % groups == 0), "the groups must divide the channels")
    require_shape(affine, 2, channels)
    require_shape(out, *x.shape)
    require_shape(moments, 2, samples, groups)
    type, size = value_type(dtype), channels // groups
    count = size * length
    for group in parallel(samples * groups, rows_per_task(count)):
        first = cast((x.data + group * count).load(1, count > 0), f64)
        plain, square = _Sums(x.data, None).of_row(group * count, count, first)
        offset = plain / count
        scale = 1 / math.sqrt(math.maximum(square / count - offset * offset, 0.0) + eps)
        moments.at(0)[group], moments.at(1)[group] = first + offset, scale
        for member in loop(size):
            channel = group % groups * size + member
            exact = (first + offset, scale * affine.at(0)[channel], affine.at(1)[channel])
            terms, start = [cast(each, type) for each in exact], group * count + member * length
            for index, mask in vectors(length, current_target().lanes(dtype)):
                _map_vector(out.data, x.data, None, start + index, mask, terms)


@kernel
def group_terms_kernel(dtype: DType) -> None:
    """`run(sums, centres, weight, bias, length, eps, terms, means, scales)`, between the sweeps.

    The first two are as in `sums_kernel`, with one centre for all of a group.
    """
    sums = array_arg("sums", np.float64, 4, contiguous=True)
    samples, parts, _, channels = sums.shape
    centres = _table_arg("centres", np.float64, 1, samples, channels)
    affine = [array_arg(name, dtype, 1) for name in ("weight", "bias")]
    length, eps = scalar_arg("length", i64), scalar_arg("eps", f64)
    terms, means, scales = (
        array_arg(name, dtype, rank, writable=True)
        for name, rank in (("terms", 3), ("means", 2), ("scales", 2))
    )
    groups = means.shape[1]
    require((groups > 0) & (channels % groups == 0), "the groups must divide the channels")
    require_shape(sums, samples, parts, 2, channels)
    require_shape(terms, 3, samples, channels)
    for first, second in zip(affine, (means, scales), strict=True):
        require_shape(first, channels)
        require_shape(second, samples, groups)
    size = channels // groups
    for sample in loop(samples):
        for group in loop(groups):
            plain, square = Var(0.0), Var(0.0)
            for part in loop(parts):
                for channel in loop(group * size, (group + 1) * size):
                    plain.value += sums.at(sample, part, 0)[channel]
                    square.value += sums.at(sample, part, 1)[channel]
            offset = plain.value / (size * length)
            variance = math.maximum(square.value / (size * length) - offset * offset, 0.0)
            mean, scale = centres.at(sample)[group * size] + offset, 1 / math.sqrt(variance + eps)
            means.at(sample, group).store(mean)
            scales.at(sample, group).store(scale)
            for channel in loop(group * size, (group + 1) * size):
                gain, shift = (each.at(channel).load() for each in affine)
                for row, term in enumerate((mean, scale * gain, shift)):
                    terms.at(row, sample, channel).store(term)


@kernel
def group_backward_kernel(dtype: DType) -> None:
    """`run(x, grad, gain, moments, out, sums)`. `sums` gets each channel's sums, as `_Sums` has."""
    x, grad = _data_args(dtype, True)
    samples, channels, length = x.shape
    gain = array_arg("gain", np.float64, 1, contiguous=True)
    moments = array_arg("moments", np.float64, 3, contiguous=True)
    out = array_arg("out", dtype, 3, writable=True, contiguous=True)
    sums = array_arg("sums", np.float64, 3, writable=True, contiguous=True)
    groups, type = moments.shape[2], value_type(dtype)
    require((groups > 0) & (channels % groups == 0), "the groups must divide the channels")
    require_shape(gain, channels)
    require_shape(moments, 2, samples, groups)
    require_shape(out, *x.shape)
    require_shape(sums, 2, samples, channels)
    size = channels // groups
    for group in parallel(samples * groups, rows_per_task(size * length)):
        mean, scale = moments.at(0)[group], moments.at(1)[group]
        offset, slope, first = Var(0.0), Var(0.0), group * size
        gains = gain.data + (group % groups * size - first)
        for row in loop(first, first + size):
            plain, product = _Sums(x.data, grad).of_row(row * length, length, mean)
            sums.at(0)[row], sums.at(1)[row] = plain, product
            offset.value += plain * gains[row]
            slope.value += product * gains[row]
        share = -scale / (size * length)
        for row in loop(first, first + size):
            exact = (
                mean,
                share * slope.value * scale * scale,
                share * offset.value,
                scale * gains[row],
            )
            terms = [cast(each, type) for each in exact]
            for index, mask in vectors(length, current_target().lanes(dtype)):
                _map_vector(out.data, x.data, grad, row * length + index, mask, terms)


def count_parts(samples: int, size: int) -> int:
    """How many partial sums each sample of an interleaved array gets."""
    return min(size // _LEAST_PART, _MOST_PARTS) // samples or 1


class _Sweeps:
    """An input, and perhaps its result's gradient, in the form that the kernels take."""

    def __init__(self, x: np.ndarray, grad: np.ndarray | None, channels_last: bool) -> None:
        self.samples, self.channels = samples, channels = x.shape[:2]
        self.length = length = prod(x.shape[2:])
        self.interleaved = channels_last or length == 1
        self.shape, self.variant = x.shape, (x.dtype, self.interleaved, grad is not None)
        self.arrays = []
        for array in (x,) if grad is None else (x, grad):
            planes = array.reshape(samples, channels, length)
            self.arrays.append(contiguous(planes.swapaxes(1, 2) if self.interleaved else planes))

    def first_values(self) -> np.ndarray:
        """An element of each channel of each sample. Sums relative to it do not cancel."""
        x = self.arrays[0]
        if not self.length:
            return np.zeros((self.samples, self.channels))
        return x[:, 0] if self.interleaved else x[:, :, 0]

    def partial_sums(self, centres: np.ndarray) -> np.ndarray:
        """What `sums_kernel` gives. With one row of `centres`, a part may span samples."""
        arrays, is_shared = self.arrays, len(centres) == 1
        if is_shared and self.interleaved:
            shape = (1, self.samples * self.length, self.channels)
            arrays = [each.reshape(shape) for each in arrays]
        samples, parts = len(arrays[0]), 1
        if self.interleaved and samples:
            # A part's sums take as much memory as four rows.
            parts = min(count_parts(samples, arrays[0].size), arrays[0].shape[1] // 4 or 1)
        sums = np.empty((samples, parts, 2, self.channels))
        sums_kernel(*self.variant)(*arrays, np.array(centres, np.float64, order="C")[:, None], sums)
        return sums

    def sums(self, centres: np.ndarray) -> np.ndarray:
        """`(2, samples, channels)`."""
        totals: np.ndarray = self.partial_sums(centres).sum(1).swapaxes(0, 1)
        return totals

    def mapped(self, rows: int, *terms: Any) -> np.ndarray:
        x = self.arrays[0]
        table = np.empty((rows, len(terms), self.channels), compute_dtype(x.dtype))
        for index, term in enumerate(terms):
            table[:, index] = term
        return self.mapped_by(table)

    def mapped_by(self, table: np.ndarray) -> np.ndarray:
        x = self.arrays[0]
        out = empty(x.shape, x.dtype)
        affine_kernel(*self.variant)(*self.arrays, table, out)
        return self.restored(out)

    def restored(self, out: np.ndarray) -> np.ndarray:
        """A kernel's result with the axes of the input."""
        return (out.swapaxes(1, 2) if self.interleaved else out).reshape(self.shape)


def _double(array: np.ndarray | None, default: float = 0.0) -> Any:
    return default if array is None else array.astype(np.float64)


def inverse_deviation(variance: np.ndarray, eps: float) -> np.ndarray:
    return 1 / np.sqrt(_double(variance) + eps)


def frozen_norm(
    x: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    mean: np.ndarray | None,
    variance: np.ndarray,
    eps: float,
    channels_last: bool,
) -> np.ndarray:
    """Batch norm with given statistics. The four vectors share a dtype."""
    sweeps = _Sweeps(x, None, channels_last)
    out, parameters = empty(sweeps.arrays[0].shape, x.dtype), (mean, variance, weight, bias)
    given = [contiguous(each) for each in parameters if each is not None]
    present = (mean is not None, True, weight is not None, bias is not None)
    run = frozen_kernel(x.dtype, sweeps.interleaved, variance.dtype, present)
    run(sweeps.arrays[0], eps, *given, out)
    return sweeps.restored(out)


def batch_norm(
    x: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    eps: float,
    channels_last: bool,
) -> tuple[np.ndarray, ...]:
    """The result, and the mean, inverse deviation and variance of each channel."""
    sweeps = _Sweeps(x, None, channels_last)
    first, channels = _double(sweeps.first_values()[:1]), sweeps.channels
    given = (weight if weight is not None else bias if bias is not None else x).dtype
    terms = np.empty((1, 3, channels), compute_dtype(x.dtype))
    moments = [np.empty(channels, terms.dtype) for _ in range(3)]
    batch_terms_kernel(x.dtype, given)(
        *(terms, sweeps.partial_sums(first), first[0]),
        np.ones(channels, given) if weight is None else weight,
        np.zeros(channels, given) if bias is None else bias,
        *(sweeps.samples * sweeps.length, eps, *moments),
    )
    return sweeps.mapped_by(terms), *moments


def batch_norm_backward(
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray | None,
    mean: np.ndarray,
    scale: np.ndarray,
    from_batch: bool,
    channels_last: bool,
) -> tuple[np.ndarray, ...]:
    """The gradients of the input, weight and bias."""
    sweeps, mean = _Sweeps(x, grad, channels_last), _double(mean)
    terms = np.empty((1, 4, sweeps.channels), compute_dtype(x.dtype))
    weight = np.ones(sweeps.channels, terms.dtype) if weight is None else weight
    results = [np.empty(sweeps.channels, weight.dtype) for _ in range(2)]
    batch_backward_terms_kernel(x.dtype, weight.dtype, scale.dtype)(
        *(terms, sweeps.partial_sums(mean[None]), mean, scale, weight),
        *(sweeps.samples * sweeps.length, *results),
    )
    if from_batch:
        return sweeps.mapped_by(terms), *results
    return _Sweeps(grad, None, channels_last).mapped(1, 0, terms[0, 3], 0), *results


def _group_means(values: np.ndarray, groups: int, length: int) -> Any:
    """From sums for each channel, the mean of its group."""
    size = values.shape[-1] // groups
    totals = values.reshape(*values.shape[:-1], groups, size).sum(-1)
    return (totals / (size * length)).repeat(size, -1)


def group_norm(
    x: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    groups: int,
    eps: float,
    channels_last: bool,
) -> tuple[np.ndarray, ...]:
    """The result, and the mean and inverse deviation of each group of each sample."""
    sweeps = _Sweeps(x, None, channels_last)
    samples, channels, size = sweeps.samples, sweeps.channels, sweeps.channels // groups
    affine = np.empty((2, channels))
    affine[0], affine[1] = 1 if weight is None else weight, 0 if bias is None else bias
    if not (channels_last and size):
        planes = sweeps.arrays[0].reshape(samples, channels, sweeps.length)
        out, moments = empty(planes.shape, x.dtype), np.empty((2, samples, groups))
        group_kernel(x.dtype)(planes, affine, groups, eps, out, moments)
        return out.reshape(x.shape), moments[0], moments[1]
    first = _double(sweeps.first_values()[:, ::size]).repeat(size, 1)
    offset, square = _group_means(sweeps.sums(first), groups, sweeps.length)
    mean, scale = first + offset, inverse_deviation(np.maximum(square - offset * offset, 0), eps)
    out = sweeps.mapped(samples, mean, scale * affine[0], affine[1])
    return out, mean[:, ::size].copy(), scale[:, ::size].copy()


def group_norm_backward(
    grad: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray | None,
    mean: np.ndarray,
    scale: np.ndarray,
    channels_last: bool,
) -> tuple[np.ndarray, ...]:
    """The gradients of the input, weight and bias."""
    sweeps, groups = _Sweeps(x, grad, channels_last), mean.shape[1]
    gain, moments = (
        np.full(sweeps.channels, _double(weight, 1.0)),
        np.array([mean, scale], np.float64),
    )
    mean, scale = moments.repeat(sweeps.channels // groups, 2)
    if sweeps.interleaved:
        sums = sweeps.sums(mean)
        offset, slope = _group_means(sums * gain, groups, sweeps.length)
        out = sweeps.mapped(sweeps.samples, mean, -slope * scale**3, -offset * scale, scale * gain)
    else:
        out, sums = empty(sweeps.arrays[0].shape, x.dtype), np.empty((2, *mean.shape))
        group_backward_kernel(x.dtype)(*sweeps.arrays, gain, moments, out, sums)
        out = sweeps.restored(out)
    # Empty groups have no scale.
    return out, (sums[1] * scale if x.size else sums[1]).sum(0), sums[0].sum(0)
