"""`assert_close`: compare tensors, numbers and containers of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opweave.core import dtypes
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.creation import tensor

Path = tuple[Any, ...]

# Relative and absolute. The other dtypes compare exactly.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
    dtypes.complex64: (1.3e-6, 1e-5),
    dtypes.complex128: (1e-7, 1e-7),
}
_NUMBERS = {bool: dtypes.bool, int: dtypes.int64, float: dtypes.float64, complex: dtypes.complex128}


class _Criteria(NamedTuple):
    allow_subclasses: bool
    tolerances: tuple[float, float] | None
    equal_nan: bool
    check_device: bool
    check_dtype: bool
    check_layout: bool
    check_stride: bool


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` throughout.

    The two are tensors, arrays or numbers, or sequences and mappings of them. Tolerances default
    by dtype. `msg` replaces the message, or is a function that rewrites it.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        missing = "rtol" if rtol is None else "atol"
        raise ValueError(f"give both rtol and atol or neither, but {missing} is missing")
    tolerances = None if rtol is None or atol is None else (rtol, atol)
    criteria = _Criteria(
        allow_subclasses,
        tolerances,
        equal_nan,
        check_device,
        check_dtype,
        check_layout,
        check_stride,
    )
    for path, problem in _problems(actual, expected, (), criteria):
        message = problem + _location(path)
        raise AssertionError(message if msg is None else msg(message) if callable(msg) else msg)


def _location(path: Path) -> str:
    steps = "".join(f"[{step!r}]" for step in path)
    return f"\n\nThe failure occurred for item {steps}" if path else ""


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _problems(
    actual: Any, expected: Any, path: Path, criteria: _Criteria
) -> Iterator[tuple[Path, str]]:
    if _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            yield path, f"The length of the sequences mismatch: {len(actual)} != {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=False)):
            yield from _problems(pair[0], pair[1], (*path, index), criteria)
    elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
        missing = [key for key in expected if key not in actual]
        extra = [key for key in actual if key not in expected]
        if missing or extra:
            yield path, f"The keys of the mappings do not match: missing {missing}, extra {extra}"
        for key in expected:
            yield from _problems(actual[key], expected[key], (*path, key), criteria)
    elif problem := _leaf_problem(actual, expected, path, criteria):
        yield path, problem


def _leaf_problem(actual: Any, expected: Any, path: Path, criteria: _Criteria) -> str | None:
    if actual is None or expected is None:
        return None if actual is expected else f"None mismatch: {actual} is not {expected}"
    actual, expected = (
        each.item() if isinstance(each, np.generic) else each for each in (actual, expected)
    )
    kinds = [_number_dtype(actual), _number_dtype(expected)]
    if kinds[0] and kinds[1] and (kinds[0] is dtypes.bool) == (kinds[1] is dtypes.bool):
        if criteria.check_dtype and kinds[0] is not kinds[1]:
            return _differing("type", type(actual), type(expected))
        if actual == expected:
            return None
        return _value_problem(np.array(actual), np.array(expected), (kinds[0], kinds[1]), criteria)
    related = isinstance(actual, type(expected)) or isinstance(expected, type(actual))
    if not criteria.allow_subclasses:
        related = type(actual) is type(expected)
    if not related or not isinstance(actual, Tensor | np.ndarray):
        raise TypeError(f"can't compare {type(actual)} with {type(expected)}{_location(path)}")
    first, second = (x if isinstance(x, Tensor) else tensor(x) for x in (actual, expected))
    return _tensor_problem(first, second, criteria)


def _number_dtype(value: Any) -> dtypes.dtype | None:
    return next((dtype for kind, dtype in _NUMBERS.items() if isinstance(value, kind)), None)


def _differing(attribute: str, actual: Any, expected: Any) -> str:
    return f"The values for attribute '{attribute}' do not match: {actual} != {expected}."


def _tensor_problem(actual: Tensor, expected: Tensor, criteria: _Criteria) -> str | None:
    for attribute, is_checked in (
        ("shape", True),
        ("layout", criteria.check_layout),
        ("device", criteria.check_device),
        ("dtype", criteria.check_dtype),
    ):
        first, second = getattr(actual, attribute), getattr(expected, attribute)
        if is_checked and first != second:
            return _differing(attribute, first, second)
    if criteria.check_stride and actual.stride() != expected.stride():
        return _differing("stride()", actual.stride(), expected.stride())
    if actual.is_meta or expected.is_meta:
        return None
    kinds = actual.dtype, expected.dtype
    return _value_problem(_values(actual), _values(expected), kinds, criteria)


def _values(source: Tensor) -> Array:
    wide = {"f": dtypes.float64, "c": dtypes.complex128}.get(source.dtype.kind, source.dtype)
    values: Array = source.detach().to(wide).numpy(force=True)
    return values


def _value_problem(
    actual: Array, expected: Array, kinds: tuple[dtypes.dtype, dtypes.dtype], criteria: _Criteria
) -> str | None:
    defaults = zip(*(_TOLERANCES.get(kind, (0.0, 0.0)) for kind in kinds), strict=True)
    rtol, atol = criteria.tolerances or map(max, defaults)
    shape = actual.shape
    unequal = np.flatnonzero(actual != expected)
    got, wanted = actual.reshape(-1)[unequal], expected.reshape(-1)[unequal]
    with np.errstate(all="ignore"):
        if all(kind.kind in "biu" for kind in kinds):
            # Python's integers neither wrap nor round.
            distance = np.abs(got.astype(object) - wanted.astype(object)).astype(float)
            size = np.abs(wanted.astype(float))
        else:
            distance, size = np.abs(got - wanted), np.abs(wanted)
        close = np.isfinite(distance) & (distance <= atol + rtol * size)
        if criteria.equal_nan:
            close |= (got != got) & (wanted != wanted)
        wrong, absolute, relative = unequal[~close], distance[~close], (distance / size)[~close]
    if not wrong.size:
        return None
    verdict = "close" if rtol or atol else "equal"
    if not shape:
        return (
            f"Scalars are not {verdict}!\n\nExpected {expected} but got {actual}.\n"
            f"Absolute difference: {absolute[0]} (up to {atol} allowed)\n"
            f"Relative difference: {relative[0]} (up to {rtol} allowed)"
        )
    lines = [
        f"Tensor-likes are not {verdict}!\n",
        f"Mismatched elements: {wrong.size} / {actual.size} ({wrong.size / actual.size:.1%})",
    ]
    for name, differences, allowed in (("absolute", absolute, atol), ("relative", relative, rtol)):
        worst = np.argmax(differences)
        index = tuple(map(int, np.unravel_index(wrong[worst], shape)))
        lines.append(
            f"Greatest {name} difference: {differences[worst]} at index {index} "
            f"(up to {allowed} allowed): expected {expected[index]} but got {actual[index]}"
        )
    return "\n".join(lines)
