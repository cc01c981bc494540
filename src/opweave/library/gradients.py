"""The `Autograd` kernel of an operator whose backward formula a user wrote."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opweave.autograd.function import backward_class
from opweave.autograd.grad_mode import no_grad
from opweave.autograd.recording import below_autograd
from opweave.core import pytree
from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import GRAD_MODE, MAY_REQUIRE_GRAD
from opweave.library.results import as_results, from_results

# For each of some values, the length of its list of tensors, or `None` if it is not such a list.
Lengths = Sequence[int | None]


def _lengths(values: Sequence[Any]) -> Lengths:
    return [len(each) if type(each) is list else None for each in values]


def _flattened(values: Sequence[Any]) -> list[Any]:
    return [item for each in values for item in (each if type(each) is list else [each])]


def _regrouped(flat: Iterable[Any], lengths: Lengths) -> list[Any]:
    rest = iter(flat)
    return [next(rest) if n is None else [*itertools.islice(rest, n)] for n in lengths]


def _flat_gradients(op: OpOverload, returned: Any, lengths: Lengths) -> tuple[Any, ...]:
    found = list(returned) if isinstance(returned, tuple) else [returned]
    if len(found) < len(lengths) or any(each is not None for each in found[len(lengths) :]):
        raise RuntimeError(
            f"the backward of {op.name()} returned {len(found)} gradients for "
            f"{len(lengths)} positional inputs"
        )
    flat = []
    for parameter, grad, length in zip(op._schema.arguments, found, lengths, strict=False):
        if length is None:
            flat.append(grad)
        elif grad is None or (isinstance(grad, list | tuple) and len(grad) == length):
            flat += grad or [None] * length
        else:
            raise RuntimeError(
                f"the backward of {op.name()} must return a list of {length} gradients for "
                f"{parameter.name!r}"
            )
    return tuple(flat)


def when_recording(make: Callable[[OpOverload, Kernel], Kernel]) -> Layer:
    """A layer that runs `make(op, below)` for the calls that autograd must record."""

    def build(op: OpOverload, keys: int) -> Kernel | None:
        if not (keys & GRAD_MODE and keys & MAY_REQUIRE_GRAD):
            return None
        below = op.routes[keys]
        record = make(op, below)
        return lambda *args: (
            record(*args) if any(x.requires_grad for x in tensors_in(args)) else below(*args)
        )

    return Layer(build)


def recorder(backward: Kernel, setup_context: Kernel | None) -> Layer:
    def make(op: OpOverload, below: Kernel) -> Kernel:
        keywords = [each.name for each in op._schema.arguments if each.kwarg_only]
        count = len(op._schema.arguments) - len(keywords)

        def flat_backward(ctx: Any, *grads: Any) -> Any:
            returned = backward(ctx, *pytree.tree_unflatten(grads, ctx._result_tree))
            return _flat_gradients(op, returned, ctx._input_lengths)

        title = "".join(word.capitalize() for word in op._opname.split("_"))
        node_class = backward_class(title, flat_backward)

        def set_up(ctx: Any, args: Sequence[Any], output: Any) -> None:
            if setup_context is None:
                return
            values = [list(each) if type(each) is tuple else each for each in args]
            inputs, named = tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))
            with no_grad():
                if named:
                    setup_context(ctx, inputs=inputs, keyword_only_inputs=named, output=output)
                else:
                    setup_context(ctx, inputs, output)

        def kernel(*args: Any) -> Any:
            inputs = _flattened(args[:count])
            ctx: Any = node_class(inputs)
            ctx._input_lengths = _lengths(args[:count])
            ctx.needs_input_grad = tuple(_regrouped(ctx.needs_input_grad, ctx._input_lengths))
            # Not `no_grad`: a transform outside this one must still record the call.
            with below_autograd():
                result = below(*args)
            set_up(ctx, args, result)
            leaves, ctx._result_tree = pytree.tree_flatten(list(as_results(op, result)))
            outputs = ctx.attach(inputs, tuple(leaves))
            return from_results(pytree.tree_unflatten(outputs, ctx._result_tree))

        return kernel

    return when_recording(make)
