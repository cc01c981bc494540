"""`custom_op`: a Python function as an operator that tracers and transforms keep whole."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.overload import OpOverload
from opweave.core.dispatch.resolution import Kernel
from opweave.core.dispatch.script_objects import EffectType
from opweave.core.dispatch.tags import Tag
from opweave.core.keys import AUTOGRAD, GRAD_MODE, DispatchKey, Key
from opweave.core.state import changed_keys
from opweave.library import rules
from opweave.library.inference import infer_schema
from opweave.library.libraries import Library, Tags, find_overload, listed_tags, split_name
from opweave.library.results import checked, from_results, returned_arguments, without_aliases
from opweave.library.rules import DeviceTypes
from opweave.schema import FunctionSchema


def opaque_kernel(op: OpOverload, function: Kernel) -> Kernel:
    """A kernel that autograd does not look into, and whose results are checked."""
    kernel = without_aliases(op, checked(op, function))

    def opaque(*args: Any) -> Any:
        with changed_keys(exclude=AUTOGRAD, drop=GRAD_MODE):
            return kernel(*args)

    return opaque


def default_fake(op: OpOverload) -> Kernel:
    """The fake rule of an operator that has none: enough if it returns nothing new."""
    owners = returned_arguments(op)

    def rule(*args: Any) -> Any:
        if None in owners:
            raise RuntimeError(f"{op.name()} has no fake impl: add one with register_fake")
        return from_results([args[owner] for owner in owners if owner is not None])

    return rule


def replacing_library(qualname: str) -> Library:
    """A library in which to define an operator anew, as running a notebook's cell again does."""
    lib = Library(split_name(qualname)[0], "FRAGMENT")
    if earlier := rules.custom_ops.pop(qualname, None):
        earlier._lib._destroy()
    return lib


def _defined(qualname: str) -> Any:
    if qualname not in rules.custom_ops:
        raise RuntimeError(f"the operator {qualname} does not exist: import what defines it first")
    return rules.custom_ops[qualname]


class CustomOpDef:
    """What `custom_op` returns. Call it, or use its methods to give the operator more rules."""

    def __init__(self, op: OpOverload, lib: Library) -> None:
        self._opoverload, self._lib = op, lib
        self._namespace, self._name, self._qualname = op.namespace, op._opname, op.name()
        self._kernels: dict[DispatchKey, Kernel] = {}
        self._disabled: set[DispatchKey] = set()
        op.kernels.setdefault(Key.Meta, default_fake(op))
        rules.custom_ops[self._qualname] = self

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._qualname})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _defined, (self._qualname,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._opoverload(*args, **kwargs)

    def register_kernel(self, device_types: DeviceTypes, fn: Kernel | None = None, /) -> Any:
        """Register the kernel for some device types, or with `None` for all of them."""
        op, keys = self._opoverload, rules.device_keys(device_types)

        def register(function: Kernel) -> None:
            for key in keys:
                self._kernels[key] = opaque_kernel(op, op.adapt(function))
                kernel = functools.partial(self._run, key)
                self._lib._register(op, key, kernel, allow_override=True)

        return rules.apply_or_decorate(register, fn)

    def _run(self, key: DispatchKey, *args: Any) -> Any:
        kernel = self._kernels.get(Key.CompositeExplicitAutograd if key in self._disabled else key)
        if kernel is None:
            raise RuntimeError(f"the {key.name} kernel of {self._qualname} is disabled")
        return kernel(*args)

    @contextmanager
    def set_kernel_enabled(self, device_type: str, enabled: bool = True) -> Iterator[None]:
        """Inside `with`, a device whose kernel is disabled uses the one for all devices."""
        (key,), before = rules.device_keys(device_type), self._disabled
        self._disabled = before - {key} if enabled else before | {key}
        try:
            yield
        finally:
            self._disabled = before

    def register_fake(self, fn: Kernel, /) -> Any:
        """See `library.register_fake`."""
        return rules.register_fake(self, fn, lib=self._lib)

    def register_autograd(
        self, backward: Kernel, /, *, setup_context: Kernel | None = None
    ) -> None:
        """See `library.register_autograd`."""
        rules.register_autograd(self, backward, setup_context=setup_context, lib=self._lib)

    def register_vmap(self, func: Kernel | None = None) -> Any:
        """See `library.register_vmap`."""
        return rules.register_vmap(self, func, lib=self._lib)

    def register_torch_dispatch(self, torch_dispatch_class: type, fn: Kernel | None = None) -> Any:
        """See `library.register_torch_dispatch`."""
        return rules.register_torch_dispatch(self, torch_dispatch_class, fn, lib=self._lib)

    def register_autocast(self, device_type: str, cast_inputs: dtypes.dtype) -> None:
        """See `library.register_autocast`."""
        rules.register_autocast(self, device_type, cast_inputs, lib=self._lib)

    def register_effect(self, effect: EffectType | None) -> None:
        """See `library.register_effect`."""
        rules.register_effect(self, effect, lib=self._lib)


def _check_schema(text: str, mutates_args: str | Iterable[str]) -> None:
    schema = FunctionSchema.parse(text)
    if schema.is_view:
        raise ValueError(f"the results of a custom_op may not alias its inputs, as in {text}")
    written = {each.name for each in schema.arguments.flat_all if each.is_write}
    if mutates_args != "unknown" and written != set(mutates_args):
        raise ValueError(f"{text} writes to {sorted(written)}, but mutates_args is {mutates_args}")


def custom_op(
    name: str,
    fn: Kernel | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
    tags: Tags = None,
) -> Any:
    """Make a function the operator `namespace::name`. Without `fn`, returns a decorator.

    The schema comes from the function's annotations unless it is given. `mutates_args` must name
    every argument that the function writes to, and no result may share memory with an argument.
    With `Tag.out` or `Tag.inplace`, the function returns the arguments that it writes to.
    """
    written = mutates_args if isinstance(mutates_args, str) else tuple(mutates_args)

    def decorate(function: Kernel) -> CustomOpDef:
        text = schema or infer_schema(function, mutates_args=written, tags=tags)
        # Everything that can fail comes before an earlier definition is replaced.
        _check_schema(split_name(name)[1] + text, written)
        rules.device_keys(device_types)
        labels = [*dict.fromkeys([Tag.pt2_compliant_tag, *listed_tags(tags)])]
        lib = replacing_library(name)
        lib.define(name + text, tags=labels)
        definition = CustomOpDef(find_overload(name), lib)
        definition.register_kernel(device_types, function)
        functools.update_wrapper(definition, function, updated=())
        return definition

    return decorate if fn is None else decorate(fn)
