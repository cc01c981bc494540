import numpy as np

import opweave as torch
from tests.operators.table import Entry, T, call

DTYPES = (torch.float32, torch.float64, torch.bfloat16)


def keys(distance, a):
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    return np.select([distance < 1, distance < 2], [near, far])


def matrix(size, count, pace, mode, align_corners, antialias):
    """The weight of each position of an axis in each result."""
    steps, positions = np.arange(count), np.arange(-3, size + 3)
    if mode.startswith("nearest"):
        return np.eye(size)[((steps + 0.5 * (mode != "nearest")) * pace).astype(int)]
    centres = np.linspace(0, size - 1, count) if align_corners else (steps + 0.5) * pace - 0.5
    distance = abs(centres[:, None] - positions) / (max(pace, 1) if antialias else 1)
    weights = np.maximum(1 - distance, 0)
    if mode == "bicubic":
        weights = keys(distance, -0.5 if antialias else -0.75)
    if mode == "lanczos":
        weights = np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)
    if antialias:
        return weights[:, 3:-3] / weights[:, 3:-3].sum(1, keepdims=True)
    return weights @ np.eye(size)[positions.clip(0, size - 1)]


def interpolate(x, size=None, factor=None, mode="nearest", align_corners=None, antialias=False):
    for axis, old in enumerate(x.shape[2:], 2):
        count = size[axis - 2] if size else int(old * factor)
        pace = 1 / factor if factor else old / count
        weights = matrix(old, count, pace, mode, align_corners, antialias)
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ weights.T, -1, axis)
    return x


def grid_sample(x, grid, mode="bilinear", padding="zeros", align_corners=False):
    """Through an explicitly padded input."""
    margin, rank = 12, x.ndim - 2
    reflection = "reflect" if align_corners else "symmetric"
    style = {"zeros": "constant", "border": "edge", "reflection": reflection}[padding]
    out = np.pad(x, [(0, 0)] * 2 + [(margin, margin)] * rank, style)
    points = grid.reshape(len(x), -1, rank)
    out = np.repeat(out[:, None], points.shape[1], 1)
    for axis, size in enumerate(x.shape[:1:-1]):
        place = (points[..., axis] + 1) / 2 * (size - align_corners) - 0.5 * (not align_corners)
        distance = abs(place[..., None] - np.arange(-margin, size + margin))
        shapes = {"bilinear": np.maximum(1 - distance, 0), "nearest": distance < 0.5}
        out = np.einsum("np...w,npw->np...", out, shapes.get(mode, keys(distance, -0.75)))
    return out.swapaxes(1, 2).reshape(*x.shape[:2], *grid.shape[1:-1])


def affine_grid(theta, size, align_corners=False):
    axes = [np.linspace(-1, 1, n) * (1 if align_corners else 1 - 1 / n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return np.einsum("...j,nij->n...i", points, theta)


def unfold(x, width, dilation=1, padding=0, stride=1):
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(padding, padding)] * 2)
    extent = [dilation * (each - 1) + 1 for each in width]
    windows = np.lib.stride_tricks.sliding_window_view(x, extent, (-2, -1))
    windows = windows[..., ::stride, ::stride, ::dilation, ::dilation]
    columns = np.moveaxis(windows, (-2, -1), (-4, -3))
    return columns.reshape(*x.shape[:-3], x.shape[-3] * np.prod(width), -1)


def fold(x, size, *options):
    basis = unfold(np.eye(np.prod(size)).reshape(-1, 1, *size), *options)
    columns = x.reshape(*x.shape[:-2], -1, *basis.shape[1:])
    return np.einsum("...kl,pkl->...p", columns, basis).reshape(*columns.shape[:-2], *size)


IMAGE, POINTS = T(2, 2, 5, 9), T(2, 2, 3, 2, low=-1.9, high=1.9)
ENTRIES = [
    Entry(
        "nn.functional.interpolate",
        interpolate,
        [
            call(T(2, 2, 4), [7]),
            call(IMAGE, None, 2.0),
            call(T(1, 2, 2, 3, 4), [3, 2, 5], None, "nearest-exact"),
            call(T(2, 2, 5), None, 1.7, "linear"),
            call(IMAGE, [7, 19], None, "bilinear", True),
            call(T(1, 1, 2, 3, 4), [3, 2, 5], None, "trilinear"),
            call(IMAGE, [8, 4], None, "bicubic"),
            *(
                call(IMAGE, [7, 4], None, m, antialias=True)
                for m in ("bilinear", "bicubic", "lanczos")
            ),
            call(T(0, 2, 3), [4]),
        ],
        DTYPES,
        errors=[
            (ValueError, call(IMAGE)),
            (ValueError, call(IMAGE, [3])),
            (ValueError, call(IMAGE, 3, align_corners=True)),
            (ValueError, call(IMAGE, 3, antialias=True)),
            (NotImplementedError, call(IMAGE, 3, mode="linear")),
            (RuntimeError, call(IMAGE, 0)),
        ],
    ),
    Entry(
        "nn.functional.grid_sample",
        grid_sample,
        [
            call(IMAGE, POINTS),
            call(IMAGE, POINTS, "bilinear", "reflection", True),
            call(IMAGE, POINTS, "nearest", "border"),
            call(IMAGE, POINTS, "bicubic", "reflection"),
            call(T(1, 2, 2, 3, 4), T(1, 2, 1, 2, 3, low=-1.2, high=1.2), "bilinear", "border"),
        ],
        DTYPES[:2],
        errors=[(ValueError, call(IMAGE, POINTS, "cubic")), (RuntimeError, call(IMAGE, IMAGE))],
    ),
    Entry(
        "nn.functional.affine_grid",
        affine_grid,
        [call(T(2, 2, 3), [2, 1, 3, 4]), call(T(1, 3, 4), [1, 1, 2, 3, 4], True)],
        DTYPES,
        errors=[(ValueError, call(T(2, 3, 3), [2, 1, 3, 4]))],
    ),
    Entry(
        "nn.functional.unfold",
        unfold,
        [call(IMAGE, (2, 3)), call(T(2, 5, 6), (3, 2), 2, 1, 2)],
        DTYPES,
        errors=[(RuntimeError, call(IMAGE, 6)), (RuntimeError, call(IMAGE, 2, 0))],
    ),
    Entry(
        "nn.functional.fold",
        fold,
        [call(T(2, 12, 4), (3, 4), (2, 3)), call(T(6, 6), (5, 6), (3, 2), 2, 1, 2)],
        DTYPES,
        errors=[(RuntimeError, call(T(2, 12, 5), (3, 4), (2, 3)))],
    ),
]
