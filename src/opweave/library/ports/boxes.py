"""torchvision's non-maximum suppression."""

from __future__ import annotations

import numpy as np

from opweave.core.tensor import Tensor
from opweave.library.ports.defining import port, port_as_unsupported, require, values_of
from opweave.operators.numpy_exchange import from_numpy

port_as_unsupported("torchvision::box_iou_rotated(Tensor boxes1, Tensor boxes2) -> Tensor")
port_as_unsupported("torchvision::qnms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


@port("torchvision::_cuda_version() -> int")
def _cuda_version() -> int:
    return -1


@port("torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The boxes, best first, that overlap no better box that is kept by more than the threshold."""
    require(
        scores.ndim == 1 and dets.shape == (len(scores), 4),
        f"nms takes boxes of [N, 4] and scores of [N], not {dets.shape} and {scores.shape}",
    )
    if not len(scores):
        return from_numpy(np.empty(0, np.int64))
    require(dets.dtype is scores.dtype, "dets should have the same type as scores")
    order = scores.detach().argsort(stable=True, descending=True).numpy()
    corners, kept = np.ascontiguousarray(values_of(dets)[order].T), []
    with np.errstate(all="ignore"):
        boxes = np.vstack([corners, np.multiply(*(corners[2:] - corners[:2]))])
        while order.size:
            kept.append(order[0])
            best, rest = boxes[:, :1], boxes[:, 1:]
            sides = np.minimum(best[2:4], rest[2:4]) - np.maximum(best[:2], rest[:2])
            shared = np.multiply(*np.maximum(sides, 0))
            overlaps = shared / (best[4] + rest[4] - shared) > np.float64(iou_threshold)
            order, boxes = order[1:], rest
            if overlaps.any():
                order, boxes = order[~overlaps], boxes.compress(~overlaps, axis=1)
    return from_numpy(np.array(kept, np.int64))
