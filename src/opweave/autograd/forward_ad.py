"""Forward-mode derivatives with dual tensors: `dual_level`, `make_dual` and `unpack_dual`.

A dual tensor is an ordinary one whose storage has a shadow, which holds the tangents in the same
places. So views, writes through them and the tensors that autograd saves need no rules.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from opweave._interrupts import atomic, scope
from opweave.autograd.function import Function, run_forward
from opweave.core import geometry, pytree
from opweave.core.dispatch.arguments import is_inexact, map_tensors, tensors_in
from opweave.core.dispatch.mode_stacks import TorchDispatchMode, stack_for
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.signs import flipped, signs_of
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import GRAD_MODE, Key
from opweave.core.state import changed_keys, state
from opweave.core.storage import UntypedStorage
from opweave.core.tensor import Tensor, version_cell
from opweave.func.jacobians import jvp

__all__ = [
    "UnpackedDualTensor",
    "dual_level",
    "enter_dual_level",
    "exit_dual_level",
    "make_dual",
    "unpack_dual",
]


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


def _window(shadow: Tensor, tensor: Tensor) -> Tensor:
    """The part of a shadow that belongs to `tensor`. Shadows are real, for `view_as_real`."""
    if tensor.is_complex():
        strides = [*(2 * step for step in tensor.stride()), 1]
        pairs = shadow.as_strided((*tensor.shape, 2), strides, 2 * tensor._offset)
        window = aten.view_as_complex(pairs)
    else:
        window = shadow.as_strided(tensor.shape, tensor.stride(), tensor._offset)
    return flipped(window, signs_of(tensor))


def _fills_storage(tensor: Tensor) -> bool:
    order = geometry.memory_order(tensor.ndim, (tensor._shape, tensor.stride()))
    is_dense = geometry.is_dense_in(tensor._shape, tensor._strides, order)
    return is_dense and not signs_of(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _can_be_shadow(tangent: Tensor, tensor: Tensor) -> bool:
    """Whether the memory of `tangent` has the places that that of `tensor` has."""
    first, second = ((x.dtype, x.device, x.stride()) for x in (tangent, tensor))
    is_apart = tangent.untyped_storage() is not tensor.untyped_storage()
    return first == second and is_apart and _fills_storage(tangent) and _fills_storage(tensor)


class _SameCount(list[int]):
    """A version counter that is another in all but identity."""

    def __init__(self, cell: list[int]) -> None:
        super().__init__(cell)
        self.cell: list[int] = cell.cell if isinstance(cell, _SameCount) else cell

    def __getitem__(self, index: Any) -> Any:
        return self.cell[index]

    def __setitem__(self, index: Any, version: Any) -> None:
        self.cell[index] = version


def _without_tangent(alias: Tensor) -> Tensor:
    """Part a new alias from the tangent of its source, but not from its values or its version."""
    alias._version_cell = _SameCount(version_cell(alias))
    return alias


class _Level(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__(Key.PreDispatch)
        # By storage and then by version counter, which views share. A dual's primal has another.
        self._shadows: weakref.WeakKeyDictionary[
            UntypedStorage, dict[int, tuple[list[int], Tensor]]
        ] = weakref.WeakKeyDictionary()

    def paused(self) -> AbstractContextManager[Any]:
        return stack_for(Key.PreDispatch).popped()

    def _shadow(self, value: Any) -> Tensor | None:
        if not is_inexact(value) or value._storage is None:
            return None
        found = self._shadows.get(value._storage, {}).get(id(value._version_cell))
        return None if found is None else found[1]

    def is_dual(self, value: Any) -> bool:
        return self._shadow(value) is not None

    def tangent(self, tensor: Tensor) -> Tensor:
        """Zeros, for a tensor that has none."""
        if (shadow := self._shadow(tensor)) is None:
            return aten.zeros_like(tensor)
        with changed_keys(include=GRAD_MODE):
            return _window(shadow, tensor)

    def set_shadow(self, tensor: Tensor, shadow: Tensor) -> None:
        cell = version_cell(tensor)
        self._shadows.setdefault(tensor.untyped_storage(), {})[id(cell)] = cell, shadow

    def set_tangent(self, tensor: Tensor, tangent: Tensor) -> None:
        if (shadow := self._shadow(tensor)) is None:
            real = tensor.dtype.to_real()
            length = tensor.untyped_storage().nbytes() // real.itemsize
            self.set_shadow(tensor, shadow := tensor.new_zeros(length, dtype=real))
        window = _window(shadow, tensor)
        if window._shape == tangent._shape:
            for dim, size in enumerate(window._shape):
                if size > 1 and window.stride(dim) == 0 == tangent.stride(dim):  # expanded alike
                    window, tangent = window.narrow(dim, 0, 1), tangent.narrow(dim, 0, 1)
        window.copy_(tangent)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = func._forms.bind(args, kwargs or {})
        if not any(map(self.is_dual, tensors_in(values))):
            return func.call(values)
        if func._opname in ("resize_", "resize_as_", "set_") or func is aten.view.dtype:
            raise NotImplementedError(f"forward mode does not support {func} on a dual tensor")
        if func.is_view or Tag.inplace_view in func.tags:
            result = func.call(values)
            if func._opname in ("detach", "detach_"):
                return _without_tangent(result)
            # Some views, such as `reshape`, may copy.
            if all(map(self.is_dual, filter(is_inexact, pytree.tree_leaves(result)))):
                return result
        return self._push(func, values)

    def _push(self, op: OpOverload, values: Sequence[Any]) -> Any:
        written = [*filter(is_inexact, tensors_in([values[i] for i in op.written]))]
        primals = {id(x): x for x in (*filter(self.is_dual, tensors_in(values)), *written)}

        def run(*given: Tensor) -> tuple[list[Tensor], Any]:
            by_id = dict(zip(primals, given, strict=True))
            result = op.call(map_tensors(lambda x: by_id.get(id(x), x), values))
            fresh = filter(is_inexact, pytree.tree_leaves(result))
            return [*(by_id[id(x)] for x in written), *fresh], result

        # The copies keep what the reverse mode saves from the writes below.
        tangents = [
            self.tangent(x).clone() if written else self.tangent(x) for x in primals.values()
        ]
        outputs, pushed, result = jvp(run, (*primals.values(),), (*tangents,), has_aux=True)
        for position, (output, tangent) in enumerate(zip(outputs, pushed, strict=True)):
            if position < len(written) or not self.is_dual(output):
                self.set_tangent(output, tangent)
        return result

    def follows(self, args: Sequence[Any]) -> bool:
        return self in stack_for(Key.PreDispatch).modes and any(map(self.is_dual, args))

    def apply(self, function: type[Function], args: tuple[Any, ...]) -> Any:
        """`Function.apply` for dual arguments."""
        with self.paused():
            ctx, result = run_forward(function, args)
            given = [
                self.tangent(x)
                if self.is_dual(x) or (is_inexact(x) and ctx._materializes)
                else None
                for x in args
            ]
            ctx._saved, dirty = list(ctx._for_forward), ctx._dirty
            pushed = function.jvp(ctx, *given)
            is_single = not isinstance(result, tuple)

            def with_own_tangent(output: Any) -> Any:
                is_alias = self.is_dual(output) and not any(output is each for each in dirty)
                return _without_tangent(output.detach()) if is_alias else output

            result = ctx.attach(args, pytree.tree_map(with_own_tangent, result))
            outputs = (result,) if is_single else result
            tangents = pushed if isinstance(pushed, tuple) else (pushed,)
            if len(tangents) != len(outputs):
                raise RuntimeError(
                    f"{function.__name__}.jvp returned {len(tangents)} tangents for "
                    f"{len(outputs)} results"
                )
            for output, tangent in zip(outputs, tangents, strict=True):
                if tangent is not None and is_inexact(output):
                    self.set_tangent(output, tangent)
            return result


@atomic
def _current(level: int | None) -> _Level:
    if state.dual_level is None or level not in (None, 0):
        named = "" if level is None else f" {level}"
        raise RuntimeError(f"no dual level{named} exists: enter one with dual_level()")
    current: _Level = state.dual_level
    return current


def enter_dual_level() -> int:
    """Start to follow tangents in this thread. Levels do not nest, so each is number 0."""
    if state.dual_level is not None:
        raise RuntimeError("Nested forward mode AD is not supported: use func.jvp")
    state.dual_level = _Level().__enter__()
    return 0


@atomic
def exit_dual_level(*, level: int | None = None) -> None:
    """End the level. Its dual tensors lose their tangents."""
    _current(level).__exit__()
    state.dual_level = None


@scope
def dual_level() -> Iterator[int]:
    """The block in which dual tensors have their tangents."""
    level = enter_dual_level()
    try:
        yield level
    finally:
        exit_dual_level()


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A view of `tensor` that carries `tangent` through the operators that it meets."""
    current = _current(level)
    for role, each in (("primal", tensor), ("tangent", tangent)):
        if not is_inexact(each):
            raise ValueError(f"the {role} must be floating point or complex, not {each.dtype}")
    if tensor.shape != tangent.shape:
        raise RuntimeError(f"a tensor of {tensor.shape} can't have a tangent of {tangent.shape}")
    if current.is_dual(tensor) or current.is_dual(tangent):
        raise RuntimeError("the primal or the tangent is a dual tensor already")
    if state.interpreters:
        raise NotImplementedError("make_dual is not supported inside a transform: use func.jvp")
    with current.paused():
        dual = _without_tangent(aten.alias(tensor))
        if _can_be_shadow(tangent, tensor):
            reals = aten.view_as_real(tangent) if tangent.is_complex() else tangent
            current.set_shadow(dual, reals.as_strided((reals.numel(),), (1,)))
        else:
            current.set_tangent(dual, tangent)
    return dual


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """Views of a dual tensor's value and of its tangent. Any other tensor, and `None`."""
    if state.dual_level is not None and state.interpreters:
        raise NotImplementedError("unpack_dual is not supported inside a transform: use func.jvp")
    if state.dual_level is None or not (current := _current(level)).is_dual(tensor):
        return UnpackedDualTensor(tensor, None)
    with current.paused():
        return UnpackedDualTensor(_without_tangent(aten.alias(tensor)), current.tangent(tensor))
