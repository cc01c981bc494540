"""Custom operators that get their other variants from the generator of the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.script_objects import EffectType
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import Key
from opweave.core.tensor import Tensor
from opweave.library import rules
from opweave.library.custom import CustomOpDef, replacing_library
from opweave.library.gradients import when_recording
from opweave.library.libraries import Library, Tags, listed_tags
from opweave.library.results import as_results, from_results, returned_arguments, shares_memory
from opweave.operators.declare import variants
from opweave.operators.declare.pointwise import Pointwise, Promotion
from opweave.schema import FunctionSchema, SchemaKind

Members = list[tuple[OpOverload, Kernel | None]]


class OperatorFamily(CustomOpDef):
    """A declared operator and its generated variants. Calling it calls the declared one.

    `functional`, `inplace`, `mutable` and `out` are the overloads, or `None` where the schema has
    no such variant. Kernels and the fake rule are written for the declared variant, and the
    autograd and vmap rules for `functional`. The other variants use them.
    """

    def __init__(self, members: Members, lib: Library) -> None:
        super().__init__(members[0][0], lib)
        self._members = {op._schema.declared.kind(): op for op, _ in members}
        self.functional = self._members[SchemaKind.functional]
        self.inplace = self._members.get(SchemaKind.inplace)
        self.mutable = self._members.get(SchemaKind.mutable)
        self.out = self._members.get(SchemaKind.out)
        for op in filter(None, (self.inplace, self.mutable)):
            op.register(Key.Autograd, when_recording(_through_functional))

    def register_autograd(
        self, backward: Kernel, /, *, setup_context: Kernel | None = None
    ) -> None:
        rules.register_autograd(
            self.functional, backward, setup_context=setup_context, lib=self._lib
        )

    def register_vmap(self, func: Kernel | None = None) -> Any:
        return rules.register_vmap(self.functional, func, lib=self._lib)

    def register_effect(self, effect: EffectType | None) -> None:
        for op in self._members.values():
            rules.register_effect(op, effect, lib=self._lib)


def _through_functional(op: OpOverload, below: Kernel) -> Kernel:  # noqa: ARG001
    """A write that autograd can follow: the functional variant, and then copies."""
    functional, owners = op.functional, returned_arguments(op)
    assert functional is not None
    names, runtime = [each.name for each in op._schema.arguments], variants.TensorRuntime("")
    unreturned = [names.index(each.name) for each in op._schema.declared.unreturned_writes()]

    def kernel(*args: Any) -> Any:
        targets = tensors_in([args[index] for index in op.written])

        def preserved(tensor: Tensor) -> Tensor:
            # The formula may save an input that is about to be overwritten.
            return tensor.clone() if any(shares_memory(tensor, x) for x in targets) else tensor

        results = as_results(functional, functional.call(map_tensors(preserved, args)))
        for position, value in zip([*owners, *unreturned], results, strict=True):
            if position is not None:
                for pair in zip(tensors_in([args[position]]), tensors_in([value]), strict=True):
                    runtime.write_inplace(*pair)
        return from_results([results[i] if at is None else args[at] for i, at in enumerate(owners)])

    return kernel


def _parsed(text: str) -> FunctionSchema:
    schema = FunctionSchema.parse(text)
    if schema.namespace is None:
        raise ValueError(f"the operator needs a namespace, as in 'mylib::{text}'")
    if schema.is_view or schema.kind() is SchemaKind.out:
        raise ValueError(f"declare a functional, in-place or mutable variant, not {text}")
    return schema


def _define(schema: FunctionSchema, tags: Sequence[Tag]) -> tuple[Members, Library]:
    lib = replacing_library(f"{schema.namespace}::{schema.name}")
    lib._check_may_define(schema.name.name.base)
    first = [str(each.type) for each in schema.arguments.flat_positional[:1]]
    results = [str(each.type) for each in schema.returns]
    inplace = not schema.is_mutable and first == results == ["Tensor"]
    members = variants.define_with_variants(
        str(replace(schema, namespace=None)), tags, inplace=inplace, out=True, namespace=lib.ns
    )
    for op, _ in members:
        lib._adopt(op)
    return members, lib


def define_with_variants(schema: str, *, tags: Tags = None) -> Callable[[Kernel], OperatorFamily]:
    """Decorates the kernel of one variant of an operator, and generates the other variants.

    `schema` has a namespace, and is functional, in-place (its name ends in `_` and it writes to
    its first argument) or mutable (it writes to any other).
    """
    parsed, labels = _parsed(schema), listed_tags(tags)

    def decorate(function: Kernel) -> OperatorFamily:
        members, lib = _define(parsed, labels)
        for op, kernel in members:
            if kernel is not None:
                op.register(Key.CompositeExplicitAutograd, kernel)
        family = OperatorFamily(members, lib)
        family.register_kernel(None, function)
        return family

    return decorate


class _CustomPointwise(Pointwise):
    def _file(self) -> None:
        """It belongs to its library, and is neither a method nor a top-level function."""


def pointwise(schema: str, *, floating: bool = True) -> Callable[[Kernel], OperatorFamily]:
    """Decorates a formula for one element, written with `native.math`, to make it an operator.

    It broadcasts, promotes and is compiled as the built-in ones are, and has their variants and
    their fake and vmap rules. With `floating`, integer inputs give floating point results.
    """
    parsed = _parsed(schema)
    kinds = [str(each.type) for each in parsed.arguments.flat_all]
    if (
        parsed.is_mutable
        or [str(each.type) for each in parsed.returns] != ["Tensor"]
        or "Tensor" not in kinds
        or any("[" in kind for kind in kinds)
    ):
        raise ValueError(f"a pointwise operator maps tensors and numbers to one Tensor: {schema}")

    def decorate(formula: Kernel) -> OperatorFamily:
        promote = Promotion.FLOAT if floating else Promotion.SAME
        declaration = _CustomPointwise([str(parsed)], formula, promote=promote)
        members, lib = _define(parsed, [Tag.pointwise])
        for op, kernel in members:
            op.declaration = declaration
            if kernel is None:
                declaration.install(op)
            else:
                declaration.install_variant(op, kernel)
        return OperatorFamily(members, lib)

    return decorate
