"""New tensors of random values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.geometry import Shape
from opweave.core.keys import Key
from opweave.core.storage import Array, allocate
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor, adopt
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.declare.primitive import Composite, Mutation
from opweave.operators.factories import LIKE_OPTIONS, OPTIONS
from opweave.operators.random import draws
from opweave.operators.random.draws import SEEDED, Source
from opweave.operators.random.fills import check_kind, integer_range, normal_, uniform_

_LONG_OPTIONS = OPTIONS.replace("dtype=None", "dtype=long")


class _Factory(Composite):
    """May have a CPU kernel as well, since two more dispatches cost as much as a small draw."""

    on_cpu: Kernel | None = None

    def install(self, op: OpOverload) -> None:
        super().install(op)
        if self.on_cpu is not None:
            op.register(Key.CPU, self.on_cpu)


def _standard(fill: Mutation, size: Shape, generator: Source, dtype: Any, *options: Any) -> Tensor:
    """A new tensor from the kernel of `uniform_` or `normal_`, with the parameters 0 and 1."""
    geometry.check_shape(size)
    dtype = dtype or dtypes.get_default_dtype()
    result = adopt(allocate(size, dtype.numpy), size, dtype)
    check_kind(result, "fc")
    fill.compute(result._array, 0.0, 1.0, generator)
    return result


def _factory(
    plain: str, seeded: str, parameters: str, options: str, fill: Mutation | None = None
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Declare the overloads without and with a generator, which follows `parameters`."""
    count = parameters.count(",") + 1

    def by_default(kernel: Kernel) -> Kernel:
        return lambda *args: kernel(*args[:count], None, *args[count:])

    def declare(body: Callable[..., Tensor]) -> Callable[..., Tensor]:
        overloads: dict[str, Callable[[Kernel], Kernel]] = {
            f"{plain}({parameters}, *, {options}) -> Tensor": by_default,
            f"{seeded}({parameters}, *, Generator? generator, {options}) -> Tensor": lambda f: f,
        }
        for schema, adapt in overloads.items():
            declared = _Factory([schema], adapt(body), expose=Expose.FUNCTION, tags=SEEDED)
            declared.on_cpu = None if fill is None else adapt(partial(_standard, fill))
            declared.derivatives()
        return body

    return declare


def _empty(size: Shape, options: tuple[Any, ...]) -> Tensor:
    return aten.empty.memory_format.call((size, *options, None))


def _empty_like(self: Tensor, options: tuple[Any, ...]) -> Tensor:
    return aten.empty_like.default.call((self, *options))


@_factory("rand", "rand.generator", "SymInt[] size", OPTIONS, uniform_)
def rand(size: Shape, generator: Source, *options: Any) -> Tensor:
    return aten.uniform_.default.call((_empty(size, options), 0.0, 1.0, generator))


@_factory("rand_like", "rand_like.generator", "Tensor self", LIKE_OPTIONS)
def rand_like(self: Tensor, generator: Source, *options: Any) -> Tensor:
    return aten.uniform_.default.call((_empty_like(self, options), 0.0, 1.0, generator))


@_factory("randn", "randn.generator", "SymInt[] size", OPTIONS, normal_)
def randn(size: Shape, generator: Source, *options: Any) -> Tensor:
    return aten.normal_.default.call((_empty(size, options), 0.0, 1.0, generator))


@_factory("randn_like", "randn_like.generator", "Tensor self", LIKE_OPTIONS)
def randn_like(self: Tensor, generator: Source, *options: Any) -> Tensor:
    return aten.normal_.default.call((_empty_like(self, options), 0.0, 1.0, generator))


@_factory(
    "randint.low", "randint.low_generator", "SymInt low, SymInt high, SymInt[] size", _LONG_OPTIONS
)
def randint_between(
    low: int, high: int, size: Shape, generator: Source, dtype: Any, *options: Any
) -> Tensor:
    return _empty(size, (dtype or dtypes.int64, *options)).random_(low, high, generator=generator)


@_factory("randint", "randint.generator", "SymInt high, SymInt[] size", _LONG_OPTIONS)
def randint(high: int, *rest: Any) -> Tensor:
    return randint_between(0, high, *rest)


@_factory(
    "randint_like.low_dtype",
    "randint_like.low_generator_dtype",
    "Tensor self, SymInt low, SymInt high",
    LIKE_OPTIONS,
)
def randint_like_between(
    self: Tensor, low: int, high: int, generator: Source, *options: Any
) -> Tensor:
    return _empty_like(self, options).random_(low, high, generator=generator)


@_factory("randint_like", "randint_like.generator", "Tensor self, SymInt high", LIKE_OPTIONS)
def randint_like(self: Tensor, high: int, *rest: Any) -> Tensor:
    return randint_like_between(self, 0, high, *rest)


@primitive(
    f"randperm.generator(SymInt n, *, Generator? generator, {_LONG_OPTIONS}) -> Tensor", tags=SEEDED
)
def randperm(n: int, generator: Source, dtype: dtypes.dtype | None, *options: Any) -> Spec:
    geometry.check_shape((n,))
    dtype = dtype or dtypes.int64
    if dtype.kind not in "uif":
        raise NotImplementedError(f"a permutation can't be of {dtype}")
    if known(n - 1 > integer_range(dtype)[1]):
        raise RuntimeError(f"{dtype} can't hold every integer below {n}")
    return Spec((n,), dtype)


@randperm.kernel
def _(out: Spec, n: int, generator: Source, *options: Any) -> Array:
    result = out.allocate()
    result[...] = draws.permutation(generator, n)
    return result


@composite(f"randperm(SymInt n, *, {_LONG_OPTIONS}) -> Tensor", tags=SEEDED)
def randperm_by_default(n: int, *options: Any) -> Any:
    return aten.randperm.generator.call((n, None, *options))
