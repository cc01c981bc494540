"""What the compiler works on: windows on buffers, all of known size, and the work that fills them.

Views leave no trace here, since a view is only another `Ref` to the same buffer. A size may be a
`Varying`, which acts as an int but must reach operators only through `stand_in`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import copysign, prod
from typing import Any, NamedTuple

from opweave.compiler.varying import Varying, as_planned, as_symbolic
from opweave.core import dtypes, geometry
from opweave.core.geometry import Shape, Strides
from opweave.core.tensor import Tensor, meta_tensor
from opweave.kernels.fused import Apply, Reduce
from opweave.native.locks import cached_property
from opweave.native.steps import Region
from opweave.operators.declare.view import View


class UnsupportedGraphError(Exception):
    """The graph does something that the compiler can't follow, and must run as it is."""


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of a tensor or, with no `nbytes`, a Python object that only Python may look at."""

    nbytes: int | None = None
    constant: Any = None
    # It depends on weights alone, so it is computed only when those have changed.
    is_steady: bool = False


class Ref(NamedTuple):
    """A tensor. `offset` counts bytes from the start of the buffer."""

    buffer: Buffer
    dtype: dtypes.dtype
    shape: Shape
    strides: Strides
    offset: int = 0

    @staticmethod
    def fresh(dtype: dtypes.dtype, shape: Shape, strides: Strides | None = None) -> Ref:
        strides = geometry.contiguous_strides(shape) if strides is None else strides
        return Ref(Buffer(span(shape, strides) * dtype.itemsize), dtype, shape, strides)

    @staticmethod
    def like(model: Tensor) -> Ref:
        """A fresh one for what an operator's rule made of stand-ins."""
        shape, strides = (tuple(map(as_planned, each)) for each in (model._shape, model.stride()))
        return Ref.fresh(model._dtype, shape, strides)

    @property
    def varies(self) -> bool:
        """Whether its layout differs between calls."""
        return Varying in map(type, (*self.shape, *self.strides, self.offset))

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return same_layout(self.shape, self.strides, geometry.contiguous_strides(self.shape))

    @property
    def fills_buffer(self) -> bool:
        """Whether it shows each element of its buffer once."""
        order = sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True)
        return self.permuted(order).is_contiguous and (
            self.numel * self.dtype.itemsize == self.buffer.nbytes
        )

    @property
    def is_fixed(self) -> bool:
        """Whether its values are known before a call."""
        return self.buffer.is_steady or self.buffer.constant is not None

    def permuted(self, order: Sequence[int]) -> Ref:
        shape, strides = (tuple([each[dim] for dim in order]) for each in self[2:4])
        return self._replace(shape=shape, strides=strides)

    def transposed(self) -> Ref:
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    def expanded(self, shape: Shape) -> Ref:
        own = [0 if size == 1 else step for size, step in zip(*self[2:4], strict=True)]
        return self._replace(shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def reshaped(self, shape: Shape) -> Ref | None:
        strides = geometry.reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self._replace(shape=shape, strides=strides)

    def viewed(self, *shape: int) -> Ref:
        """A contiguous tensor in another shape."""
        return self._replace(shape=shape, strides=geometry.contiguous_strides(shape))

    def moved(self, elements: int) -> Ref:
        return self._replace(offset=self.offset + elements * self.dtype.itemsize)

    def may_overlap(self, other: Ref) -> bool:
        """Whether two windows on one buffer may share memory. Rows and columns are told apart."""

        def extent(ref: Ref, period: int | None) -> tuple[int, int]:
            """The bytes that it reaches, in all or within each period."""
            width = ref.dtype.itemsize
            strides = [0 if period and step * width % period == 0 else step for step in ref.strides]
            start = ref.offset % period if period else ref.offset
            return start, start + span(ref.shape, tuple(strides)) * width

        for period in (None, *[step * self.dtype.itemsize for step in self.strides if step > 1]):
            (start, stop), (other_start, other_stop) = extent(self, period), extent(other, period)
            is_apart = stop <= other_start or other_stop <= start
            if is_apart and (period is None or (stop <= period and other_stop <= period)):
                return False
        return True

    def stand_in(self) -> Tensor:
        """A meta tensor for operators' rules to look at."""
        shape, strides = (tuple(map(as_symbolic, each)) for each in self[2:4])
        return meta_tensor(shape, self.dtype, strides)

    def region(self, base: int = 0, start: int = 0) -> Region:
        strides = tuple([step * self.dtype.itemsize for step in self.strides])
        place = start + self.offset
        return Region(base, place, self.dtype.numpy, self.shape, strides, self.is_contiguous)


def span(shape: Shape, strides: Strides) -> int:
    reach = sum([(size - 1) * step for size, step in zip(shape, strides, strict=True)])
    return 0 if 0 in shape else reach + 1


def same_layout(shape: Shape, first: Strides, second: Strides) -> bool:
    if first == second or 0 in shape:
        return True
    return all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def map_numbers(tree: Any, replace: Callable[[Varying], Any]) -> Any:
    """`tree` with each `Varying` replaced, in its `Ref`s too."""
    kind = type(tree)
    if kind is Varying:
        return replace(tree)
    if kind is Ref:
        return Ref(*tree[:2], *map_numbers(tree[2:], replace))
    if kind is tuple or kind is list:
        return kind([each if type(each) is int else map_numbers(each, replace) for each in tree])
    if kind is dict:
        return {key: map_numbers(each, replace) for key, each in tree.items()}
    return tree


def substitute(tree: Any, replace: Callable[[Any], Any]) -> Any:
    """`tree` with each `Ref` and `Buffer` replaced."""
    kind = type(tree)
    if kind is Ref or kind is Buffer:
        return replace(tree)
    if kind is tuple or kind is list:
        return kind([substitute(each, replace) for each in tree])
    if kind is dict:
        return {key: substitute(each, replace) for key, each in tree.items()}
    return tree


def frozen(value: Any) -> Any:
    """A key that is equal only for arguments that mean the same."""
    if type(value) is tuple or type(value) is list:
        return tuple(map(frozen, value))
    if isinstance(value, float):
        return value.hex(), copysign(1, value)  # a NaN has a sign too
    return repr(value) if isinstance(value, int | complex | Varying) else value


def values_in(tree: Any) -> list[Ref | Buffer]:
    found: list[Ref | Buffer] = []
    substitute(tree, found.append)
    return found


def buffer_of(value: Ref | Buffer) -> Buffer:
    return value.buffer if isinstance(value, Ref) else value


@dataclass(eq=False)
class Call:
    """An operator's call. Unless it is lowered, Python makes it."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any
    is_pure: bool = True

    @cached_property
    def reads(self) -> list[Ref | Buffer]:
        return values_in((self.args, self.kwargs))

    @cached_property
    def writes(self) -> list[Ref | Buffer]:
        return values_in(self.results)

    @cached_property
    def varies(self) -> bool:
        """Whether a size or a number in it differs between calls."""
        found: list[Varying] = []
        map_numbers((self.args, self.kwargs, self.results), found.append)
        return bool(found)

    @cached_property
    def bound(self) -> list[Any]:
        """The arguments as the operator's rules get them."""
        rest = self.target._schema.arguments[len(self.args) :]
        given = [*self.args, *(self.kwargs.get(each.name, each.default_value) for each in rest)]
        return [tuple(each) if isinstance(each, list) else each for each in given]

    @property
    def is_steady(self) -> bool:
        return any(buffer_of(each).is_steady for each in self.writes)

    @property
    def takes_any_layout(self) -> bool:
        """Whether it only reads its arguments' values, wherever those lie."""
        return self.is_pure and not self.may_keep_arguments

    @property
    def may_keep_arguments(self) -> bool:
        """Whether it may show or hold their memory afterwards, or look at what lies around them."""
        return not self.is_builtin or self.is_view or self.name.startswith("as_strided")

    @property
    def is_in_place(self) -> bool:
        return bool(self.args) and self.results is self.args[0]

    @property
    def is_builtin(self) -> bool:
        return getattr(self.target, "declaration", None) is not None

    @property
    def is_view(self) -> bool:
        return self.is_builtin and (
            self.target.is_view or isinstance(self.target.declaration, View)
        )

    @property
    def name(self) -> str:
        return str(
            getattr(self.target, "_opname", None) or getattr(self.target, "__name__", "call")
        )


def add_call(body: list[Any], op: Any, *args: Any, **kwargs: Any) -> Any:
    """Append a call of a built-in operator, and return its results."""
    model_args, model_kwargs = substitute((args, kwargs), Ref.stand_in)
    made = op(*model_args, **model_kwargs)
    is_single = isinstance(made, Tensor)
    refs = [Ref.like(x) for x in ([made] if is_single else made)]
    body.append(Call(op, args, kwargs, refs[0] if is_single else tuple(refs)))
    return body[-1].results


def add_steady_call(body: list[Any], op: Any, *args: Any) -> Ref:
    """The same, for arguments that are all fixed."""
    result: Ref = add_call(body, op, *args)
    result.buffer.is_steady = True
    return result


@dataclass(eq=False)
class Loop:
    """One formula or reduction, which may be fused with its neighbours."""

    name: str
    out: Ref
    term: Apply | Reduce
    operands: Sequence[Ref | float | Varying]

    @property
    def reads(self) -> list[Ref]:
        return [each for each in self.operands if isinstance(each, Ref)]

    @property
    def writes(self) -> list[Ref]:
        return [self.out]


@dataclass(eq=False)
class Launch:
    """A call of a native kernel, in the terms of `native.steps.Step`.

    `columns` is set if its last argument is an epilogue, and is the length of that one's rows.
    """

    name: str
    kernel: Any
    arguments: list[Any]
    writes: list[Ref]
    fallback: Launch | None = None
    columns: int | None = None
    # Each element of its first array depends only on the same element of the others.
    is_pointwise: bool = False
    writes_any_strides: bool = False

    def refs(self) -> Iterator[Ref]:
        for each in (*self.arguments, self.fallback):
            if type(each) is Ref:
                yield each
            elif type(each) is Launch:
                yield from each.refs()

    @property
    def reads(self) -> list[Ref]:
        written = {each.buffer for each in self.writes}
        return [each for each in self.refs() if each.buffer not in written]


@dataclass
class Function:
    """A whole graph. `captured` has the tensors that it refers to besides its inputs.

    `numbers` is the input that brings the values of its `Varying` numbers, if it has any.
    """

    inputs: list[Any] = field(default_factory=list)
    captured: list[tuple[Ref, Tensor]] = field(default_factory=list)
    body: list[Any] = field(default_factory=list)
    outputs: Sequence[Any] = ()
    numbers: Buffer | None = None

    def uses(self) -> dict[Buffer, list[tuple[Any, Any]]]:
        """Who reads each buffer, and through which `Ref`. The caller is None."""
        found: dict[Buffer, list[tuple[Any, Any]]] = {}
        for item in self.body:
            for value in item.reads:
                found.setdefault(buffer_of(value), []).append((item, value))
        for value in values_in(self.outputs):
            found.setdefault(buffer_of(value), []).append((None, value))
        return found

    def drop_dead_code(self) -> None:
        needed, kept = set(map(buffer_of, values_in(self.outputs))), []
        for item in reversed(self.body):
            acts = isinstance(item, Call) and not item.is_pure
            if acts or any(buffer_of(each) in needed for each in item.writes):
                needed.update(map(buffer_of, item.reads))
                kept.append(item)
        self.body = kept[::-1]
