"""Defines a declared schema together with the variants that the schema layer generates for it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opweave.core import promotion
from opweave.core.dispatch import namespaces
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.interpreters import may_need_grad
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.tags import Tag
from opweave.core.dtypes import dtype
from opweave.core.geometry import Shape
from opweave.core.state import is_grad_enabled
from opweave.core.tensor import Tensor
from opweave.operators.declare.batching import mapped_like
from opweave.schema import FunctionSchema, OperatorName, SchemaKind, kernels
from opweave.schema.functions import NativeFunction, NativeFunctionsGroup, implied_tags
from opweave.schema.variants import generate_function, generate_inplace_function

_KERNEL_WRITERS: dict[SchemaKind, Callable[[NativeFunctionsGroup], Kernel | None]] = {
    SchemaKind.functional: kernels.gen_composite_functional_kernel,
    SchemaKind.inplace: kernels.gen_composite_inplace_kernel,
    SchemaKind.out: kernels.gen_composite_out_kernel,
    SchemaKind.mutable: lambda group: None,
}


def check_castable(result: dtype, target: Tensor) -> None:
    if not promotion.can_cast(result, target._dtype):
        raise RuntimeError(
            f"result type {result} can't be cast to the desired output type {target._dtype}"
        )


def check_same_shape(result: Shape, target: Tensor) -> None:
    if result != target._shape:
        raise RuntimeError(
            f"output with shape {list(target._shape)} doesn't match the broadcast shape "
            f"{list(result)}"
        )


class TensorRuntime:
    """What generated kernels run on."""

    def __init__(self, namespace: str, *, in_place: bool = False, casts: bool = True) -> None:
        self.namespace, self.in_place, self.casts = namespace, in_place, casts

    def call(self, name: OperatorName, args: Sequence[Any]) -> Any:
        packet: Any = namespaces.find_packet(self.namespace, str(name.name))
        if self.in_place and is_grad_enabled() and any(map(may_need_grad, tensors_in(args))):
            # Autograd may save the input that is about to be overwritten.
            before = args[0].clone()
            args = [before if value is args[0] else value for value in args]
        return packet._overloads[name.overload_name or "default"].call(args)

    def clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def write_out(self, out: Tensor, value: Tensor) -> None:
        if not self.casts and out._dtype is not value._dtype:
            raise RuntimeError(f"expected an output of {value._dtype}, not {out._dtype}")
        check_castable(value._dtype, out)
        if out._shape != value._shape:
            if out.numel():
                warnings.warn(
                    f"an output of shape {list(out._shape)} was resized to {list(value._shape)}: "
                    "pass an empty tensor, or one of the right shape",
                    stacklevel=2,
                )
            out.resize_(value._shape)
        out.copy_(value)

    def write_inplace(self, target: Tensor, value: Tensor) -> None:
        check_castable(value._dtype, target)
        check_same_shape(value._shape, target)
        target.copy_(value)


def _on_a_mapped_copy(kernel: Kernel, runtime: TensorRuntime, first: Any, *rest: Any) -> Any:
    return kernel(runtime, map_tensors(lambda each: mapped_like(each, rest), first), *rest)


def _in_the_dtype_of_out(kernel: Kernel, place: int, runtime: TensorRuntime, *args: Any) -> Any:
    return kernel(runtime, *args[:place], args[place] or args[-1]._dtype, *args[place + 1 :])


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors without gaps share memory. Those with gaps may be interleaved."""
    arrays = first._array, second._array
    if any(each is None or not each.flags.forc for each in arrays):
        return False
    return np.may_share_memory(*arrays)


def _with_outs_apart(
    kernel: Kernel, op: OpOverload, apart: Sequence[str], runtime: TensorRuntime, *args: Any
) -> Any:
    for place in op.written:
        if not isinstance(out := args[place], Tensor):
            continue
        for index, parameter in enumerate(op._schema.arguments):
            is_rival = parameter.name in apart or (parameter.is_out and index > place)
            if is_rival and any(_overlap(out, each) for each in tensors_in([args[index]])):
                raise RuntimeError(
                    f"unsupported operation: the written-to tensor and '{parameter.name}' refer to "
                    "a single memory location: clone() one of them first"
                )
    return kernel(runtime, *args)


def _family(source: NativeFunction, inplace: bool | str, out: bool | str) -> list[NativeFunction]:
    schema = source.func
    family = [source]
    if inplace and schema.arguments.flat_all[0].type.is_tensor_like():
        renamed = inplace.removeprefix("default") if isinstance(inplace, str) else None
        family.append(generate_inplace_function(source, overload_name=renamed))
    if source.is_view_op:
        return family
    writes = schema.kind() is not SchemaKind.functional
    if writes:
        family.append(generate_function(source, SchemaKind.functional)[0])
    if out and any(each.type.is_tensor_like() for each in schema.returns):
        name, _, listed = (
            out.removesuffix(")").partition("(") if isinstance(out, str) else ("",) * 3
        )
        names = listed.split(", ") if listed else None
        made = generate_function(
            source, SchemaKind.out, overload_name=name or None, out_names=names
        )
        family.append(made[0])
    return family


def define_with_variants(
    text: str,
    tags: Sequence[Tag],
    *,
    inplace: bool | str,
    out: bool | str,
    casts: bool = True,
    apart: Sequence[str] = (),
    computes_in_out: bool = False,
    alone: bool = False,
    namespace: str = "aten",
) -> list[tuple[OpOverload, Kernel | None]]:
    """The operators of a schema's family, each with its kernel if it is a generated variant."""
    schema = FunctionSchema.parse(text)
    source = NativeFunction(schema, frozenset(tag.name for tag in tags) | implied_tags(schema))
    members = [source] if alone else _family(source, inplace, out)
    family = {each.func.kind(): each for each in members}
    group = NativeFunctionsGroup.from_dict(family)
    ops: dict[SchemaKind, OpOverload] = {}
    try:
        for kind, each in family.items():
            ops[kind] = namespaces.define(namespace, each.func, [Tag[t] for t in sorted(each.tags)])
    except RuntimeError:
        # One of the names is taken, and half a family would be in the way of a second try.
        for op in ops.values():
            namespaces.undefine(op)
        raise
    defined: list[tuple[OpOverload, Kernel | None]] = []
    for kind, op in ops.items():
        if op.written:
            op.functional = ops.get(SchemaKind.functional)
        kernel = _KERNEL_WRITERS[kind](group) if group else None
        runtime = TensorRuntime(namespace, in_place=kind is SchemaKind.inplace, casts=casts)
        if kernel and kind is SchemaKind.functional and SchemaKind.inplace in ops:
            kernel = partial(_on_a_mapped_copy, kernel)
        if kernel and kind is SchemaKind.out and computes_in_out:
            names = [each.name for each in op._schema.arguments]
            kernel = partial(_in_the_dtype_of_out, kernel, names.index("dtype"))
        if kernel and kind is SchemaKind.out and (apart or len(op.written) > 1):
            kernel = partial(_with_outs_apart, kernel, op, apart)
        defined.append((op, partial(kernel, runtime) if kernel else None))
    return defined
