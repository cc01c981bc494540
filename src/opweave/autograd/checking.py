"""`gradcheck`: compare the gradients of autograd with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.autograd.grad_mode import enable_grad
from opweave.autograd.gradients import grad
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.creation import tensor


class GradcheckError(RuntimeError):
    """Autograd and finite differences disagree."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype.kind in "fc"


def _reals(value: Tensor) -> Array:
    """The values as a flat float64 array, with a complex number as two."""
    wide = np.complex128 if value.is_complex() else np.float64
    return np.array(value.detach().numpy(), wide, order="C").reshape(-1).view(np.float64)


def _like(reals: Array, model: Tensor) -> Tensor:
    values = reals.view(np.complex128) if model.is_complex() else reals
    return tensor(values.reshape(model.shape), dtype=model.dtype)


def _directions(size: int, fast: bool) -> Array:
    """Every axis, or one random direction."""
    return (
        np.random.default_rng(size).uniform(0.5, 1.5, (1, size)) / size**0.5
        if fast
        else np.eye(size)
    )


def _compare(
    func: Callable[..., Any], args: Sequence[Any], eps: float, atol: float, rtol: float, fast: bool
) -> None:
    def evaluate() -> list[Tensor]:
        return [each for each in _as_tuple(func(*args)) if _is_differentiable(each)]

    def nudged(source: Tensor, values: Array) -> list[Array]:
        # In place, since `func` may reach the tensor by another way than as its argument.
        before = source.detach().clone()
        source.data.copy_(_like(values, source))
        try:
            return [_reals(each) for each in evaluate()]
        finally:
            source.data.copy_(before)

    sources = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if not sources:
        raise ValueError("gradcheck expects at least one input tensor to require gradient")
    outputs = evaluate()
    for place, source in sources.items():
        center = _reals(source)
        steps = _directions(center.size, fast and center.size > 0)
        pairs = [
            (nudged(source, center + eps * s), nudged(source, center - eps * s)) for s in steps
        ]
        for index, output in enumerate(outputs):
            size = _reals(output).size
            seeds = _directions(size, fast and size > 0)
            slopes = np.array([(a[index] - b[index]) / (2 * eps) for a, b in pairs])
            numerical = slopes.reshape(len(steps), size) @ seeds.T
            analytical = np.zeros_like(numerical)
            for column, seed in enumerate(seeds if output.requires_grad else ()):
                (found,) = grad(output, source, _like(seed, output), True, materialize_grads=True)
                analytical[:, column] = steps @ _reals(found)
            if not np.allclose(analytical, numerical, rtol, atol):
                raise GradcheckError(
                    f"Jacobian mismatch for output {index} with respect to input {place},\n"
                    f"numerical:\n{numerical}\nanalytical:\n{analytical}"
                )


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Whether the gradients of `func` at `inputs`, which should be doubles, are right."""
    try:
        with enable_grad():
            _compare(func, _as_tuple(inputs), eps, atol, rtol, fast_mode)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any
) -> bool:
    """`gradcheck` of the gradients of `func`, with respect to `inputs` and `grad_outputs`."""
    args = _as_tuple(inputs)

    def results(values: Sequence[Any]) -> list[Tensor]:
        return [y for y in _as_tuple(func(*values)) if isinstance(y, Tensor) and y.requires_grad]

    def gradients(*values: Any) -> tuple[Tensor, ...]:
        primals, seeds = values[: len(args)], values[len(args) :]
        sources = [each for each in primals if isinstance(each, Tensor) and each.requires_grad]
        return grad(results(primals), sources, seeds, create_graph=True, materialize_grads=True)

    if grad_outputs is None:
        rng = np.random.default_rng(0)
        draws = ((rng.uniform(-1, 1, _reals(y).size), y) for y in results(args))
        grad_outputs = [_like(values, y).requires_grad_() for values, y in draws]
    return gradcheck(gradients, (*args, *_as_tuple(grad_outputs)), **options)
