"""The `Fake` layer: runs an operator's `Meta` route, and dresses the results as fakes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opweave.core import pytree
from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import BACKENDS, MAY_REQUIRE_GRAD, META, Key
from opweave.core.state import state
from opweave.core.symbolic import Symbolic
from opweave.core.tensor import CLASS_KEYS, Tensor
from opweave.fake.mode import FakeTensorMode, unset_fake_temporarily
from opweave.fake.tensor import FakeStorage, FakeTensor, fake_keys, fake_of

# A constant with more elements than this is forgotten.
LARGEST_CONSTANT = 64
_FAKE = Key.Fake.bit
_SERVING_META = (
    Key.Meta,
    Key.CompositeImplicitAutograd,
    Key.CompositeExplicitAutograd,
    Key.CompositeExplicitAutogradNonFunctional,
)


def _mode_of(op: OpOverload, tensors: Sequence[Tensor]) -> FakeTensorMode:
    modes = {each.fake_mode for each in tensors if isinstance(each, FakeTensor)}
    if len(modes) > 1:
        raise AssertionError(f"{op} got fake tensors of different modes")
    if not (modes or state.fake_modes):
        raise RuntimeError(f"{op} got a subclass of a fake tensor outside its FakeTensorMode")
    return modes.pop() if modes else state.fake_modes[-1]


def _faked(op: OpOverload, mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    if tensor._keys & _FAKE:
        return tensor
    if not mode.allow_non_fake_inputs:
        raise AssertionError(
            f"{op} got a real tensor of {tensor.shape} among fake ones: convert it with "
            "from_tensor, or use FakeTensorMode(allow_non_fake_inputs=True)"
        )
    return mode.from_tensor(tensor, static_shapes=True)


def _remember(fake: Tensor, real: Tensor) -> None:
    if isinstance(fake, FakeTensor) and real._array is not None:
        storage = real.untyped_storage()
        if storage._nbytes <= LARGEST_CONSTANT * real._dtype.itemsize:
            fake.untyped_storage().known = storage.clone()


def _constants(args: Sequence[Any], tensors: Sequence[Tensor]) -> Sequence[Any] | None:
    """The arguments with real tensors in them, if every value is known."""
    if not tensors or any(getattr(each._storage, "known", None) is None for each in tensors):
        return None
    real = {id(each): getattr(each, "constant", None) for each in tensors}
    if any(each is None or each.numel() > LARGEST_CONSTANT for each in real.values()):
        return None
    if any(isinstance(each, Symbolic) for each in pytree.tree_iter(list(args))):
        return None
    return map_tensors(lambda each: real[id(each)], args)


def _rule(op: OpOverload, keys: int) -> Kernel:
    if op.declaration is not None or any(map(op.has_kernel_for_dispatch_key, _SERVING_META)):
        return op.routes[keys & ~BACKENDS | META]
    if op._schema.returns:
        raise NotImplementedError(f"{op} has no fake rule: add one with library.register_fake")
    return lambda *args: None


class _FakeKernel:
    def __init__(self, op: OpOverload, keys: int) -> None:
        self.op, self.rule = op, _rule(op, keys)
        self.backend = META if keys & META else Key.CPU.bit
        self.real_keys = keys & ~BACKENDS | self.backend
        self.lifts = op.name() == "aten::lift_fresh"
        self.reads_data = bool({Tag.data_dependent_output, Tag.dynamic_output_shape} & {*op.tags})
        self.is_primitive = op.declaration is not None and Key.Meta in op.kernels
        # A composite's steps fold themselves, and a view shares the storage of its constant.
        self.folds = (
            self.is_primitive
            and self.backend != META
            and not (op.is_view or Tag.nondeterministic_seeded in op.tags)
        )

    def __call__(self, *given: Any) -> Any:
        args, tensors = given, tensors_in(given)
        mode = _mode_of(self.op, tensors)
        if self.lifts and not given[0]._keys & _FAKE:
            _remember(lifted := fake_of(given[0], mode, self.backend), given[0])
            return lifted
        if not all(each._keys & _FAKE for each in tensors):
            args = map_tensors(lambda each: _faked(self.op, mode, each), given)
            tensors = tensors_in(args)
        constants = _constants(args, tensors) if self.folds else None
        if self.op.written:
            result = self._write(mode, args, constants)
            originals = dict(zip(map(id, tensors), tensors_in(given), strict=True))
            return map_tensors(lambda each: originals.get(id(each), each), result)
        return self._run(mode, args) if constants is None else self._fold(mode, args, constants)

    def _run(self, mode: FakeTensorMode, args: Sequence[Any]) -> Any:
        def dress(tensor: Tensor) -> Tensor:
            # A custom operator's rule may ask for the meta device, meaning that of its arguments.
            is_placed = tensor._keys & self.backend or self.op.declaration is not None
            return tensor if tensor._keys & _FAKE and is_placed else fake_of(tensor, mode, backend)

        backend = self.backend
        with mode:
            result = self.rule(*args)
        if Tag.inplace_view in self.op.tags:
            # The tensor has taken the keys of the meta tensor that described its new window.
            own = args[0]._keys & (CLASS_KEYS | MAY_REQUIRE_GRAD)
            args[0]._keys = own | fake_keys(backend, args[0])
        return map_tensors(dress, result)

    def _really(self, constants: Sequence[Any]) -> Any:
        with unset_fake_temporarily():
            return self.op.routes[self.real_keys](*constants)

    def _write(self, mode: FakeTensorMode, args: Sequence[Any], constants: Any) -> Any:
        result = self._run(mode, args)
        if constants is not None and Tag.inplace_view not in self.op.tags:
            self._really(constants)
        elif self.is_primitive or self.op.declaration is None or Tag.inplace_view in self.op.tags:
            for tensor in tensors_in([args[index] for index in self.op.written]):
                if isinstance(tensor._storage, FakeStorage):
                    tensor._storage.known = None
        return result

    def _fold(self, mode: FakeTensorMode, args: Sequence[Any], constants: Sequence[Any]) -> Any:
        if self.reads_data:
            real = self._really(constants)
            result = map_tensors(lambda each: fake_of(each, mode, self.backend), real)
        else:
            result = self._run(mode, args)
            if any(each.numel() > LARGEST_CONSTANT for each in _tensors_of(result)):
                return result
            real = self._really(constants)
        for fake, value in zip(_tensors_of(result), _tensors_of(real), strict=True):
            _remember(fake, value)
        return result


def _tensors_of(result: Any) -> list[Tensor]:
    return tensors_in(result if type(result) is tuple else (result,))


register_fallback(_FAKE, Layer(_FakeKernel))
