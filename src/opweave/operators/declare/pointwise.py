"""The pointwise family: a formula for one element, with broadcasting and promotion supplied.

The formula is written once, with `native.math`. Large float tensors run it as a compiled loop,
and the others pass their arrays through it, which makes it NumPy code.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypedDict, Unpack

import numpy as np

from opweave.core import dtypes, promotion
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import Key
from opweave.core.tensor import Tensor
from opweave.operators.declare.batching import Batch, broadcasting
from opweave.operators.declare.declaration import Declaration, Options, Rule
from opweave.operators.declare.plans import Plan, Planner
from opweave.operators.declare.primitive import check_one_device, check_writable
from opweave.operators.declare.spec import Spec
from opweave.operators.declare.variants import check_same_shape
from opweave.schema import Parameter, SchemaKind

_OPERAND_TYPES = ("Tensor", "Scalar", "float")


class Promotion(enum.Enum):
    """How a result's dtype follows from the operands' common dtype."""

    SAME = enum.auto()
    FLOAT = enum.auto()  # integers and bools are computed as the default float
    BOOL = enum.auto()  # a comparison
    REAL = enum.auto()  # a complex operand gives a real result
    COMPLEX = enum.auto()  # real operands give a complex result

    def result(self, common: dtypes.dtype) -> dtypes.dtype:
        if self is Promotion.COMPLEX:
            return common.to_complex()
        return {Promotion.BOOL: dtypes.bool, Promotion.REAL: common.to_real()}.get(self, common)


class FormulaOptions(TypedDict, total=False):
    promote: Promotion
    # The kinds (of "buifc") that the common dtype may have.
    accepts: str
    # Arguments that take the common dtype but have no say in it. `Scalar`s with a numeric default
    # and `float`s are such without being listed.
    parameters: Sequence[str]
    # Boolean tensors that stay boolean.
    conditions: Sequence[str]
    # Values that reach the formula as Python numbers, so that it can take a short cut.
    constants: Mapping[str, Sequence[float]]
    # The formula works on arrays alone, so it is never compiled.
    numpy_only: bool
    # The loop would call the C library for each element, so on its own it is slower than NumPy.
    # Short cuts are compiled all the same.
    prefers_numpy: bool


class PointwiseOptions(Options, FormulaOptions, total=False):
    pass


class Pointwise(Declaration):
    """An operator that applies a formula to each element. Its schemas share the formula.

    The formula gets the arguments in the schema's order. Tensors, `Scalar`s and `float`s come as
    values of the dtype to compute in; `None`, strings, bools and ints come as they are.
    """

    def __init__(
        self, schemas: Sequence[str], formula: Kernel, **options: Unpack[PointwiseOptions]
    ) -> None:
        self.formula = formula
        self.promote = options.pop("promote", Promotion.SAME)
        self.accepts = options.pop("accepts", "buifc")
        self.parameters = options.pop("parameters", ())
        self.conditions = options.pop("conditions", ())
        self.constants = options.pop("constants", {})
        self.numpy_only = options.pop("numpy_only", False)
        self.prefers_numpy = options.pop("prefers_numpy", False)
        self.checks: Kernel | None = None
        options["tags"] = (Tag.pointwise, *options.get("tags", ()))
        super().__init__(schemas, **options)  # type: ignore[misc]
        self.batching(self._batched)

    def _batched(self, batch: Batch, *args: Any) -> Any:
        schema = batch.op._schema.arguments
        if any(batch.maps(each) and each.ndim == 1 for each in args):
            # The batch gives such a tensor a dimension, and with it more say in the dtype.
            common = self.common_dtype(list(zip(schema, batch.example, strict=True)))
            for index, (parameter, value) in enumerate(zip(schema, args, strict=True)):
                if isinstance(value, Tensor) and parameter.name not in self.conditions:
                    args = (*args[:index], batch.converted(value, common), *args[index + 1 :])
        return broadcasting(batch, *args)

    def check(self, function: Rule) -> Rule:
        """Declare further checks. They get the result's dtype, then the arguments."""
        self.checks = function
        return function

    def is_constant(self, parameter: Parameter, value: Any) -> bool:
        if value is None or str(parameter.type).removesuffix("?") not in _OPERAND_TYPES:
            return True
        return type(value) in (int, float) and value in self.constants.get(parameter.name, ())

    def common_dtype(self, named: Sequence[tuple[Parameter, Any]]) -> dtypes.dtype:
        voters, factors = [], []
        for parameter, value in named:
            kind = str(parameter.type).removesuffix("?")
            if parameter.name in self.conditions:
                if value._dtype is not dtypes.bool:
                    raise RuntimeError(f"{parameter.name} must be torch.bool, not {value._dtype}")
            elif value is None or kind not in _OPERAND_TYPES or parameter.name in self.parameters:
                continue
            elif kind == "float" or parameter.default_value is not None:
                factors.append((parameter.name, value))
            else:
                voters.append(value)
        common = promotion.result_type(*voters)
        if common.kind not in self.accepts:
            raise NotImplementedError(f"not implemented for {common}")
        if self.promote is Promotion.FLOAT and common.kind not in "fc":
            common = dtypes.get_default_dtype()
        for name, value in factors:
            if promotion.category(promotion.number_dtype(value)) > max(
                promotion.category(common), 1
            ):
                raise RuntimeError(f"{name} can't be {value} for tensors of {common}")
        return common

    def plan(self, schema: Sequence[Parameter], args: Sequence[Any]) -> Plan:
        named = list(zip(schema, args, strict=True))
        common = self.common_dtype(named)
        compared = self.promote is Promotion.BOOL
        # A comparison rounds its operands to their common dtype first, however narrow that is.
        compute = common if compared else dtypes.accumulator(common)
        operands = {
            index: dtypes.bool if parameter.name in self.conditions else compute
            for index, (parameter, value) in enumerate(named)
            if not self.is_constant(parameter, value)
        }
        stays = self.numpy_only or (self.prefers_numpy and len(operands) == len(args))
        compiles = not stays and compute in (dtypes.float32, dtypes.float64)
        return Plan(self.formula, args, operands, self.promote.result(common), compared, compiles)

    def _checked(self, plan: Plan, run: Kernel) -> Kernel:
        if (checks := self.checks) is None:
            return run

        def checked(*args: Any) -> Any:
            checks(plan.dtype, *args)
            return run(*args)

        return checked

    def _runner(
        self, plan: Plan, spec: Spec, args: Sequence[Any], in_place: bool = False
    ) -> Kernel:
        if self.checks is not None:  # choosing a runner tries the formula out
            self.checks(plan.dtype, *args)
        return plan.runner(spec, args, in_place=in_place)

    def install(self, op: OpOverload) -> None:
        planner = self.planner(op)

        def prepare(plan: Plan, args: Sequence[Any]) -> Kernel:
            return self._checked(plan, self._runner(plan, plan.spec(args), args))

        def on_meta(*args: Any) -> Any:
            check_one_device(args)
            plan = planner.plan(args)
            return self._checked(plan, lambda *_: plan.spec(args).abstract())(*args)

        op.register(Key.CPU, Layer(lambda op, keys: planner.kernel(prepare)))
        op.register(Key.Meta, on_meta)

    def install_variant(self, op: OpOverload, kernel: Kernel) -> None:
        super().install_variant(op, kernel)
        op.tags.append(Tag.pointwise)
        if op._schema.declared.kind() is not SchemaKind.inplace:
            return

        def prepare(plan: Plan, args: Sequence[Any]) -> Kernel:
            if plan.dtype is not args[0]._dtype:
                return kernel
            spec = plan.spec(args)
            check_same_shape(spec.shape, args[0])
            is_native, run = plan.is_native(spec), self._runner(plan, spec, args, in_place=True)

            def write(target: Tensor, *rest: Any) -> Any:
                check_writable(target)
                if is_native:
                    return (kernel if _overlaps_another(target, rest) else run)(target, *rest)
                target._array[...] = run(target, *rest)._array
                return target

            return self._checked(plan, write)

        op.register(Key.CPU, Layer(lambda op, keys: self.planner(op).kernel(prepare)))

    @cache  # noqa: B019  (declarations live as long as the process)
    def planner(self, op: OpOverload) -> Planner:
        schema = op._schema.arguments
        by_value = {
            index: self.constants.get(each.name)
            for index, each in enumerate(schema)
            if each.name in self.constants or str(each.type).removesuffix("?") not in _OPERAND_TYPES
        }
        return Planner(schema, by_value, partial(self.plan, schema))


def _overlaps_another(target: Tensor, args: Sequence[Any]) -> bool:
    for each in args:
        if isinstance(each, Tensor) and each is not target:  # noqa: SIM102
            if np.may_share_memory(each._array, target._array):
                return True
    return False


def pointwise(*schemas: str, **options: Unpack[PointwiseOptions]) -> Callable[[Kernel], Pointwise]:
    """Declare a `Pointwise` operator; decorates its formula."""
    return lambda formula: Pointwise(schemas, formula, **options)


def unary(name: str, formula: Kernel, **options: Unpack[PointwiseOptions]) -> Pointwise:
    """Declare `name(Tensor self)` and `name_`. By default, integers are computed as floats."""
    options.setdefault("inplace", True)
    options.setdefault("promote", Promotion.FLOAT)
    return Pointwise((f"{name}(Tensor self) -> Tensor",), formula, **options)
