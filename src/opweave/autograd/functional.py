"""Derivatives of functions of tensors, by running backward passes.

`inputs` and results are a tensor or a tuple of them. `strict` refuses a derivative that is zero
because nothing connects its ends. `create_graph` makes the results differentiable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opweave.autograd.grad_mode import enable_grad
from opweave.autograd.gradients import grad
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor

Function = Callable[..., Any]


def _as_tuple(value: Any, role: str) -> tuple[Tensor, ...]:
    values = value if isinstance(value, tuple) else (value,)
    for each in values:
        if not isinstance(each, Tensor):
            raise TypeError(
                f"{role} must be a Tensor or a tuple of them, not {type(each).__name__}"
            )
    return values


def _like(model: Any, values: Sequence[Any]) -> Any:
    return tuple(values) if isinstance(model, tuple) else values[0]


def _vectors(given: Any, models: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if given is None:
        if len(models) != 1 or models[0].numel() != 1:
            raise RuntimeError("v may be left out only where it would be a single number")
        return (aten.ones_like(models[0]),)
    vectors = _as_tuple(given, "v")
    shapes, wanted = [each.shape for each in vectors], [each.shape for each in models]
    if shapes != wanted:
        raise RuntimeError(f"v must have the shapes {wanted}, not {shapes}")
    return vectors


class _Call:
    """One recorded call of a function."""

    def __init__(self, func: Function, inputs: Any, create_graph: bool, strict: bool) -> None:
        self.given, self.create_graph, self.strict = inputs, create_graph, strict
        # Each input is a tensor of its own, even if one was passed twice.
        self.inputs = [
            x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
            for x in _as_tuple(inputs, "inputs")
        ]
        self.result = func(*self.inputs)
        self.outputs = _as_tuple(self.result, "the function's result")

    def pull_back(
        self,
        outputs: Sequence[Tensor],
        seeds: Sequence[Tensor],
        inputs: Sequence[Tensor],
        record: bool,
        batch: tuple[int, ...] = (),
    ) -> list[Tensor]:
        live = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
        found: Sequence[Any] = [None] * len(inputs)
        if live:
            ends, vectors = zip(*live, strict=True)
            found = grad(
                ends, inputs, vectors, True, record, allow_unused=True, is_grads_batched=bool(batch)
            )
        if self.strict and (len(live) < len(outputs) or any(each is None for each in found)):
            raise RuntimeError(
                "strict=True, but a result or its gradient is independent of an input"
            )
        pairs = zip(inputs, found, strict=True)
        return [x.new_zeros((*batch, *x.shape)) if each is None else each for x, each in pairs]

    def push_forward(self, outputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> list[Tensor]:
        """Pulling back is linear in its seeds, and its own pullback goes forward."""
        seeds = [aten.zeros_like(each).requires_grad_(each.requires_grad) for each in outputs]
        pulled = self.pull_back(outputs, seeds, self.inputs, True)
        live = [each for each in seeds if each.requires_grad]
        pushed = iter(self.pull_back(pulled, tangents, live, self.create_graph) if live else ())
        return [next(pushed) if each.requires_grad else each for each in seeds]

    def gradient(self) -> list[Tensor]:
        if isinstance(self.result, tuple) or self.result.numel() != 1:
            raise RuntimeError("a Hessian is of a function that returns one tensor of one element")
        return self.pull_back(self.outputs, _vectors(None, self.outputs), self.inputs, True)

    def jacobian(self, outputs: Sequence[Tensor], vectorize: bool) -> list[Any]:
        """For each output, its derivatives by the inputs."""
        if vectorize and self.strict:
            raise RuntimeError("strict=True can't be combined with vectorize=True")
        return [self.finish(self.given, self._blocks(each, vectorize)) for each in outputs]

    def _blocks(self, output: Tensor, vectorize: bool) -> list[Tensor]:
        count, inputs, record = output.numel(), self.inputs, self.create_graph
        flat = output.reshape(count)
        if not count:
            stacks = [aten.zeros_like(x).expand((0, *x.shape)) for x in inputs]
        elif vectorize:
            basis = aten.eye(count, dtype=output.dtype, device=output.device)
            stacks = self.pull_back([flat], [basis], inputs, record, (count,))
        else:
            one = flat.new_ones(())
            rows = [self.pull_back([flat[index]], [one], inputs, record) for index in range(count)]
            stacks = [aten.stack(column) for column in zip(*rows, strict=True)]
        return [each.reshape((*output.shape, *each.shape[1:])) for each in stacks]

    def finish(self, model: Any, values: Sequence[Tensor]) -> Any:
        return _like(model, values if self.create_graph else [each.detach() for each in values])

    def with_result(self, model: Any, values: Sequence[Tensor]) -> tuple[Any, Any]:
        return self.finish(self.result, self.outputs), self.finish(model, values)


def _check_strategy(strategy: str, vectorize: bool) -> None:
    """Both strategies give the same numbers, so one method serves."""
    if strategy not in ("reverse-mode", "forward-mode"):
        raise ValueError(f"a strategy is 'reverse-mode' or 'forward-mode', not {strategy!r}")
    if strategy == "forward-mode" and not vectorize:
        raise NotImplementedError("the strategy 'forward-mode' needs vectorize=True")


@enable_grad()
def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """`func(*inputs)`, and `v` times its Jacobian."""
    call = _Call(func, inputs, create_graph, strict)
    product = call.pull_back(call.outputs, _vectors(v, call.outputs), call.inputs, create_graph)
    return call.with_result(inputs, product)


@enable_grad()
def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """`func(*inputs)`, and its Jacobian times `v`."""
    call = _Call(func, inputs, create_graph, strict)
    product = call.push_forward(call.outputs, _vectors(v, call.inputs))
    return call.with_result(call.result, product)


@enable_grad()
def vhp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """`func(*inputs)`, and `v` times its Hessian."""
    call = _Call(func, inputs, create_graph, strict)
    product = call.pull_back(call.gradient(), _vectors(v, call.inputs), call.inputs, create_graph)
    return call.with_result(inputs, product)


@enable_grad()
def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """`func(*inputs)`, and its Hessian times `v`, which `vhp` gives sooner if that is symmetric."""
    call = _Call(func, inputs, create_graph, strict)
    product = call.push_forward(call.gradient(), _vectors(v, call.inputs))
    return call.with_result(inputs, product)


@enable_grad()
def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """`[i][j]` is the derivative of result `i` by input `j`, with the shapes of both in turn."""
    _check_strategy(strategy, vectorize)
    call = _Call(func, inputs, create_graph, strict)
    return _like(call.result, call.jacobian(call.outputs, vectorize))


@enable_grad()
def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """`[i][j]` is the second derivative by inputs `i` and `j`."""
    _check_strategy(outer_jacobian_strategy, vectorize)
    call = _Call(func, inputs, create_graph, strict)
    return _like(inputs, call.jacobian(call.gradient(), vectorize))
