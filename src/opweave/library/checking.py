"""`opcheck`: tests an operator's registrations against what it does on an example."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from opweave.autograd import enable_grad, grad, no_grad
from opweave.core import pytree
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.namespaces import OpOverloadPacket, aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.generator import default_generator
from opweave.core.keys import Key
from opweave.core.symbolic import ShapeEnv, Symbolic
from opweave.core.tensor import Tensor
from opweave.fake import FakeTensorMode
from opweave.func import functionalize
from opweave.fx.experimental.proxy_tensor import make_fx
from opweave.library.results import as_results
from opweave.library.rules import overload_of
from opweave.library.schema_check import SchemaCheckMode
from opweave.testing import assert_close

_DIFFERENTIATING = (Key.Autograd, Key.AutogradCPU, Key.CompositeImplicitAutograd)


class OpCheckError(Exception):
    """One of `opcheck`'s tests failed. The cause says how."""


class _Example:
    """One call, as a function of its tensors. Every run gets copies, so the user's stay intact."""

    def __init__(self, op: OpOverload, args: Sequence[Any], tolerance: dict[str, Any]) -> None:
        self.op, self.args, self.tolerance = op, args, tolerance
        self.tensors = tensors_in(args)

    def copies(self) -> list[Tensor]:
        # One deep copy of them all keeps their strides, and the memory that they share.
        return copy.deepcopy([each.detach() for each in self.tensors])

    def _with(self, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        return map_tensors(lambda _: next(rest), self.args)

    def results(self, *tensors: Tensor) -> list[Any]:
        return pytree.tree_leaves(list(as_results(self.op, self.op.call(self._with(tensors)))))

    def recorded(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Run under autograd. Gives the inputs and the outcomes that require grad."""
        with enable_grad():
            pairs = zip(tensors, self.tensors, strict=True)
            leaves = [each.detach().requires_grad_(given.requires_grad) for each, given in pairs]
            inputs = [each.clone() for each in leaves] if self.op.written else leaves
            args = self._with(inputs)
            outcomes = tensors_in([*self.results(*inputs), *(args[i] for i in self.op.written)])
        return [x for x in leaves if x.requires_grad], [y for y in outcomes if y.requires_grad]

    def gradients(self, *tensors: Tensor) -> list[Any]:
        inputs, outcomes = self.recorded(tensors)
        if not outcomes:
            return []
        weights = [aten.cos(each.detach()) for each in outcomes]
        return [x for x in grad(outcomes, inputs, weights, allow_unused=True) if x is not None]


def _test_schema(example: _Example) -> None:
    tensors = example.copies()
    with SchemaCheckMode():
        example.results(*tensors)


def _test_autograd_registration(example: _Example) -> None:
    op = example.op
    has_rule = op.declaration is not None or any(key in op.kernels for key in _DIFFERENTIATING)
    if not has_rule and example.recorded(example.copies())[1]:
        raise AssertionError(
            f"an input requires grad, but {op.name()} has no autograd formula: add one with "
            "register_autograd"
        )


def _differs(real: Any, fake: Any) -> bool:
    """A symbol here stands for a value that depends on data, so it may be anything."""
    return not isinstance(fake, Symbolic) and real != fake


def _difference(real: Any, fake: Any) -> str | None:
    if not (isinstance(real, Tensor) and isinstance(fake, Tensor)):
        one_tensor = isinstance(real, Tensor) or isinstance(fake, Tensor)
        return f"is {real!r}, not {fake!r}" if one_tensor or _differs(real, fake) else None
    if real.dtype != fake.dtype or real.device != fake.device:
        return f"is {real.dtype} on {real.device}, not {fake.dtype} on {fake.device}"
    if real.ndim != fake.ndim or any(map(_differs, real.shape, fake.shape)):
        return f"has the shape {list(real.shape)}, not {list(fake.shape)}"
    steps = zip(real.shape, real.stride(), fake.stride(), strict=True)
    if real.numel() and any(size > 1 and _differs(a, b) for size, a, b in steps):
        return f"has the strides {real.stride()}, not {fake.stride()}"
    return None


def _test_faketensor(example: _Example) -> None:
    tensors, mode = example.copies(), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    fakes = [mode.from_tensor(each) for each in tensors]
    with mode:
        predicted = example.results(*fakes)
    found = example.results(*tensors)
    if len(found) != len(predicted):
        raise AssertionError(f"there are {len(found)} results, not {len(predicted)} as faked")
    for index, pair in enumerate(zip(found, predicted, strict=True)):
        if difference := _difference(*pair):
            raise AssertionError(f"result {index} {difference} as the fake rule says")


def _outcome(function: Callable[..., Any], tensors: list[Tensor]) -> list[Any]:
    """The results and then the arguments, of a run that leaves the random state as it was."""
    seed = default_generator.get_state()
    try:
        return [*function(*tensors), *tensors]
    finally:
        default_generator.set_state(seed)


def _test_traced(example: _Example, tracing_mode: str) -> None:
    pairs = [(example.results, functionalize(example.results))]
    if any(each.requires_grad for each in example.tensors):
        pairs.append((example.gradients, example.gradients))
    for eager, traced in pairs:
        graph = make_fx(traced, tracing_mode=tracing_mode)(*example.copies())
        found, expected = _outcome(graph, example.copies()), _outcome(eager, example.copies())
        assert_close(found, expected, equal_nan=True, **example.tolerance)


_TESTS: dict[str, Callable[[_Example], None]] = {
    "test_schema": _test_schema,
    "test_autograd_registration": _test_autograd_registration,
    "test_faketensor": _test_faketensor,
    "test_aot_dispatch_dynamic": partial(_test_traced, tracing_mode="symbolic"),
    "test_aot_dispatch_static": partial(_test_traced, tracing_mode="fake"),
}


def opcheck(
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    test_utils: str | Sequence[str] = tuple(_TESTS)[:4],
    raise_exception: bool = True,
    atol: float | None = None,
    rtol: float | None = None,
) -> dict[str, Any]:
    """Check an operator's schema, autograd registration, fake rule and tracing on one call.

    Gives "SUCCESS" for each test, or without `raise_exception` the error of one that failed.
    Whether a gradient formula is right is a question for `autograd.gradcheck`.
    """
    if isinstance(op, OpOverloadPacket):
        if len(names := op.overloads()) != 1:
            raise RuntimeError(f"{op} has the overloads {names}: pass one of them")
        op = getattr(op, names[0])
    chosen = [test_utils] if isinstance(test_utils, str) else list(test_utils)
    if unknown := [name for name in chosen if name not in _TESTS]:
        raise ValueError(f"test_utils are some of {list(_TESTS)}, not {unknown}")
    op = overload_of(op)
    example = _Example(op, op._forms.bind(args, kwargs or {}), {"atol": atol, "rtol": rtol})
    report: dict[str, Any] = {}
    for name in chosen:
        try:
            with no_grad():
                _TESTS[name](example)
            report[name] = "SUCCESS"
        except Exception as error:
            if raise_exception:
                raise OpCheckError(f"opcheck of {op}: {name} failed with {error}") from error
            report[name] = error
    return report
