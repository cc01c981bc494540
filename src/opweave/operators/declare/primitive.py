"""The general families: primitives with a kernel, writes in place, and composites."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from opweave.core import dtypes, flags, geometry
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.signs import resolved
from opweave.core.dispatch.tags import Tag
from opweave.core.geometry import Shape
from opweave.core.keys import Key
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare.declaration import Declaration, Options, Rule
from opweave.operators.declare.spec import Spec, quiet_context
from opweave.schema import SchemaKind


def check_one_device(args: Sequence[Any]) -> None:
    """Refuse CPU data in a call on the meta device. Indices and single numbers may mix."""
    for tensor in tensors_in(args):
        if tensor._array is not None and tensor._shape and tensor._dtype.kind in "fc":
            raise RuntimeError("expected all tensors on one device, but found meta and cpu")


def check_writable(tensor: Tensor) -> None:
    if tensor._strides is not None:
        for size, stride in zip(tensor._shape, tensor._strides, strict=True):
            if known(stride == 0) and known(size > 1) and not known(tensor.numel() == 0):
                raise RuntimeError(
                    "more than one element of the written-to tensor refers to a single memory "
                    f"location (sizes {list(tensor._shape)}, strides {list(tensor._strides)}): "
                    "clone() it first"
                )
    if tensor._array is not None and not tensor._array.flags.writeable:
        raise RuntimeError("the written-to tensor is on read-only memory: clone() it first")


def _array_reader(op: OpOverload) -> Callable[[Sequence[Any]], list[Any]]:
    """A function that replaces each tensor among the arguments of `op` with its array."""
    positions = [i for i, each in enumerate(op._schema.arguments) if each.type.is_tensor_like()]

    def arrays(args: Sequence[Any]) -> list[Any]:
        values = list(args)
        for position in positions:
            if isinstance(value := values[position], Tensor):
                values[position] = value._array
            elif type(value) is list:
                values[position] = [None if each is None else each._array for each in value]
        return values

    return arrays


def _each_result(specs: Any, make: Callable[..., Any], *results: Any) -> Any:
    rows = zip(specs, *results, strict=True)
    return type(specs)([None if row[0] is None else make(*row) for row in rows])


def _laid_out(spec: Spec, result: Any) -> Any:
    if not isinstance(result, Tensor):
        return result
    if (strides := spec.strides) is None:
        return result.contiguous()
    order = geometry.memory_order(result.ndim, (result._shape, strides))
    if geometry.is_dense_in(result._shape, result._strides, order):
        return result
    return result.permute(order).contiguous().permute([*map(order.index, range(result.ndim))])


def _decline(*args: Any) -> Any:
    return NotImplemented


def _with_rounding(compute: Kernel, positions: Sequence[int]) -> Kernel:
    """`compute` with some float32 arguments rounded to the values that bfloat16 has."""

    def rounded(specs: Any, *args: Any) -> Any:
        values = list(args)
        for position in positions:
            if (array := values[position]).dtype == dtypes.float32.numpy:
                values[position] = array.astype(dtypes.bfloat16.numpy).astype(array.dtype)
        return compute(specs, *values)

    return rounded


class Primitive(Declaration):
    """An operator with a shape rule and a kernel.

    The rule checks the arguments and describes the results. It runs before every kernel call, and
    alone on the meta device, so the two agree and native code never sees a bad argument.
    """

    def __init__(self, schemas: Sequence[str], rule: Kernel, **options: Unpack[Options]) -> None:
        super().__init__(schemas, **options)
        self.rule = rule
        self.compute: Kernel = _decline
        self.plain: Kernel = _decline
        self.precision: flags.Precision | None = None
        self.factors: Sequence[str] = ()

    def kernel(self, function: Rule) -> Rule:
        """Declare the CPU kernel, which gets what the rule returned and then the arguments.

        Tensors come and go as arrays, and results must not share memory with arguments.
        `NotImplemented` passes the call on to the decomposition.
        """
        self.compute = function
        return function

    def reference(self, function: Rule) -> Rule:
        """Declare a plain kernel for when `mkldnn.enabled` is off. The default decomposes."""
        self.plain = function
        return function

    def multiplies(self, *factors: str, precision: flags.Precision) -> None:
        """Name the arguments that are rounded to bfloat16 when `precision` asks for that."""
        self.factors, self.precision = factors, precision

    def result_shapes(self, op: OpOverload, args: Sequence[Any]) -> list[Shape | None]:
        specs = self.rule(*args)
        listed = [specs] if isinstance(specs, Spec) else specs or ()
        return [None if each is None else each.shape for each in listed]

    def expanded(self, *args: Any) -> Any:
        # Callers may rely on the rule's checks, and on its strides for a later `view`.
        specs, results = self.rule(*args), super().expanded(*args)
        if isinstance(specs, Spec):
            return _laid_out(specs, results)
        return None if specs is None else _each_result(specs, _laid_out, results)

    def _on_cpu(self, op: OpOverload, compute: Kernel) -> Kernel:
        rule, arrays = self.rule, _array_reader(op)

        def on_cpu(*args: Any) -> Any:
            specs = rule(*args)
            results = quiet_context().run(compute, specs, *arrays(args))
            if results is NotImplemented and self.decomposed is not None:
                return self._decompose(specs, args)
            if isinstance(specs, Spec):
                return specs.realize(results)
            return None if specs is None else _each_result(specs, Spec.realize, results)

        return on_cpu

    def _chosen_by_flags(self, op: OpOverload) -> Kernel | Layer:
        tuned = self._on_cpu(op, self.compute)
        if self.decomposed is None and self.plain is _decline:
            return tuned
        plain = self._on_cpu(op, self.plain)
        positions = [i for i, each in enumerate(op._schema.arguments) if each.name in self.factors]
        rounded = self._on_cpu(op, _with_rounding(self.compute, positions))

        def choose() -> Kernel:
            if not flags.tuned_kernels.get():
                return plain
            return rounded if self.precision and self.precision.rounds() else tuned

        return flags.by_flags(choose)

    def install(self, op: OpOverload) -> None:
        rule, on_cpu = self.rule, self._chosen_by_flags(op)
        chooses_device = any(each.name == "device" for each in op._schema.arguments)

        def on_meta(*args: Any) -> Any:
            if not chooses_device:
                check_one_device(args)
            specs = rule(*args)
            if isinstance(specs, Spec):
                return specs.abstract()
            return None if specs is None else _each_result(specs, Spec.abstract)

        op.register(Key.CPU, on_cpu)
        op.register(Key.Meta, on_meta)
        if str(op._schema.arguments[0].type) == "Tensor[]":
            op.register(Key.Undefined, on_cpu)  # an empty list names no device

    def _decompose(self, specs: Any, args: Sequence[Any]) -> Any:
        assert self.decomposed is not None
        results = map_tensors(resolved, self.decomposed(*args))
        if isinstance(specs, Spec):
            return specs.realize(results._array)
        return _each_result(specs, lambda spec, tensor: spec.realize(tensor._array), results)


class Mutation(Primitive):
    """An operator that writes to `self` and returns it. Its functional variant is generated.

    The rule only checks, and the kernel gets the arguments alone.
    """

    def install(self, op: OpOverload) -> None:
        rule, compute, arrays = self.rule, self.compute, _array_reader(op)

        def on_cpu(*args: Any) -> Any:
            rule(*args)
            check_writable(args[0])
            quiet_context().run(compute, *arrays(args))
            return args[0]

        def on_meta(*args: Any) -> Any:
            rule(*args)
            if args[0]._array is not None:
                raise NotImplementedError(
                    "can't write a meta tensor to a CPU tensor: it has no data"
                )
            return args[0]

        op.register(Key.CPU, on_cpu)
        op.register(Key.Meta, on_meta)


class Composite(Declaration):
    """An operator written in terms of others, from which it inherits every rule."""

    def __init__(self, schemas: Sequence[str], body: Kernel, **options: Unpack[Options]) -> None:
        super().__init__(schemas, **options)
        self.body = body

    @property
    def _key(self) -> Key:
        # With a derivative of its own, it stays whole until autograd has seen it.
        if self.gradients is None:
            return Key.CompositeImplicitAutograd
        return Key.CompositeExplicitAutograd

    def install(self, op: OpOverload) -> None:
        op.register(self._key, self.body)

    def install_variant(self, op: OpOverload, kernel: Kernel) -> None:
        if op.functional is not None and op.functional.is_view:
            op.tags.append(Tag.inplace_view)
            op.register(self._key, self._change_window)
            return
        is_out = op._schema.declared.kind() is SchemaKind.out
        op.register(Key.CompositeExplicitAutograd if is_out else self._key, kernel)

    def _change_window(self, source: Tensor, *args: Any) -> Tensor:
        shown = self.body(source, *args)
        return source.as_strided_(shown._shape, shown.stride(), shown._offset)


def primitive(*schemas: str, **options: Unpack[Options]) -> Callable[[Kernel], Primitive]:
    """Declare a `Primitive`; decorates its shape rule."""
    return lambda rule: Primitive(schemas, rule, **options)


def mutation(*schemas: str, **options: Unpack[Options]) -> Callable[[Kernel], Mutation]:
    """Declare a `Mutation`; decorates its checks."""
    return lambda rule: Mutation(schemas, rule, **options)


def composite(*schemas: str, **options: Unpack[Options]) -> Callable[[Kernel], Composite]:
    """Declare a `Composite`; decorates its body."""
    return lambda body: Composite(schemas, body, **options)
