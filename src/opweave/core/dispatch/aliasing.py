"""The `ADInplaceOrView` layer: writes count as versions, and views remember their base."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from threading import get_ident
from typing import Any

from opweave.core import writers
from opweave.core.dispatch.arguments import tensors_in
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import AUTOGRAD, GRAD_MODE, MAY_REQUIRE_GRAD, Key
from opweave.core.state import is_excluded, state
from opweave.core.tensor import Tensor, version_cell


def _check_unseen_write(base: Tensor) -> None:
    if not base.is_leaf and not is_excluded(AUTOGRAD):
        raise RuntimeError(
            "a view that was created in no_grad mode is being modified in place with grad mode "
            "enabled, which its base's graph would miss: make the view and the write in one mode"
        )


def _targets_of(op: OpOverload) -> Callable[[Sequence[Any]], Sequence[Tensor]]:
    """A function from the arguments of `op` to the tensors that it writes to."""
    if op.written == (0,) and str(op._schema.arguments[0].type) == "Tensor":
        return itemgetter(slice(1))
    return lambda args: tensors_in([args[index] for index in op.written])


def _count_writes(op: OpOverload, below: Kernel, keys: int) -> Kernel:
    in_grad_mode, targets_of = keys & GRAD_MODE and Tag.inplace_view not in op.tags, _targets_of(op)

    def kernel(*args: Any) -> Any:
        versions = []
        for tensor in targets_of(args):
            if not tensor._keys & AUTOGRAD and state.fresh_keys & AUTOGRAD:
                raise RuntimeError(
                    "an inference tensor can't be updated in place outside inference mode: "
                    "clone it first"
                )
            if in_grad_mode and tensor._base is not None and not tensor._keys & MAY_REQUIRE_GRAD:
                _check_unseen_write(tensor._base)
            cell = version_cell(tensor)
            versions.append((cell, cell[0] + 1))
        result = below(*args)
        # One call is one version, however many writes its kernel made.
        for cell, version in versions:
            cell[0] = version
        return result

    return kernel


def watching_writes(op: OpOverload, below: Kernel) -> Kernel:
    """Tells storages of an operator's writes.

    It belongs in a layer that is never excluded, since modes, subclasses and custom kernels write
    below `ADInplaceOrView`.
    """
    targets_of, active, moving = _targets_of(op), writers.active, writers.moving

    def kernel(*args: Any) -> Any:
        targets, thread = targets_of(args), get_ident()
        is_outermost = thread not in active
        try:
            if is_outermost:
                active[thread] = targets
                if moving:
                    writers.give_way()
            return below(*args)
        finally:  # a kernel that fails may have written too
            if is_outermost:
                active.pop(thread, None)
            for tensor in targets:
                if (storage := tensor._storage) is not None and storage._watch is not None:
                    storage._watch.changed()

    return kernel


def _link_views(op: OpOverload, below: Kernel, keys: int) -> Kernel:
    position = next(i for i, each in enumerate(op._schema.arguments) if each.alias_info)
    returns_many = len(op._schema.returns) > 1 or op._schema.returns[0].type.is_list_like()
    detaches = op.declaration is not None and op.declaration.detaches
    follows_base = MAY_REQUIRE_GRAD if keys & GRAD_MODE else 0

    def kernel(*args: Any) -> Any:
        result, source = below(*args), args[position]
        cell = source._version_cell or version_cell(source)
        for view in tensors_in(result) if returns_many else (result,):
            if view is source:
                continue
            view._version_cell = cell
            # A view is an inference tensor exactly if its source is.
            if view._keys != source._keys:
                view._keys = view._keys & ~AUTOGRAD | source._keys & AUTOGRAD
            if not detaches:
                view._base = source if source._base is None else source._base
                # A view of one that was cut off from its base's graph stays cut off.
                if follows_base and (source._base is None or source._keys & MAY_REQUIRE_GRAD):
                    view._keys |= follows_base
        return result

    return kernel


def _build(op: OpOverload, keys: int) -> Kernel | None:
    if Key.CompositeImplicitAutograd in op.kernels:
        return None
    if op.written:
        return _count_writes(op, op.routes[keys], keys)
    if op.is_view and any(each.alias_info for each in op._schema.returns):
        return _link_views(op, op.routes[keys], keys)
    return None


register_fallback(Key.ADInplaceOrView.bit, Layer(_build))
