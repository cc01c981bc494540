"""The `Conjugate` and `Negative` layers: views that show their memory with other signs.

Such a view has no array, so code that overlooks its signs fails and never reads wrong values. Only
the two operators that flip a sign meet one: kernels, modes and tracers get plain tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from opweave.core.dispatch.arguments import map_tensors, tensors_in
from opweave.core.dispatch.interpreters import Wrapper
from opweave.core.dispatch.modes import below_python
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import SIGNS, Key
from opweave.core.tensor import Tensor


class _Sign(NamedTuple):
    """One change of sign, as a view and as a computation. Each is its own inverse and adjoint."""

    bit: int
    flip: Callable[[Tensor], Tensor]
    compute: Callable[[Tensor], Tensor]

    def resolve(self, tensor: Tensor) -> Tensor:
        return self.compute(self.flip(tensor)) if signs_of(tensor) & self.bit else tensor


CONJUGATE = _Sign(Key.Conjugate.bit, lambda x: aten._conj(x), lambda x: aten._conj_physical(x))
NEGATIVE = _Sign(Key.Negative.bit, lambda x: aten._neg_view(x), lambda x: aten.neg(x))


def signs_of(tensor: Tensor) -> int:
    """The keys of the signs that a tensor shows flipped, also inside a transform."""
    while isinstance(tensor, Wrapper):
        tensor = tensor._inner
    return tensor._keys & SIGNS


def resolved(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its memory holds other signs than it shows."""
    return NEGATIVE.resolve(CONJUGATE.resolve(tensor)) if signs_of(tensor) else tensor


def flipped(tensor: Tensor, signs: int) -> Tensor:
    """A view of `tensor` with these signs flipped."""
    for sign in (CONJUGATE, NEGATIVE):
        if signs & sign.bit:
            tensor = sign.flip(tensor)
    return tensor


def _view(sign: _Sign, op: OpOverload, below: Kernel, *args: Any) -> Any:
    reads_memory = op is aten.view.dtype or (sign is CONJUGATE and op is aten.view_as_real.default)
    if reads_memory or op.declaration is None:
        raise RuntimeError(
            f"{op} can't view a tensor with the conjugate or negative bit set, whose memory holds "
            "other values than it shows: call resolve_conj() or resolve_neg() first"
        )
    with below_python():
        return map_tensors(sign.flip, below(sign.flip(args[0]), *args[1:]))


def _on_copies(sign: _Sign, op: OpOverload, below: Kernel, *args: Any) -> Any:
    marked = {id(each): each for each in tensors_in(args) if each._keys & sign.bit}
    with below_python():
        copies = {key: sign.resolve(each) for key, each in marked.items()}
    result = below(*map_tensors(lambda each: copies.get(id(each), each), args))
    written = {}
    for target in tensors_in([args[index] for index in op.written]):
        if (copy := copies.get(id(target))) is not None:
            written[id(copy)] = target
            with below_python():
                if target._shape != copy._shape:
                    target.resize_(copy._shape)
                sign.flip(target).copy_(sign.compute(copy))
    return map_tensors(lambda each: written.get(id(each), each), result) if written else result


def _build(sign: _Sign, op: OpOverload, keys: int) -> Kernel | None:
    is_composed = op.kernels.keys() == {Key.CompositeImplicitAutograd}
    if is_composed or Tag.inplace_view in op.tags:
        return None
    shows_argument = op.is_view and any(each.alias_info for each in op._schema.returns)
    return partial(_view if shows_argument else _on_copies, sign, op, op.routes[keys])


for _sign in (CONJUGATE, NEGATIVE):
    register_fallback(_sign.bit, Layer(partial(_build, _sign)))
