"""Tells a model's refusal of some sizes from a failure to trace it, and explains the latter."""

from __future__ import annotations

import dis
import re
from collections import Counter
from collections.abc import Callable
from math import inf

from opweave.core.symbolic import Guard, GuardOnDataDependentSymNode, Symbol
from opweave.core.symbolic.facts import Interval
from opweave.core.symbolic.regions import Region
from opweave.export.dynamic_shapes import ConstraintViolationError, Sizes

_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError)
# An error from these says that the code can't be traced, not that it refuses the sizes.
_TRACING = (
    *("opweave.export", "opweave.fake", "opweave.func", "opweave.fx", "opweave.onnx"),
    *("opweave.core.tensor", "opweave.core.dispatch.interpreters"),
    *("opweave.operators.numpy_exchange", "opweave.operators.dlpack"),
)
_TRACED_TYPES = re.compile("Sym(Int|Float|Bool)|(Fake|Functional)Tensor")


class Unbounded(Exception):
    """Some sizes can't be given a graph. `guards` led there, the latest first."""

    def __init__(self, reason: str, *, is_over_limit: bool = False) -> None:
        super().__init__(reason)
        self.is_over_limit = is_over_limit
        self.guards: list[Guard] = []

    @property
    def culprit(self) -> Guard:
        """The earliest guard of the line that asks most, as a loop's does."""
        lines = Counter((each.filename, each.lineno) for each in self.guards)
        line = lines.most_common(1)[0][0]
        return next(x for x in reversed(self.guards) if (x.filename, x.lineno) == line)


def _raiser(error: BaseException) -> tuple[str, bool]:
    """The module that an error comes from, and whether a `raise` there made it."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    frame = last.tb_frame
    is_deliberate = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return str(frame.f_globals.get("__name__")), is_deliberate


def is_refusal(error: Exception) -> bool:
    """Whether an eager call would raise too."""
    module, is_deliberate = _raiser(error)
    if not module.startswith("opweave."):
        return is_deliberate or not _TRACED_TYPES.search(str(error))
    is_unsupported = isinstance(error, NotImplementedError | GuardOnDataDependentSymNode)
    return isinstance(error, _REFUSALS) and not is_unsupported and not module.startswith(_TRACING)


def is_ours(error: Exception) -> bool:
    return _raiser(error)[0].startswith("opweave.")


def _furthest(holds: Callable[[int], bool], limit: int) -> int:
    """The largest step up to `limit` that holds, if all smaller ones do."""
    good, bad = 0, limit + 1
    while bad - good > 1:
        step = min(2 * good + 1, (good + bad) // 2)
        good, bad = (step, bad) if holds(step) else (good, step)
    return good


def advice(failure: Unbounded, sizes: Sizes, region: Region) -> ConstraintViolationError:
    """The error for a failure, with ranges around the example that avoid it."""
    guard = failure.culprit
    symbols = sorted(guard.expr.free_symbols, key=lambda each: each.key)
    box: dict[Symbol, Interval] = {each: (size, size) for each, size in sizes.point.items()}
    remedies = []
    for symbol in symbols:
        low, high = box[symbol] = _widest(symbol, box, sizes, region)
        if low == high and failure.is_over_limit and high < region.ranges[symbol][1]:
            high += 1  # with a graph for each size
        limits = f"min={low}" + f", max={high}" * (high < inf)
        remedies.append(f"Dim({symbol.name!r}, {limits})" if low < high else f"a static {symbol}")
    return ConstraintViolationError(
        f"{guard.filename}:{guard.lineno} assumes that {guard.expr}, and {failure}. "
        f"It holds with {' and '.join(remedies)}. Or use torch.cond, while_loop or scan there"
    )


def _widest(
    symbol: Symbol, box: dict[Symbol, Interval], sizes: Sizes, region: Region
) -> tuple[int, float]:
    """The range around the example in which `symbol` provably takes the example's path."""
    asked = [each for each in sizes.env.decisions if symbol in each.free_symbols]

    def holds(low: int, high: float) -> bool:
        part = Region(box | {symbol: (low, high)}, *region.conditions)
        return all(part.implies(each, sizes.point) for each in asked)

    size, (low, high) = sizes.point[symbol], region.ranges[symbol]
    least = size - _furthest(lambda step: holds(size - step, size), size - int(low))
    if holds(size, high):
        return least, high
    return least, size + _furthest(
        lambda step: holds(size, size + step), int(min(high, 2**40)) - size
    )
