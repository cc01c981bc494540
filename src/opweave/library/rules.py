"""Gives an operator its kernels and its rules for fake tensors, autograd, vmap and the rest.

Each function takes the operator as a name, an overload or a `custom_op`. What it registers lasts
as long as `lib`, or for good if there is none. Without `func`, it returns a decorator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opweave.amp.autocast_mode import cast_and_call
from opweave.core import dtypes, pytree
from opweave.core.dispatch.base import TransformType
from opweave.core.dispatch.modes import TorchDispatchMode
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.overrides import by_precedence
from opweave.core.dispatch.resolution import Kernel, Layer, fallbacks, resolve_among
from opweave.core.dispatch.script_objects import EffectType
from opweave.core.keys import DispatchKey, DispatchKeySet, Key, at_or_above
from opweave.core.state import state
from opweave.core.tensor import Tensor
from opweave.func.mapping import call_vmap_rule
from opweave.library.gradients import recorder
from opweave.library.libraries import Library, Tags, find_overload, split_name
from opweave.library.results import checked

DeviceTypes = str | Sequence[str] | None
_DEVICE_KEYS = {
    **{key.name.lower(): key for key in (Key.CPU, Key.CUDA, Key.MPS, Key.XPU, Key.Meta)},
    "privateuseone": Key.PrivateUse1,
    "default": Key.CompositeExplicitAutograd,
}
_lasting: dict[str, Library] = {}
# The definitions that `custom_op` made, by name.
custom_ops: dict[str, Any] = {}


def library_for(namespace: str, lib: Library | None) -> Library:
    if lib is None and namespace not in _lasting:
        _lasting[namespace] = Library(namespace, "FRAGMENT")
    return lib or _lasting[namespace]


def overload_of(op: Any) -> OpOverload:
    found = find_overload(op) if isinstance(op, str) else getattr(op, "_opoverload", op)
    if not isinstance(found, OpOverload):
        raise ValueError(f"expected an operator's name, an OpOverload or a custom_op, not {op!r}")
    return found


def _target(op: Any, lib: Library | None) -> tuple[OpOverload, Library]:
    overload = overload_of(op)
    if lib is None and (custom := custom_ops.get(overload.name())):
        return overload, custom._lib
    return overload, library_for(overload.namespace, lib)


def apply_or_decorate(register: Callable[[Kernel], object], func: Kernel | None) -> Any:
    def decorate(function: Kernel) -> Kernel:
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        register(function)
        return function

    return decorate if func is None else decorate(func)


def device_keys(types: DeviceTypes) -> list[DispatchKey]:
    """The keys that device types or the names of keys stand for. `None` is every device."""
    names = ["default"] if types is None else [types] if isinstance(types, str) else types
    return [_DEVICE_KEYS.get(name) or Key.parse(name) for name in names]


def define(qualname: str, schema: str, *, lib: Library | None = None, tags: Tags = ()) -> None:
    """Define `namespace::name` with a schema such as `(Tensor x) -> Tensor`."""
    namespace, name = split_name(qualname)
    if not schema.lstrip().startswith("("):
        raise ValueError(f"expected a schema with no name, like '(Tensor x) -> ()', not {schema!r}")
    library_for(namespace, lib).define(f"{namespace}::{name}{schema.strip()}", tags=tags)


def impl(qualname: Any, types: Any, func: Any = None, *, lib: Library | None = None) -> Any:
    """Register a kernel for device types or dispatch keys, or for every device with "default"."""
    if isinstance(qualname, Library):  # the older form: library, name, dispatch key
        return apply_or_decorate(lambda fn: qualname.impl(types, fn, func or ""), None)
    name = qualname if isinstance(qualname, str) else overload_of(qualname).name()
    custom = custom_ops.get(name) if lib is None else None
    library = custom._lib if custom else library_for(split_name(name)[0], lib)

    def register(function: Kernel) -> None:
        for key in device_keys(types):
            library.impl(name, function, key)

    return apply_or_decorate(register, func)


def register_kernel(
    op: Any, device_types: DeviceTypes, func: Kernel | None = None, *, lib: Library | None = None
) -> Any:
    """Register the kernel for some device types, or with `None` for all of them."""
    if lib is None and (custom := custom_ops.get(overload_of(op).name())):
        return custom.register_kernel(device_types, func)
    return impl(op, device_types, func, lib=lib)


class RegisteredKernel:
    """An operator's kernel as it was when `get_kernel` was called."""

    def __init__(self, op: OpOverload, key: DispatchKey) -> None:
        resolved = resolve_among(op.kernels, key, op.name())
        self.op, self.key, self.kernel = op, key, op.kernels.get(resolved) or fallbacks[resolved]

    def call_boxed(self, keyset: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        """Run the kernel, which may pass the call on to the lower keys of `keyset`."""
        bound = self.op._forms.bind(args, kwargs)
        if not isinstance(self.kernel, Layer):
            return self.kernel(*bound)
        below = self.op.with_facts(keyset, bound) & ~at_or_above(self.key)
        return (self.kernel.build(self.op, below) or self.op.routes[below])(*bound)


def get_kernel(op: Any, dispatch_key: str | DispatchKey) -> RegisteredKernel:
    """The kernel that serves a key now, for a kernel that replaces it to fall back on."""
    return RegisteredKernel(overload_of(op), Key.parse(dispatch_key))


def register_fake(
    op: Any, func: Kernel | None = None, *, lib: Library | None = None, allow_override: bool = True
) -> Any:
    """Register the rule that gives results of the right shapes and dtypes without reading data."""
    op, library = _target(op, lib)
    if op._can_decompose():
        raise RuntimeError(
            f"{op.name()} has a CompositeImplicitAutograd kernel, which serves fake tensors too"
        )

    def register(function: Kernel) -> None:
        library._register(
            op, Key.Meta, checked(op, op.adapt(function)), allow_override=allow_override
        )

    return apply_or_decorate(register, func)


class FakeContext:
    """What a fake rule may ask of the tracer that runs it."""

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> Any:
        """A symbol for a size that depends on data."""
        if type(min) is not int or not (max is None or type(max) is int):
            raise ValueError(f"the bounds of a size must be plain integers, not {min} and {max}")
        if min < 0 or (max is not None and max < min):
            raise ValueError(f"no size lies between {min} and {max}")
        modes = state.fake_modes
        if not modes or modes[-1].shape_env is None:
            raise RuntimeError(
                "a size that depends on data needs fake tensors whose mode has a shape_env"
            )
        return modes[-1].shape_env.create_unbacked_size(min=min, max=max)

    create_unbacked_symint = new_dynamic_size


def get_ctx() -> FakeContext:
    """The context of the fake rule that is running."""
    return FakeContext()


def _refuse_keyword_tensors(op: OpOverload, rule: str) -> None:
    if any(each.kwarg_only and each.type.is_tensor_like() for each in op._schema.arguments):
        raise NotImplementedError(f"{rule} can't serve keyword-only tensors, as in {op._schema}")


def register_autograd(
    op: Any, backward: Kernel, /, *, setup_context: Kernel | None = None, lib: Library | None = None
) -> None:
    """Register `backward(ctx, *grads)`, which returns a gradient for each positional input.

    `setup_context(ctx, inputs, output)` saves what it needs. If the operator has keyword-only
    arguments, that is `setup_context(ctx, inputs, keyword_only_inputs, output)`.
    """
    op, library = _target(op, lib)
    if op.written or op.is_view:
        raise RuntimeError(
            f"can't register an autograd formula for the non-functional operator {op._schema}: "
            "give it to a functional variant (see define_with_variants)"
        )
    _refuse_keyword_tensors(op, "register_autograd")
    if op._can_decompose():
        raise RuntimeError(
            f"{op.name()} has a CompositeImplicitAutograd kernel, which autograd sees through: "
            "register that kernel for CompositeExplicitAutograd instead"
        )
    library._register(op, Key.Autograd, recorder(backward, setup_context), allow_override=True)


def register_vmap(op: Any, func: Kernel | None = None, *, lib: Library | None = None) -> Any:
    """Register `func(info, in_dims, *args) -> (output, out_dims)`. Without one, vmap loops."""
    op, library = _target(op, lib)
    _refuse_keyword_tensors(op, "register_vmap")

    def register(function: Kernel) -> None:
        def rule(level: Any, /, *args: Any, **kwargs: Any) -> Any:
            return call_vmap_rule(level, function, op, *args, **kwargs)

        library._enter(op.functorch_table, TransformType.Vmap, rule, op.invalidate)

    return apply_or_decorate(register, func)


def register_torch_dispatch(
    op: Any, torch_dispatch_class: type, func: Kernel | None = None, *, lib: Library | None = None
) -> Any:
    """Register a function that stands in for a mode's or a subclass's `__torch_dispatch__`."""
    op, library = _target(op, lib)
    kind = torch_dispatch_class
    if not (isinstance(kind, type) and issubclass(kind, TorchDispatchMode | Tensor)):
        raise TypeError(f"expected a subclass of TorchDispatchMode or Tensor, not {kind!r}")

    def register(function: Kernel) -> None:
        def rule(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
            tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            overriders = by_precedence(x for x in tensors if x._class_keys & Key.Python.bit)
            return function(handler, op, tuple(map(type, overriders)), args, kwargs)

        if kind in op.library_rules:
            raise RuntimeError(f"{op.name()} already has a rule for {kind.__name__}")
        bound = partial(rule, kind) if issubclass(kind, Tensor) else rule
        library._enter(op.library_rules, kind, bound, op.invalidate)

    return apply_or_decorate(register, func)


def register_autocast(
    op: Any, device_type: str, cast_inputs: dtypes.dtype, *, lib: Library | None = None
) -> None:
    """Inside `autocast`, cast floating point inputs and run the operator with autocast off."""
    op, library = _target(op, lib)
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"device_type is 'cpu' or 'cuda', not {device_type!r}")
    if not isinstance(cast_inputs, dtypes.dtype):
        raise ValueError(f"cast_inputs must be a dtype, not {cast_inputs!r}")
    key = Key.AutocastCPU if device_type == "cpu" else Key.AutocastCUDA
    library._register(op, key, lambda *a: cast_and_call(op, a, cast_inputs), allow_override=True)


def register_effect(op: Any, effect: EffectType | None, *, lib: Library | None = None) -> None:
    """Declare that calls have an effect, so that graphs neither drop nor reorder them."""
    op, library = _target(op, lib)
    if not (effect is None or isinstance(effect, EffectType)):
        raise TypeError(f"effect must be an EffectType or None, not {effect!r}")
    library._enter(vars(op), "effect", effect, op.invalidate)
