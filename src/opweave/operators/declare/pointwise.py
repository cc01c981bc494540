"""The pointwise family: a formula for one element, with broadcasting and promotion supplied.

The formula is written once, with `native.math`. Large float tensors run it as a compiled loop,
and the others pass their arrays through it, which makes it NumPy code.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import prod
from operator import attrgetter, call
from typing import Any, TypedDict, Unpack

import numpy as np

from opweave import native
from opweave.core import dtypes, geometry, promotion
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape
from opweave.core.keys import Key
from opweave.core.storage import Array
from opweave.core.tensor import Tensor, adopt
from opweave.kernels import elementwise
from opweave.operators.declare.batching import Batch, broadcasting
from opweave.operators.declare.declaration import Declaration, Options, Rule
from opweave.operators.declare.primitive import check_one_device, check_writable
from opweave.operators.declare.spec import Spec, quiet_context
from opweave.operators.declare.variants import check_castable, check_same_shape
from opweave.schema import Parameter, SchemaKind

# Below this many elements NumPy is about as fast, and needs neither LLVM nor a compile.
NATIVE_FROM = 1024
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


def _number_loader(element: dtypes.dtype, compared: bool) -> Callable[[Any], Any]:
    if element.kind not in "iu":
        return element.numpy.type
    if compared:
        return int  # NumPy compares with a Python integer exactly, whatever its size

    def wrapped(number: Any) -> Any:
        if not -(1 << 63) <= number < 1 << 64:
            raise RuntimeError(f"{number} can't be converted to {element} without overflow")
        return np.array(number).astype(element.numpy)[()]

    return wrapped


def _loader(value: Any, element: dtypes.dtype, compared: bool) -> Callable[[Any], Any]:
    if not isinstance(value, Tensor):
        return _number_loader(element, compared)
    if value._dtype is element:
        return attrgetter("_array")
    return lambda tensor: tensor._array.astype(element.numpy)


def _with_constants(formula: Kernel, constants: tuple[tuple[int, Any], ...]) -> Kernel:
    def specialized(*operands: Any) -> Any:
        values = list(operands)
        for position, constant in constants:
            values.insert(position, constant)
        return formula(*values)

    return specialized if constants else formula


class Plan:
    """All that follows from the types of a call's arguments."""

    def __init__(self, owner: Pointwise, schema: Sequence[Parameter], args: Sequence[Any]) -> None:
        self.formula = owner.formula
        named = list(zip(schema, args, strict=True))
        common = owner.common_dtype(named)
        compared = owner.promote is Promotion.BOOL
        self.dtype = owner.promote.result(common)
        # A comparison rounds its operands to their common dtype first, however narrow that is.
        self.compute = common if compared else dtypes.accumulator(common)
        self.constants = tuple((i, v) for i, (p, v) in enumerate(named) if owner.is_constant(p, v))
        self.operands = {
            i: dtypes.bool if parameter.name in owner.conditions else self.compute
            for i, (parameter, value) in enumerate(named)
            if not owner.is_constant(parameter, value)
        }
        self.loaders = [
            _loader(value, self.operands[i], compared) if i in self.operands else lambda same: same
            for i, value in enumerate(args)
        ]
        self.inputs = tuple(
            args[i]._dtype.numpy if isinstance(args[i], Tensor) else float for i in self.operands
        )
        stays = owner.numpy_only or (owner.prefers_numpy and not self.constants)
        compiles = not stays and self.compute in (dtypes.float32, dtypes.float64)
        self.is_native = compiles and all(
            isinstance(each, type) or native.supports(each) for each in self.inputs
        )

    def with_numpy(self, args: Sequence[Any]) -> Any:
        return self.formula(*map(call, self.loaders, args))

    @cached_property
    def _loop(self) -> Kernel:
        formula = _with_constants(self.formula, self.constants)
        compute = tuple(each.numpy for each in self.operands.values())
        return elementwise.map_kernel(formula, self.inputs, compute, self.dtype.numpy)

    def natively(self, out: Array, args: Sequence[Any]) -> None:
        values = [args[i] for i in self.operands]
        self._loop(out, *[v._array if isinstance(v, Tensor) else float(v) for v in values])

    def spec(self, shape: Shape, args: Sequence[Any]) -> Spec:
        """The result, with its dimensions in the order that the operands have in memory."""
        tensors = [each for each in args if isinstance(each, Tensor)]
        if all(each._strides is None for each in tensors):
            return Spec(shape, self.dtype)
        order = geometry.memory_order(len(shape), *[(t._shape, t.stride()) for t in tensors])
        return Spec(shape, self.dtype, geometry.ordered_strides(shape, order))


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

    def _planner(self, op: OpOverload) -> Callable[[Sequence[Any]], tuple[Plan, Shape, bool]]:
        """A function that gives a call's plan, its shape, and whether it is all contiguous."""
        schema, checks = op._schema.arguments, self.checks
        by_value = [
            (i, self.constants.get(each.name))
            for i, each in enumerate(schema)
            if each.name in self.constants or str(each.type).removesuffix("?") not in _OPERAND_TYPES
        ]
        plans: dict[tuple[Any, ...], Plan] = {}

        def prepare(args: Sequence[Any]) -> tuple[Plan, Shape, bool]:
            key: list[Any] = [dtypes._default]
            shape: Shape = ()
            contiguous = True
            for value in args:
                if not isinstance(value, Tensor):
                    key.append(type(value))
                elif own := value._shape:
                    key.append(value._dtype)
                    if own != shape:
                        shape = geometry.broadcast_shapes(shape, own) if shape else own
                    if value._strides is not None:
                        contiguous = False
                else:
                    key.append(value._dtype.name)
            for position, allowed in by_value:
                value = args[position]
                if allowed is None or (type(value) in (int, float) and value in allowed):
                    key.append(value)
            if (plan := plans.get(frozen := tuple(key))) is None:
                plan = plans[frozen] = Plan(self, schema, args)
            if checks is not None:
                checks(plan.dtype, *args)
            return plan, shape, contiguous

        return prepare

    def install(self, op: OpOverload) -> None:
        prepare = self._planner(op)

        def on_cpu(*args: Any) -> Tensor:
            plan, shape, contiguous = prepare(args)
            if plan.is_native and prod(shape) >= NATIVE_FROM:
                spec = Spec(shape, plan.dtype) if contiguous else plan.spec(shape, args)
                plan.natively(out := spec.allocate(), args)
                return adopt(out, shape, plan.dtype, spec.strides)
            result = quiet_context().run(plan.with_numpy, args)
            if contiguous and _is_new(result, shape, plan.dtype, args):
                return adopt(result, shape, plan.dtype)
            spec = plan.spec(shape, args)
            quiet_context().run(elementwise.copy, out := spec.allocate(), np.asarray(result))
            return adopt(out, shape, plan.dtype, spec.strides)

        def on_meta(*args: Any) -> Tensor:
            check_one_device(args)
            plan, shape, _ = prepare(args)
            return plan.spec(shape, args).abstract()

        op.register(Key.CPU, on_cpu)
        op.register(Key.Meta, on_meta)

    def install_variant(self, op: OpOverload, kernel: Kernel) -> None:
        super().install_variant(op, kernel)
        op.tags.append(Tag.pointwise)
        if op._schema.declared.kind() is not SchemaKind.inplace:
            return
        prepare = self._planner(op)

        def without_temporary(*args: Any) -> Tensor:
            target: Tensor = args[0]
            plan, shape, _ = prepare(args)
            check_castable(plan.dtype, target)
            check_same_shape(shape, target)
            check_writable(target)
            if not (plan.is_native and prod(shape) >= NATIVE_FROM):
                result = np.asarray(quiet_context().run(plan.with_numpy, args))
                quiet_context().run(elementwise.copy, target._array, result)
            elif plan.dtype is target._dtype and not _overlaps_another(target, args):
                plan.natively(target._array, args)
            else:
                kernel(*args)
            return target

        op.register(Key.CPU, without_temporary)


def _is_new(result: Any, shape: Shape, dtype: dtypes.dtype, args: Sequence[Any]) -> bool:
    """Whether a formula's result can be a tensor's array as it is."""
    if type(result) is not np.ndarray or result.dtype is not dtype.numpy:
        return False
    for value in args:
        if isinstance(value, Tensor) and value._array is result:
            return False
    return result.base is None and result.shape == shape


def _overlaps_another(target: Tensor, args: Sequence[Any]) -> bool:
    return any(
        isinstance(each, Tensor)
        and each is not target
        and np.may_share_memory(each._array, target._array)
        for each in args
    )


def pointwise(*schemas: str, **options: Unpack[PointwiseOptions]) -> Callable[[Kernel], Pointwise]:
    """Declare a `Pointwise` operator; decorates its formula."""
    return lambda formula: Pointwise(schemas, formula, **options)


def unary(name: str, formula: Kernel, **options: Unpack[PointwiseOptions]) -> Pointwise:
    """Declare `name(Tensor self)` and `name_`. By default, integers are computed as floats."""
    options.setdefault("inplace", True)
    options.setdefault("promote", Promotion.FLOAT)
    return Pointwise((f"{name}(Tensor self) -> Tensor",), formula, **options)
