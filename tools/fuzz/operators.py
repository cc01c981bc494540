"""What must hold of any call of an operator, eager or compiled."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

import opweave as torch
from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.overload import OpOverload
from tests.operators.harness import leaves
from tools.fuzz.calls import Calls
from tools.fuzz.supervision import Case
from tools.fuzz.values import MOST_ELEMENTS, Operand, map_leaves

# The errors that explain a bad argument. A failed bounds check is a `SystemError`.
REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, OverflowError, MemoryError)
_PRECISE = (torch.float32, torch.float64, torch.complex64, torch.int64, torch.int32, torch.bool)
_ABOUT_MEMORY = re.compile("empty|strided|resize|^set|view|alias")


@functools.cache
def _thresholds() -> list[tuple[Any, str, int]]:
    modules = [module for name, module in sys.modules.items() if name.startswith("opweave.")]
    return [
        (module, name, value)
        for module in modules
        for name, value in vars(module).items()
        if "NATIVE" in name and type(value) is int
    ]


@contextlib.contextmanager
def _small_tensors_in_kernels() -> Iterator[None]:
    """Lower the sizes under which NumPy does the work, which would hide the kernels from us."""
    for module, name, _ in _thresholds():
        setattr(module, name, 2)
    try:
        yield
    finally:
        for module, name, value in _thresholds():
            setattr(module, name, value)


def check_tensor(tensor: torch.Tensor) -> None:
    """Kernels trust that a tensor's array is what its sizes say, and lies in its storage."""
    if (array := tensor._array) is None:
        return
    assert array.shape == tuple(tensor.shape), f"{array.shape} is the array of {tensor.shape}"
    assert array.dtype == tensor.dtype.numpy, f"{array.dtype} is the array of {tensor.dtype}"
    if array.size:
        (start, end), storage = byte_bounds(array), byte_bounds(tensor.untyped_storage()._data())
        assert storage[0] <= start and end <= storage[1], "a tensor is outside of its storage"


def _attempt(
    op: OpOverload, function: Callable[..., Any], values: list[Any], wants_gradients: bool
) -> list[Any] | None:
    """The results and then the gradients, as one flat list. None if the call is refused."""
    pairs = list(zip(op._schema.arguments, values, strict=True))
    args = [value for each, value in pairs if not each.kwarg_only]
    kwargs = {each.name: value for each, value in pairs if each.kwarg_only}
    inputs = [x for x in tensors_in(values) if wants_gradients and x.dtype.kind in "fc"]
    torch.manual_seed(0)
    try:
        for each in inputs:
            each.requires_grad_()
        results = leaves(function(*args, **kwargs))
        outputs = [x for x in tensors_in(results) if x.requires_grad and _is_small(x)]
        if outputs:
            seeds = [torch.arange(x.numel()).cos().to(x.dtype).view(x.shape) for x in outputs]
            results += torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)
    except RecursionError:
        raise
    except REFUSALS:
        results = None
    for each in tensors_in([results, values]):
        check_tensor(each)
    return results


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= MOST_ELEMENTS


def _is_repeatable(op: OpOverload, tensors: list[torch.Tensor]) -> bool:
    """Whether another way to compute the call must give the same results, up to rounding."""
    is_tame = all(x.dtype in _PRECISE and (np.abs(x._array) < 100).all() for x in tensors)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return is_tame and not (op.written or is_random or _ABOUT_MEMORY.search(op._opname))


def _compare(results: list[Any], expected: list[Any], other: str) -> None:
    for found, wanted in zip(tensors_in(results), tensors_in(expected), strict=True):
        assert found.shape == wanted.shape, f"{other} gives {wanted.shape}, not {found.shape}"
        assert found.dtype is wanted.dtype, f"{other} gives {wanted.dtype}, not {found.dtype}"
        if _is_small(found) and found.numel() and found.dtype in _PRECISE:
            scale = np.abs(wanted._array * 1.0).max()
            is_close = np.allclose(found._array, wanted._array, 0, 0.01 * (1 + scale))
            assert is_close or not scale < 1000, f"{other} gives other values"


class OperatorFuzzer:
    """Eager calls, with and without gradients. Dense copies of the arguments must agree."""

    cases_per_subject = 25

    def __init__(self, seed: int) -> None:
        self._calls = Calls(seed, self.cases_per_subject)

    def case(self, number: int) -> Case:
        op, operands, rng = self._calls.spoiled(number)
        made: dict[Operand, torch.Tensor] = {}

        def make(operand: Operand) -> torch.Tensor:
            if operand not in made or rng.random() < 0.5:  # equal operands may be one tensor
                made[operand] = operand.make(rng)
            return made[operand] if op.written else made[operand].detach()

        def run() -> bool:
            try:
                values = map_leaves(make, operands)
            except RuntimeError:  # no tensor can have such sizes
                return False
            return self._check(op, values, rng.random() < 0.3 and not op.written, rng)

        return Case(run, lambda: f"{op}{tuple(operands)}")

    def _check(self, op: OpOverload, values: list[Any], wants_gradients: bool, rng: Random) -> bool:
        with _small_tensors_in_kernels() if rng.random() < 0.4 else contextlib.nullcontext():
            results = _attempt(op, op, values, wants_gradients)
        if results is not None and _is_repeatable(op, tensors_in(values)):
            copies = map_leaves(lambda x: torch.tensor(x._array.copy()), values, torch.Tensor)
            expected = _attempt(op, op, copies, wants_gradients)
            assert expected is not None, "only a dense copy is refused"
            _compare(results, expected, "a dense copy")
        return results is not None


def _as_weight(tensor: torch.Tensor) -> torch.Tensor:
    return torch.nn.Parameter(tensor.clone(), requires_grad=False)


class ProgramFuzzer(OperatorFuzzer):
    """The same calls through `compile`, which must accept, refuse and compute as eager mode."""

    cases_per_subject = 4

    def _check(self, op: OpOverload, values: list[Any], wants_gradients: bool, rng: Random) -> bool:
        torch.compiler.reset()
        is_fused = rng.random() < 0.3 and not op.written

        def program(*args: Any, **kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            is_real = isinstance(result, torch.Tensor) and result.is_floating_point()
            return result * 2 + result.tanh() if is_fused and is_real else result

        compiled = torch.compile(program, dynamic=rng.random() < 0.2)
        if rng.random() < 0.4 and not op.written:  # weights, which a program packs ahead of calls
            values[1:] = map_leaves(_as_weight, values[1:], torch.Tensor)
        # Elements that share a place share the gradient of a view that a program returns.
        wants_gradients &= not op.is_view
        results = _attempt(op, compiled, values, wants_gradients)
        if op.written:
            return results is not None
        expected = _attempt(op, program, values, wants_gradients)
        if results is None:
            assert expected is None, "only the compiled call is refused"
        elif expected is None:  # a program leaves out what has no elements, with its checks
            assert not any(x.numel() for x in tensors_in(results)), "only eager mode refuses"
        elif _is_repeatable(op, tensors_in(values)):
            _compare(results, expected, "eager mode")
        return results is not None
