"""New tensors of random values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opweave.core import dtypes, geometry
from opweave.core.dispatch.namespaces import aten
from opweave.core.geometry import Shape
from opweave.core.storage import Array
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor
from opweave.operators.declare import Expose, Spec, composite, primitive
from opweave.operators.factories import LIKE_OPTIONS, OPTIONS
from opweave.operators.random import draws
from opweave.operators.random.draws import SEEDED, Source
from opweave.operators.random.fills import integer_range

_LONG_OPTIONS = OPTIONS.replace("dtype=None", "dtype=long")


def _factory(
    plain: str, seeded: str, parameters: str, options: str
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Declare the overloads without and with a generator, which follows `parameters`."""
    count = parameters.count(",") + 1

    def declare(body: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def by_default(*args: Any) -> Tensor:
            return body(*args[:count], None, *args[count:])

        for schema, each in (
            (f"{plain}({parameters}, *, {options}) -> Tensor", by_default),
            (f"{seeded}({parameters}, *, Generator? generator, {options}) -> Tensor", body),
        ):
            composite(schema, expose=Expose.FUNCTION, tags=SEEDED)(each).derivatives()
        return body

    return declare


def _empty(size: Shape, options: tuple[Any, ...]) -> Tensor:
    return aten.empty.memory_format.call((size, *options, None))


def _empty_like(self: Tensor, options: tuple[Any, ...]) -> Tensor:
    return aten.empty_like.default.call((self, *options))


@_factory("rand", "rand.generator", "SymInt[] size", OPTIONS)
def rand(size: Shape, generator: Source, *options: Any) -> Tensor:
    return _empty(size, options).uniform_(generator=generator)


@_factory("rand_like", "rand_like.generator", "Tensor self", LIKE_OPTIONS)
def rand_like(self: Tensor, generator: Source, *options: Any) -> Tensor:
    return _empty_like(self, options).uniform_(generator=generator)


@_factory("randn", "randn.generator", "SymInt[] size", OPTIONS)
def randn(size: Shape, generator: Source, *options: Any) -> Tensor:
    return _empty(size, options).normal_(generator=generator)


@_factory("randn_like", "randn_like.generator", "Tensor self", LIKE_OPTIONS)
def randn_like(self: Tensor, generator: Source, *options: Any) -> Tensor:
    return _empty_like(self, options).normal_(generator=generator)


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
