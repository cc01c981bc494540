"""`FakeTensorMode`: makes fakes of real tensors, and of what factories would create."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

from opweave._interrupts import atomic, scope
from opweave.core import dtypes, geometry, pytree
from opweave.core.dispatch.modes import ModeKey
from opweave.core.geometry import Shape, Strides
from opweave.core.identity import IdentityMap
from opweave.core.keys import Key
from opweave.core.state import set_included, state
from opweave.core.symbolic import ShapeEnv, Symbolic
from opweave.core.tensor import Tensor, autograd_state
from opweave.fake.tensor import FakeStorage, FakeTensor, fake_of


class DynamicOutputShapeException(RuntimeError):
    """The shape of a result depends on data, and there is no `ShapeEnv` to give it a symbol."""


class DataDependentOutputException(RuntimeError):
    """A Python value depends on data, and there is no `ShapeEnv` to give it a symbol."""


@atomic
def _activate(modes: list[Any]) -> None:
    state.fake_modes = modes
    set_included(Key.Fake.bit, modes != [])


class FakeTensorMode:
    """Inside `with`, every new tensor is fake.

    With a `shape_env`, sizes may be symbolic, and so may results that depend on data. Operators
    refuse real tensors unless `allow_non_fake_inputs` lets them use their fakes instead.
    """

    _mode_key = ModeKey.FAKE

    def __init__(
        self,
        *,
        allow_non_fake_inputs: bool = False,
        shape_env: ShapeEnv | None = None,
        static_shapes: bool | None = None,
    ) -> None:
        self.allow_non_fake_inputs, self.shape_env = allow_non_fake_inputs, shape_env
        self.static_shapes = shape_env is None if static_shapes is None else static_shapes
        self._fakes: IdentityMap[tuple[Any, FakeTensor]] = IdentityMap()
        self._storages: IdentityMap[tuple[FakeStorage, list[int]]] = IdentityMap()

    def __enter__(self) -> Self:
        _activate([*state.fake_modes, self])
        return self

    @atomic
    def __exit__(self, *_: object) -> None:
        _activate(state.fake_modes[:-1])

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    def is_our_fake(self, value: Any) -> bool:
        return isinstance(value, FakeTensor) and value.fake_mode is self

    def from_tensor(
        self,
        tensor: Tensor,
        *,
        static_shapes: bool | None = None,
        sizes: Sequence[Any] | None = None,
    ) -> FakeTensor:
        """The fake of `tensor`: the same one each time, and an alias wherever `tensor` is one.

        Unless shapes are static, each size becomes a symbol of its own; a parameter's are static
        by default. Or give `sizes`: for each dimension, its size or a `SymInt` with that hint.
        """
        if not isinstance(tensor, Tensor):
            raise TypeError(f"from_tensor needs a Tensor, not {type(tensor).__name__}")
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is self:
            return tensor
        facts = tensor._shape, tensor._strides, tensor._offset, tensor._dtype, tensor.requires_grad
        if sizes is None and (seen := self._fakes.get(tensor)) and seen[0] == facts:
            return seen[1]
        fake = fake_of(tensor, self, tensor._keys)
        if _is_parameter(tensor):
            fake.__dict__["_is_param"] = True
        if static_shapes is None:
            static_shapes = self.static_shapes or "_is_param" in fake.__dict__
        if sizes is None and not static_shapes:
            sizes = [self._env().create_size(_example(size)) for size in tensor._shape]
        if sizes is not None:
            if [_example(size) for size in sizes] != [_example(size) for size in tensor._shape]:
                raise ValueError(f"sizes {list(sizes)} don't describe a tensor of {tensor.shape}")
            fake._shape = tuple(sizes)
            fake._strides = self._strides_for(tensor, fake._shape)
        self._share_storage(fake, tensor)
        fake.requires_grad = tensor.requires_grad
        if tensor.is_leaf and tensor._autograd is not None and tensor._autograd.grad is not None:
            autograd_state(fake).grad = self.from_tensor(tensor._autograd.grad, sizes=fake._shape)
        self._fakes[tensor] = facts, fake
        return fake

    def _env(self) -> ShapeEnv:
        if self.shape_env is None:
            raise RuntimeError("symbolic sizes need a FakeTensorMode with a shape_env")
        return self.shape_env

    def _strides_for(self, tensor: Tensor, shape: Shape) -> Strides | None:
        """The layout of `tensor` at any size: dense in the same order, or else unknown."""
        if tensor.is_contiguous():
            return None
        strides = tensor.stride()
        if not any(isinstance(size, Symbolic) for size in shape):
            return strides
        order = geometry.memory_order(len(shape), (tensor._shape, strides))
        if geometry.is_dense_in(tensor._shape, strides, order):
            return geometry.ordered_strides(shape, order)
        create: Any = self._env().create_size
        return tuple([step if step < 2 else create(step) for step in map(_example, strides)])

    def _share_storage(self, fake: FakeTensor, tensor: Tensor) -> None:
        real = tensor.untyped_storage()
        if (shared := self._storages.get(real)) is None:
            shared = self._storages[real] = FakeStorage.under(fake), [tensor._version]
            if fake._shape is tensor._shape or tensor._offset:
                shared[0]._nbytes = real._nbytes
        fake._storage, fake._version_cell = shared

    def unknown_size(self) -> Any:
        """A symbol for a size that depends on data."""
        if self.shape_env is None:
            raise DynamicOutputShapeException(
                "the result's shape depends on data: give FakeTensorMode a shape_env"
            )
        return self.shape_env.create_unbacked_size()

    def unknown_number(self, dtype: dtypes.dtype) -> Any:
        """A symbol for a value that is read from a tensor of `dtype`."""
        if self.shape_env is None or dtype.kind == "c":
            remedy = "no symbol is complex" if self.shape_env else "give FakeTensorMode a shape_env"
            raise DataDependentOutputException(f"the result is a value from the data: {remedy}")
        if dtype.kind == "f":
            return self.shape_env.create_float()
        if dtype.kind == "b":
            return self.shape_env.create_unbacked_size(max=1) == 1
        return self.shape_env.create_unbacked_size(min=0 if dtype.kind == "u" else None)


def _example(size: Any) -> int:
    return size.node.hint if isinstance(size, Symbolic) else size


def _is_parameter(tensor: Tensor) -> bool:
    # `nn` lies above this package. Its `Parameter` counts any tensor with this mark as one.
    return getattr(tensor, "_mark", None) == "_is_param" or getattr(tensor, "_is_param", False)


def detect_fake_mode(inputs: Any = None) -> FakeTensorMode | None:
    """The mode that is active, or else that of the fakes in a tree of inputs."""
    if state.fake_modes:
        return state.fake_modes[-1]
    fakes = (each for each in pytree.tree_iter(inputs) if isinstance(each, FakeTensor))
    return next((each.fake_mode for each in fakes), None)


@scope
def unset_fake_temporarily() -> Iterator[FakeTensorMode | None]:
    """Inside, new tensors are real again."""
    modes = state.fake_modes
    _activate([])
    try:
        yield modes[-1] if modes else None
    finally:
        _activate(modes)
