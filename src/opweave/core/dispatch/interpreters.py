"""The stack of function transforms, and the layer that hands each call to the innermost one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

from opweave._interrupts import atomic, scope
from opweave.core.dispatch.arguments import map_tensors
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import AUTOGRAD, BACKENDS, Key
from opweave.core.state import set_included, state
from opweave.core.tensor import Tensor, disabled_torch_function

TRANSFORMED = Key.FuncTorchDynamicLayerFrontMode.bit


class Interpreter:
    """One running transform. Inside `with`, it gets every operator call that the thread makes."""

    transform: TransformType
    # Whether an `autograd.Function` is to it no more than the code of its `forward`.
    inlines_functions = False

    def __init__(self) -> None:
        self.is_running = False
        self._level = len(state.interpreters) + 1

    def key(self) -> TransformType:
        return self.transform

    def level(self) -> int:
        return self._level

    def process(self, op: OpOverload, args: Sequence[Any]) -> Any:
        """Carry out a call in terms of the level below."""
        raise NotImplementedError

    def process_higher_order(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Carry out a call to a higher-order operator that has no rule for this transform."""
        raise NotImplementedError(f"{op} has no rule for {self.key()}")

    def inline(self, function: Any, args: Sequence[Any], forward: Callable[[], Any]) -> Any:
        """With `inlines_functions`, carry out a call of an `autograd.Function`."""
        return forward()

    def on_save(self, saved: Any) -> None:
        """Autograd has kept one of this level's tensors, as the `SavedTensor` given."""

    def owns(self, value: Any) -> bool:
        return isinstance(value, Wrapper) and value._interpreter is self

    def unwrap(self, tensor: Any) -> Tensor:
        """The tensor of the level below."""
        return tensor._inner if self.owns(tensor) else tensor

    @atomic
    def _push(self) -> None:
        state.interpreters += [self]
        set_included(TRANSFORMED, True)

    @atomic
    def _pop(self) -> None:
        del state.interpreters[-1]
        set_included(TRANSFORMED, state.interpreters != [])

    @atomic
    def __enter__(self) -> Self:
        self.is_running = True
        self._push()
        return self

    @atomic
    def __exit__(self, *_: object) -> None:
        self._pop()
        self.is_running = False

    @scope
    def lower(self) -> Iterator[None]:
        """Step aside, so that calls reach the level below."""
        self._pop()
        try:
            yield
        finally:
            self._push()


class Wrapper(Tensor):
    """A tensor as a transform's function sees it, around one of the level below."""

    __slots__ = ("_inner", "_interpreter")
    _inner: Tensor
    _interpreter: Any
    __torch_function__ = disabled_torch_function

    @classmethod
    def around(cls, inner: Tensor, interpreter: Interpreter) -> Self:
        wrapper = object.__new__(cls)
        wrapper._inner, wrapper._interpreter = inner, interpreter
        wrapper._array = wrapper._storage = None  # type: ignore[assignment]
        wrapper._base = wrapper._version_cell = wrapper._autograd = None
        wrapper._keys = inner._keys & (BACKENDS | AUTOGRAD) | TRANSFORMED
        wrapper._mirror()
        return wrapper

    def _mirror(self) -> None:
        """Take the sizes, strides and dtype from the inner tensor."""
        inner = self._inner
        self._shape, self._strides = inner._shape, inner._strides
        self._offset, self._dtype = inner._offset, inner._dtype

    def _outlive(self) -> Tensor:
        """What this stands for once its transform has returned."""
        return self._inner

    def untyped_storage(self) -> Any:
        raise RuntimeError(f"a {type(self).__name__} inside a transform has no storage")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(level={self._interpreter.level()}, value={self._inner!r})"


def surviving(tensor: Tensor) -> Tensor:
    """`tensor` without the wrappers of transforms that have returned."""
    while isinstance(tensor, Wrapper) and not tensor._interpreter.is_running:
        tensor = tensor._outlive()
    return tensor


def may_need_grad(tensor: Tensor) -> bool:
    """Whether `tensor` requires grad, at its own level or at one below."""
    return tensor.requires_grad or (isinstance(tensor, Wrapper) and may_need_grad(tensor._inner))


def _check_lowered(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Wrapper):
        raise RuntimeError(
            f"a {type(tensor).__name__} is used outside the transform or the thread that made it"
        )
    return tensor


def _build(op: OpOverload, keys: int) -> Kernel:
    def kernel(*values: Any) -> Any:
        args = map_tensors(surviving, values)
        if not state.interpreters:
            return op.call(map_tensors(_check_lowered, args))
        interpreter = state.interpreters[-1]
        if rule := op.functorch_table.get(interpreter.transform):
            return op.adapt(partial(rule, interpreter))(*args)
        return interpreter.process(op, args)

    return kernel


register_fallback(TRANSFORMED, Layer(_build))
