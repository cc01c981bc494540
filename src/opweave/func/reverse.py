"""Reverse-mode derivatives as a transform: `vjp` and `grad`.

Each running `vjp` has a graph of its own, which ordinary autograd records on its wrappers. The
backward pass runs after the transform has returned, so the levels outside see it as plain code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opweave._interrupts import atomic
from opweave.autograd import engine
from opweave.autograd.grad_mode import set_grad_enabled
from opweave.autograd.nodes import Node, edge_of, set_history
from opweave.autograd.saved import SavedTensor
from opweave.core import keys as keysets
from opweave.core import pytree
from opweave.core.dispatch.arguments import keys_of, map_tensors, tensors_in
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.interpreters import Interpreter, Wrapper, surviving
from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.overload import OpOverload, register_fallback
from opweave.core.dispatch.resolution import Kernel, Layer
from opweave.core.keys import AUTOCAST, AUTOGRAD, GRAD_MODE, RUNTIME, Key
from opweave.core.state import changed_keys, is_grad_enabled, state
from opweave.core.tensor import Tensor, version_cell

ArgNums = int | tuple[int, ...]
_RECORDING = AUTOGRAD | Key.ADInplaceOrView.bit
_UNWRAP = Key.FuncTorchDynamicLayerBackMode.bit
_OTHER_LEVELS = RUNTIME & ~(_RECORDING | AUTOCAST)


class GradTrackingTensor(Wrapper):
    __slots__ = ()


class GradInterpreter(Interpreter):
    transform = TransformType.Grad

    def __init__(self, for_jvp: bool = False) -> None:
        super().__init__()
        # Forward mode sees through `no_grad`, and asks a `Function` for its `jvp`.
        self.for_jvp = for_jvp
        # What forward mode must copy before a write, by the identity of the version counter.
        self._saved: dict[int, list[SavedTensor]] = {}
        self._outer_records = is_grad_enabled()
        self._outer_excluded = state.keys >> keysets.EXCLUDED_SHIFT & _RECORDING

    @atomic
    def __exit__(self, *_: object) -> None:
        Interpreter.__exit__(self)
        self._saved.clear()

    def on_save(self, saved: SavedTensor) -> None:
        if self.for_jvp and self.is_running:
            self._saved.setdefault(id(saved.cell), []).append(saved)

    def wrap(self, tensor: Tensor) -> Tensor:
        if self.owns(tensor):
            return tensor
        wrapper = GradTrackingTensor.around(tensor, self)
        wrapper._keys |= (Key.AutogradMeta if tensor.is_meta else Key.AutogradCPU).bit
        return wrapper

    def lift(self, tensor: Tensor) -> Tensor:
        """`wrap` for a tensor from outside, whose later writes autograd must notice."""
        if (wrapper := self.wrap(tensor)) is not tensor:
            wrapper._version_cell = version_cell(tensor)
        return wrapper

    def outer_mode(self) -> changed_keys:
        """Autograd as the level below had it, whatever this level has switched on or off."""
        return changed_keys(
            drop=0 if self._outer_records else GRAD_MODE,
            exclude=self._outer_excluded,
            admit=_RECORDING & ~self._outer_excluded,
        )

    def process(self, op: OpOverload, args: Sequence[Any]) -> Any:
        captured = [x for x in tensors_in([args[i] for i in op.written]) if not self.owns(x)]
        if captured and any(self.owns(x) and x.requires_grad for x in tensors_in(args)):
            raise RuntimeError(
                "inside grad or vjp, a differentiated value is written to a tensor that the "
                "function captured: pass that tensor as an argument"
            )
        if captured:
            self._copy_saved(captured)
            with self.lower(), self.outer_mode():
                return op.call(map_tensors(self.unwrap, args))
        args = map_tensors(self.lift, args)
        keys = keysets.effective(keys_of(args) | state.keys) | (GRAD_MODE if self.for_jvp else 0)
        return op.routes[keys & ~_OTHER_LEVELS | _UNWRAP](*args)

    def _copy_saved(self, targets: Sequence[Tensor]) -> None:
        for target in targets:
            for saved in self._saved.pop(id(target._version_cell), ()):
                with self.lower(), self.outer_mode():
                    copy = self.unwrap(saved.kept).clone()
                saved.replace(self.wrap(copy))

    def run_below(self, op: OpOverload, args: Sequence[Any]) -> Any:
        targets = tensors_in([args[i] for i in op.written])
        self._copy_saved(targets)
        with self.lower(), self.outer_mode():
            result = op.call(map_tensors(self.unwrap, args))
        written = {}
        for wrapper in targets:
            assert isinstance(wrapper, Wrapper)
            wrapper._mirror()
            written[id(wrapper._inner)] = wrapper
        return map_tensors(lambda y: written[id(y)] if id(y) in written else self.wrap(y), result)


def _build_unwrap(op: OpOverload, keys: int) -> Kernel:  # noqa: ARG001
    return lambda *args: state.interpreters[-1].run_below(op, args)


register_fallback(_UNWRAP, Layer(_build_unwrap))


def _check_differentiable(leaves: Sequence[Any], role: str) -> None:
    for leaf in leaves:
        if not isinstance(leaf, Tensor) or leaf.dtype.kind not in "fc":
            found = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
            raise RuntimeError(f"the {role} must be floating point or complex tensors, not {found}")


def split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError("with has_aux=True, the function must return a tuple (output, aux)")
    return result


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and a function from cotangents of that to gradients of `primals`."""
    return record(GradInterpreter(), func, primals, has_aux)


def record(
    level: GradInterpreter, func: Callable[..., Any], primals: Any, has_aux: bool
) -> tuple[Any, ...]:
    """`vjp` at a given level."""
    leaves, input_spec = pytree.tree_flatten(primals)
    _check_differentiable(leaves, "differentiated arguments")
    with level, changed_keys(include=GRAD_MODE, admit=_RECORDING):
        inputs = [level.lift(surviving(leaf)).requires_grad_() for leaf in leaves]
        for each in inputs if level.for_jvp else ():
            set_history(each, Node(()))  # not a leaf, so that the function may write to it
        targets = [edge_of(each) for each in inputs]
        result, aux = split_aux(func(*pytree.tree_unflatten(inputs, input_spec)), has_aux)
        outputs, output_spec = pytree.tree_flatten(result)
        checked = [x for x in outputs if not (level.for_jvp and isinstance(x, Tensor))]
        _check_differentiable(checked, "function's results")
        roots = [edge_of(each if level.owns(each) else None) for each in outputs]
    result, aux = pytree.tree_map_only(Tensor, surviving, (result, aux))
    shapes = [each.shape for each in outputs]

    def pullback(
        cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        seeds, spec = pytree.tree_flatten(cotangents)
        if spec != output_spec or [getattr(each, "shape", None) for each in seeds] != shapes:
            raise RuntimeError(
                f"expected cotangents shaped like the results: {output_spec}, {shapes}"
            )
        with set_grad_enabled(is_grad_enabled() if create_graph is None else create_graph):
            arrived = engine.run(roots, seeds, targets, retain_graph) if targets else {}
        found = [
            aten.zeros_like(leaf) if arrived[edge] is None else arrived[edge]
            for leaf, edge in zip(leaves, targets, strict=True)
        ]
        return pytree.tree_unflatten(found, input_spec)

    return (result, pullback, aux) if has_aux else (result, pullback)


def choose_arguments(
    func: Callable[..., Any], argnums: ArgNums, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`func` as a function of the arguments at `argnums` alone, and their values."""
    given = argnums if isinstance(argnums, tuple) else (argnums,)
    if not given or not all(type(each) is int and -len(args) <= each < len(args) for each in given):
        raise RuntimeError(f"argnums={argnums!r} does not choose among {len(args)} arguments")
    places = [each % len(args) for each in given]
    if len(set(places)) < len(places):
        raise RuntimeError(f"argnums={argnums!r} names an argument twice")

    def chosen(*values: Any) -> Any:
        replaced = dict(zip(places, values, strict=True))
        return func(*(replaced.get(place, value) for place, value in enumerate(args)), **kwargs)

    return chosen, tuple(args[place] for place in places)


def grad_and_value(
    func: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `func`, and its value."""

    @functools.wraps(func, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        chosen, primals = choose_arguments(func, argnums, args, kwargs)
        value, pullback, *aux = vjp(chosen, *primals, has_aux=has_aux)
        if not isinstance(value, Tensor) or value.ndim:
            found = value.shape if isinstance(value, Tensor) else type(value).__name__
            raise RuntimeError(f"grad needs a function that returns a scalar tensor, not {found}")
        gradients = pullback(aten.ones_like(value), retain_graph=False)
        chosen_gradients = gradients if isinstance(argnums, tuple) else gradients[0]
        return chosen_gradients, (value, *aux) if has_aux else value

    return differentiated


def grad(
    func: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `func`."""

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        gradients, value = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient
