"""Kernels for generated variants, each of which calls another variant of its family.

A kernel is called as `kernel(runtime, *args)`, with every argument in `flat_all` order. Like any
operator it returns None, one value or a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from opweave.schema.errors import VariantError
from opweave.schema.functions import NativeFunction, NativeFunctionsGroup
from opweave.schema.model import FunctionSchema
from opweave.schema.names import OperatorName


class Runtime(Protocol):
    """The tensor operations that generated kernels need."""

    def call(self, name: OperatorName, args: Sequence[Any]) -> Any:
        """Call an operator with every argument in `flat_all` order."""

    def clone(self, tensor: Any) -> Any:
        """A copy that shares no memory with `tensor`."""

    def write_out(self, out: Any, value: Any) -> None:
        """Resize `out` to the shape of `value` and copy `value` into it."""

    def write_inplace(self, target: Any, value: Any) -> None:
        """Copy `value` into `target`, which keeps its shape."""


Kernel = Callable[..., Any]


class _Outcome(NamedTuple):
    """One thing that a writing variant yields: a return, a written argument, or both."""

    functional_index: int
    return_index: int | None
    argument_index: int | None


def gen_composite_functional_kernel(g: NativeFunctionsGroup) -> Kernel | None:
    """A kernel that runs the hand-written in-place or mutable variant on clones."""
    if not g.functional.is_generated:
        return None
    source = next((each for each in (g.inplace, g.mutable) if each and not each.is_generated), None)
    if source is None:
        raise VariantError(f"{g.functional.func} has no hand-written in-place or mutable variant")
    schema = source.func
    written = [argument.is_write for argument in schema.arguments.flat_all]
    outcomes = sorted(_outcomes(schema, g.functional.func))

    def kernel(runtime: Runtime, *args: Any) -> Any:
        inputs = [
            _clone(runtime, value) if is_write else value
            for value, is_write in zip(args, written, strict=True)
        ]
        results = _unpack(runtime.call(schema.name, inputs), len(schema.returns))
        return _pack([_pick(each, inputs, results, each.return_index) for each in outcomes])

    return kernel


def gen_composite_out_kernel(g: NativeFunctionsGroup) -> Kernel | None:
    """A kernel that runs the functional variant and stores its results in the outs."""
    return _storing_kernel(g.out, g.functional.func)


def gen_composite_inplace_kernel(g: NativeFunctionsGroup) -> Kernel | None:
    """A kernel that runs the functional variant and stores its result in the first argument."""
    return _storing_kernel(g.inplace, g.functional.func)


def _storing_kernel(variant: NativeFunction | None, functional: FunctionSchema) -> Kernel | None:
    if variant is None or not variant.is_generated:
        return None
    schema = variant.func
    outcomes = _outcomes(schema, functional)
    returned = [each for each in outcomes if each.return_index is not None]
    stores = [
        (each.argument_index, each.functional_index)
        for each in outcomes
        if each.argument_index is not None
    ]
    input_count, result_count = len(schema.arguments.flat_non_out), len(functional.returns)
    options = functional.arguments.tensor_options
    options_index = functional.arguments.flat_all.index(options[0]) if options else None

    def kernel(runtime: Runtime, *args: Any) -> Any:
        inputs = list(args[:input_count])
        if options_index is not None:
            inputs[options_index:options_index] = _tensor_options(args[stores[0][0]])
        results = _unpack(runtime.call(functional.name, inputs), result_count)
        # Pair everything up first, so that a list of the wrong length leaves all targets alone.
        writes = [
            (runtime.write_inplace if argument < input_count else runtime.write_out, target, value)
            for argument, result in stores
            for target, value in _pair_tensors(schema.name, args[argument], results[result])
        ]
        for write, target, value in writes:
            write(target, value)
        return _pack([_pick(each, args, results, each.functional_index) for each in returned])

    return kernel


def _outcomes(schema: FunctionSchema, functional: FunctionSchema) -> list[_Outcome]:
    """Match the returns of `schema`, then its other writes, with the returns of `functional`."""
    arguments = schema.arguments.flat_all
    if any(each.is_write and not each.type.is_tensor_like() for each in arguments):
        raise VariantError(f"cannot generate a kernel: {schema} writes to something not a tensor")
    positions: dict[str | None, int] = {each.name: index for index, each in enumerate(arguments)}
    # The two schemas have one signature, so tensors come in the same order, and so do the rest.
    tensors = (i for i, each in enumerate(functional.returns) if each.type.is_tensor_like())
    others = (i for i, each in enumerate(functional.returns) if not each.type.is_tensor_like())
    owners = schema.aliased_return_names()
    outcomes = [
        _Outcome(
            next(tensors if result.type.is_tensor_like() else others),
            index,
            positions.get(owners[index]) if result.is_write else None,
        )
        for index, result in enumerate(schema.returns)
    ]
    writes = schema.unreturned_writes()
    return outcomes + [_Outcome(next(tensors), None, positions[each.name]) for each in writes]


def _pick(outcome: _Outcome, args: Sequence[Any], results: Any, result_index: int | None) -> Any:
    return results[result_index] if outcome.argument_index is None else args[outcome.argument_index]


def _unpack(result: Any, count: int) -> Any:
    return (result,) if count == 1 else result


def _pack(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None


def _clone(runtime: Runtime, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_clone(runtime, item) for item in value]
    return None if value is None else runtime.clone(value)


def _tensor_options(target: Any) -> list[Any]:
    """The dtype, layout, device and pin_memory with which a factory makes a match for `target`."""
    if isinstance(target, list | tuple):
        return _tensor_options(target[0] if target else None)
    return [None] * 4 if target is None else [target.dtype, None, target.device, None]


def _pair_tensors(name: OperatorName, target: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    if target is None or value is None:
        return
    if not isinstance(target, list | tuple):
        yield target, value
        return
    if len(target) != len(value):
        raise RuntimeError(
            f"{name} has {len(value)} results, but got {len(target)} tensors to fill"
        )
    for item, result in zip(target, value, strict=True):
        yield from _pair_tensors(name, item, result)
