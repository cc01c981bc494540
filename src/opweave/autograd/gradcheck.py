"""`gradcheck`: compare the gradients of autograd with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from opweave.autograd.function import Function
from opweave.autograd.grad_mode import enable_grad
from opweave.autograd.gradients import grad
from opweave.core.dispatch.arguments import is_inexact
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.operators.creation import tensor


class GradcheckError(RuntimeError):
    """Autograd and finite differences disagree."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _reals(value: Tensor) -> Array:
    """The values as a flat float64 array, with a complex number as two."""
    wide = np.complex128 if value.is_complex() else np.float64
    return np.array(value.numpy(force=True), wide, order="C").reshape(-1).view(np.float64)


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


def _tangents(
    func: Callable[..., Any], args: Sequence[Any], source: Tensor, step: Array
) -> list[Array]:
    """What forward mode says that the outputs do when `source` moves by `step`."""
    forward_ad = import_module("opweave.autograd.forward_ad")  # it is not needed at start-up
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(source, _like(step, source))
        outputs = _as_tuple(func(*[dual if each is source else each for each in args]))
        pairs = map(forward_ad.unpack_dual, filter(is_inexact, outputs))
        return [np.zeros_like(_reals(y)) if t is None else _reals(t) for y, t in pairs]


def _compare(
    func: Callable[..., Any],
    args: Sequence[Any],
    eps: float,
    tolerances: tuple[float, float],
    fast: bool,
    backward: bool,
    forward: bool,
) -> None:
    def evaluate() -> list[Tensor]:
        return [each for each in _as_tuple(func(*args)) if is_inexact(each)]

    def nudged(source: Tensor, values: Array) -> list[Array]:
        # In place, since `func` may reach the tensor by another way than as its argument.
        before = source.detach().clone()
        source.data.copy_(_like(values, source))
        try:
            return [_reals(each) for each in evaluate()]
        finally:
            source.data.copy_(before)

    def expect(analytical: Array, numerical: Array, complaint: str) -> None:
        if not np.allclose(analytical, numerical, *tolerances):
            raise GradcheckError(
                f"{complaint},\nnumerical:\n{numerical}\nanalytical:\n{analytical}"
            )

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
        tangents = [_tangents(func, args, source, s) for s in steps] if forward else []
        for index, output in enumerate(outputs):
            size = _reals(output).size
            seeds = _directions(size, fast and size > 0)
            slopes = np.array([(a[index] - b[index]) / (2 * eps) for a, b in pairs])
            numerical = slopes.reshape(len(steps), size) @ seeds.T
            analytical, which = (
                np.zeros_like(numerical),
                f"output {index} with respect to input {place}",
            )
            for column, seed in enumerate(seeds if backward and output.requires_grad else ()):
                (found,) = grad(output, source, _like(seed, output), True, materialize_grads=True)
                analytical[:, column] = steps @ _reals(found)
            if backward:
                expect(analytical, numerical, f"Jacobian mismatch for {which}")
            if forward:
                pushed = np.array([each[index] for each in tangents]).reshape(len(steps), size)
                expect(
                    pushed @ seeds.T,
                    numerical,
                    f"Jacobian computed with forward mode mismatch for {which}",
                )


def _check_backward(
    func: Callable[..., Any], args: Sequence[Any], nondet_tol: float, batched: bool
) -> None:
    """Check that backward passes agree with each other."""
    sources = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    outputs = [y for y in _as_tuple(func(*args)) if isinstance(y, Tensor) and y.requires_grad]
    if not outputs:
        return
    seeds = [_like(np.linspace(0.5, 1.5, _reals(y).size), y) for y in outputs]

    def pulled(seeds: Sequence[Tensor], **options: bool) -> Any:
        return grad(outputs, sources, seeds, True, materialize_grads=True, **options)

    def expect(found: Any, wanted: Any, tolerance: float, complaint: str) -> None:
        for a, b in zip(found, wanted, strict=True):
            if not np.allclose(_reals(a), _reals(b), 0, tolerance, equal_nan=True):
                raise GradcheckError(f"{complaint}:\n{a}\ninstead of\n{b}")

    first = pulled(seeds)
    expect(pulled(seeds), first, nondet_tol, "Backward is not reentrant, and gave")
    if batched:
        stacks = pulled([x.expand(2, *x.shape) for x in seeds], is_grads_batched=True)
        expect([x[1] for x in stacks], first, nondet_tol + 1e-5, "Batched gradients gave")


class _Unused(Function):
    """Sends back no gradient at all."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def vjp(ctx: Any, *grad_outputs: Any) -> None:
        return None


def _check_undefined(func: Callable[..., Any], args: Sequence[Any]) -> None:
    """Check that a backward pass takes gradients that are `None` for zeros."""
    sources = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    outputs = [y for y in _as_tuple(func(*args)) if isinstance(y, Tensor) and y.requires_grad]
    if not outputs:
        return
    unused = [_Unused.apply(y) for y in outputs]
    try:
        found = grad(unused, sources, [y.detach() for y in unused], allow_unused=True)
    except Exception as error:
        raise GradcheckError(f"Backward fails on undefined gradients: {error}") from error
    if any(each is not None and each.any() for each in found):
        raise GradcheckError("Backward must give zeros or None for undefined gradients")


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,  # noqa: ARG001  # see below
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,  # noqa: ARG001  # see below
) -> bool:
    """Whether the gradients of `func` at `inputs`, which should be doubles, are right.

    Gradients always have their tensor's dtype, and no tensor is sparse. So `check_grad_dtypes` and
    `masked` add nothing.
    """
    if check_batched_forward_grad:
        raise NotImplementedError("gradcheck does not support check_batched_forward_grad")
    if not (check_backward_ad or check_forward_ad):
        raise ValueError("at least one of check_backward_ad and check_forward_ad must be true")
    args = _as_tuple(inputs)
    try:
        with enable_grad():
            _compare(func, args, eps, (rtol, atol), fast_mode, check_backward_ad, check_forward_ad)
            if check_backward_ad:
                _check_backward(func, args, nondet_tol, check_batched_grad)
            if check_backward_ad and check_undefined_grad:
                _check_undefined(func, args)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck` of the gradients of `func`, with respect to `inputs` and `grad_outputs`."""
    options |= {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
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
        grad_outputs = [_like(values, y) for values, y in draws]
        if gen_non_contig_grad_outputs:
            grad_outputs = [y.new_empty((*y.shape, 2))[..., 0].copy_(y) for y in grad_outputs]
        grad_outputs = [y.detach().requires_grad_() for y in grad_outputs]
    return gradcheck(gradients, (*args, *_as_tuple(grad_outputs)), **options)
