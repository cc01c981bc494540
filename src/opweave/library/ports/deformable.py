"""torchvision's deformable convolution (Dai and others, 2017), as sampling and a product."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.library.ports.defining import port, require, widened

_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, "
    "SymInt groups, SymInt offset_groups, bool use_mask"
)


class _Problem:
    """Tensors here are [N, offset groups, channels of a group or 1, taps * output pixels]."""

    def __init__(
        self, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *rest: Any
    ) -> None:
        strides, pads, dilations, (groups, sets, use_mask) = (
            rest[:2],
            rest[2:4],
            rest[4:6],
            rest[6:],
        )
        require(input.ndim == weight.ndim == 4, "the input and the weight need 4 dimensions")
        require(
            min(*strides, *dilations, groups, sets) > 0 <= min(pads),
            "strides, dilations and groups must be positive, and padding not negative",
        )
        batch, channels, *self.sizes = input.shape
        outputs, _, *window = weight.shape
        require(
            weight.shape[1] * groups == channels and not outputs % groups and not channels % sets,
            f"an input of {input.shape} and a weight of {weight.shape} do not fit {groups} groups "
            f"and {sets} offset groups",
        )
        axes = list(zip(self.sizes, window, strides, pads, dilations, strict=True))
        plane = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
        require(min(*plane, *self.sizes) > 0, f"an input of {input.shape} is too small")
        taps, pixels = window[0] * window[1], plane[0] * plane[1]
        expected = [
            ("offset", offset, (batch, 2 * sets * taps, *plane)),
            ("bias", bias, (outputs,)),
        ]
        expected += [("mask", mask, (batch, sets * taps, *plane))] if use_mask else []
        for name, given, shape in expected:
            require(given.shape == shape, f"the {name} must be {list(shape)}, not {given.shape}")

        self.out_shape, flat = (batch, outputs, *plane), (batch, sets, 1, taps * pixels)
        self.pixels = widened(input).flatten(2).unflatten(1, (sets, channels // sets))
        self.sampled_shape = (*self.pixels.shape[:3], taps * pixels)
        self.weight = widened(weight).flatten(1).unflatten(0, (groups, outputs // groups))
        self.matrix_shape = (batch, groups, self.weight.shape[2], pixels)
        self.mask: Any = widened(mask).reshape(flat) if use_mask else 1
        self.offset_shape = (batch, sets, *window, 2, *plane)
        down, across = (
            aten.arange(k)[:, None] * d + aten.arange(count) * s - p
            for count, (_, k, s, p, d) in zip(plane, axes, strict=True)
        )
        dy, dx = widened(offset).reshape(self.offset_shape).unbind(4)
        self.y = (dy + down[:, None, :, None]).reshape(flat)
        self.x = (dx + across[:, None, :]).reshape(flat)

    def corners(self) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """The index of a pixel around each sample, its weight, and that weight's two slopes."""
        height, width = self.sizes
        top, left = self.y.floor(), self.x.floor()
        for down, across in product((0, 1), repeat=2):
            row, column = top + down, left + across
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = (row.long() * width + column.long()).where(inside, 0)
            by_row = (1 - (self.y - row).abs()).where(inside, 0)
            by_column = (1 - (self.x - column).abs()).where(inside, 0)
            slopes = by_column * (2 * down - 1), by_row * (2 * across - 1)
            yield index.expand(self.sampled_shape), by_row * by_column, *slopes


@port(f"torchvision::deform_conv2d({_ARGUMENTS}) -> Tensor")
def deform_conv2d(input: Tensor, *rest: Any) -> Tensor:
    problem = _Problem(input, *rest)
    sampled = problem.pixels.new_zeros(problem.sampled_shape)
    for index, share, _, _ in problem.corners():
        sampled.addcmul_(problem.pixels.gather(3, index), share * problem.mask)
    out = (problem.weight @ sampled.view(problem.matrix_shape)).reshape(problem.out_shape)
    return (out + widened(rest[3])[:, None, None]).to(input.dtype)


@port(
    f"torchvision::_deform_conv2d_backward(Tensor grad, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def _deform_conv2d_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    problem, use_mask, grad = _Problem(*arguments), arguments[-1], widened(grad)
    by_group = grad.flatten(2).unflatten(1, problem.weight.shape[:2])
    of_masked = (problem.weight.mT @ by_group).reshape(problem.sampled_shape)
    of_sampled, sampled = of_masked * problem.mask, aten.zeros_like(of_masked)
    of_input, of_y, of_x = map(aten.zeros_like, (problem.pixels, problem.y, problem.x))
    for index, share, slope_y, slope_x in problem.corners():
        values = problem.pixels.gather(3, index)
        sampled.addcmul_(values, share)
        of_input.scatter_add_(3, index, of_sampled * share)
        of_share = (of_sampled * values).sum(2, keepdim=True)
        of_y.addcmul_(of_share, slope_y)
        of_x.addcmul_(of_share, slope_x)
    of_weight = (by_group @ (sampled * problem.mask).reshape(problem.matrix_shape).mT).sum(0)
    one_axis = problem.offset_shape[:4] + problem.offset_shape[5:]
    of_offset = aten.stack([of_y.reshape(one_axis), of_x.reshape(one_axis)], 4)
    of_mask = (of_masked * sampled).sum(2) if use_mask else aten.zeros_like(arguments[3])
    results = of_input, of_weight, of_offset, of_mask, grad.sum((0, 2, 3))
    pairs = zip(results, arguments, strict=False)
    return tuple(result.reshape(given.shape).to(given.dtype) for result, given in pairs)
