"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6)."""

from __future__ import annotations

from collections.abc import Callable
from math import sqrt
from typing import NamedTuple

from opweave.core.tensor import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9


class Probe(NamedTuple):
    """The objective at some distance along the line."""

    distance: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Probe, b: Probe, low: float, high: float) -> float:
    """Where, from `low` to `high`, the cubic that fits two probes is least."""
    a, b = sorted((a, b), key=lambda probe: probe.distance)
    if width := b.distance - a.distance:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        if (discriminant := bend * bend - a.slope * b.slope) >= 0:
            root = sqrt(discriminant)
            if divisor := b.slope - a.slope + 2 * root:
                best = b.distance - width * (b.slope + root - bend) / divisor
                if best == best:  # an infinite loss gives NaN
                    return min(max(best, low), high)
    return (low + high) / 2


def strong_wolfe(
    probe: Callable[[float], Probe], start: Probe, guess: float, resolution: float, budget: int
) -> Probe:
    """An acceptable point, or the best found in `budget` further probes or at this `resolution`."""

    def overshoots(point: Probe) -> bool:
        return not point.loss <= start.loss + _DECREASE * point.distance * start.slope

    def is_flat(point: Probe) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Walk outwards until a minimum lies between the last two points.
    previous, point, used = start, probe(guess), 0
    while used < budget:
        if overshoots(point) or (used > 1 and point.loss >= previous.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.distance + 0.01 * (point.distance - previous.distance)
        further = _cubic_minimum(previous, point, nearest, 10 * point.distance)
        previous, point, used = point, probe(further), used + 1
    else:
        previous = start

    # Then close in on it.
    best, other = (point, previous) if point.loss < previous.loss else (previous, point)
    was_at_edge = False
    for _ in range(budget - used):
        low, high = sorted((best.distance, other.distance))
        if high - low < resolution:
            break
        distance, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_at_edge = min(distance - low, high - distance) < margin
        if is_at_edge and (was_at_edge or distance in (low, high)):
            distance, is_at_edge = min(max(distance, low + margin), high - margin), False
        point, was_at_edge = probe(distance), is_at_edge
        if overshoots(point) or point.loss >= best.loss:
            other = point
        elif is_flat(point):
            return point
        else:
            if point.slope * (other.distance - best.distance) >= 0:
                other = best
            best = point
        if other.loss < best.loss:
            best, other = other, best
    return best
