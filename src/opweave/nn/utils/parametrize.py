"""Making a module's tensor a function of other tensors, which are trained in its place."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import opweave
from opweave.core.tensor import Tensor
from opweave.nn.modules import Module, ModuleDict, ModuleList
from opweave.nn.parameter import Parameter

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "transfer_parametrizations_and_params",
    "type_before_parametrizations",
]


class _Cache(threading.local):
    values: dict[Module, Tensor] | None = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Inside, each parametrized tensor is computed only once."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _check_alike(value: Any, model: Tensor, source: str) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{source} must return a tensor, not {type(value).__name__}")
    if (value.dtype, value.shape) != (model.dtype, model.shape):
        raise ValueError(
            f"{source} may not change the dtype or shape unless unsafe=True, but turned "
            f"{model.dtype} {list(model.shape)} into {value.dtype} {list(value.shape)}"
        )


def _inverse_if_any(parametrization: Any, value: Any) -> Any:
    if hasattr(parametrization, "right_inverse"):
        with opweave.no_grad(), contextlib.suppress(NotImplementedError):
            return parametrization.right_inverse(value)
    return value


def _take(target: Tensor, value: Tensor) -> None:
    """Give a tensor a new value, keeping its identity: an optimizer may hold it."""
    if value.dtype != target.dtype:
        raise ValueError(f"a tensor of {target.dtype} can't be replaced by one of {value.dtype}")
    with opweave.no_grad():
        target.set_(value.detach())


def _register(module: Module, name: str, tensor: Tensor) -> None:
    is_parameter = isinstance(tensor, Parameter)
    (module.register_parameter if is_parameter else module.register_buffer)(name, tensor)  # type: ignore[arg-type]


class ParametrizationList(ModuleList):
    """A chain of parametrizations, with its input: `original`, or `original0`, `original1`..."""

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise ValueError("a ParametrizationList needs at least one module")
        super().__init__(modules)
        before, inputs = original.detach(), original
        for module in reversed(modules):
            inputs = _inverse_if_any(module, inputs)
        self.unsafe, self.is_tensor = unsafe, isinstance(inputs, Tensor)
        parts: Any = [inputs] if self.is_tensor else inputs
        if not isinstance(parts, Sequence) or not all(isinstance(each, Tensor) for each in parts):
            raise ValueError(f"right_inverse must return one or more tensors, not {inputs!r}")
        self.ntensors = len(parts)
        if self.is_tensor:
            _take(original, inputs)
            parts = [original]
        elif isinstance(original, Parameter):
            parts = [Parameter(each, original.requires_grad) for each in parts]
        for name, part in zip(self._names(), parts, strict=True):
            _register(self, name, part)
        if not unsafe:
            try:
                _check_alike(self(), before, "a parametrization")
            except Exception:
                _take(original, before)
                raise

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _originals(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names()]

    def right_inverse(self, value: Any) -> None:
        """Set the originals so that the chain gives `value`."""
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise RuntimeError(f"{type(module).__name__} does not implement right_inverse")
            with opweave.no_grad():
                value = module.right_inverse(value)
        parts = [value] if self.is_tensor else value
        is_sequence = isinstance(parts, Sequence) and len(parts) == self.ntensors
        if not is_sequence or not all(isinstance(each, Tensor) for each in parts):
            raise ValueError(f"right_inverse must return {self.ntensors} tensors, not {value!r}")
        for original, part in zip(self._originals(), parts, strict=True):
            _take(original, part)

    def forward(self) -> Tensor:
        first, *others = self
        value = first(*self._originals())
        for module in others:
            value = module(value)
        return value


def _computed(name: str) -> property:
    def get(module: Any) -> Tensor:
        chain, values = module.parametrizations[name], _cache.values
        if values is None:
            return chain()
        if chain not in values:
            values[chain] = chain()
        return values[chain]

    return property(get, lambda module, value: module.parametrizations[name].right_inverse(value))


def _refuse_pickling(module: Module) -> NoReturn:  # noqa: ARG001
    raise RuntimeError("a parametrized module can't be pickled: save its state_dict() instead")


def _deepcopy(module: Module, memo: dict[int, Any]) -> Module:
    twin = memo[id(module)] = object.__new__(type(module))
    Module.__setstate__(twin, copy.deepcopy(Module.__getstate__(module), memo))
    return twin


def _set_class(module: Any, plain: type, names: Sequence[str]) -> None:
    """Give a module a property for each name. The class is new, since copies share the old one."""
    members: dict[str, Any] = {name: _computed(name) for name in names}
    members["__getstate__"] = _refuse_pickling
    if not hasattr(plain, "__deepcopy__"):
        members["__deepcopy__"] = _deepcopy
    module.__class__ = type(f"Parametrized{plain.__name__}", (plain,), members) if names else plain


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the named tensor, or else any, has a parametrization."""
    chains = getattr(module, "parametrizations", None)
    if not isinstance(chains, ModuleDict):
        return False
    return len(chains) > 0 if tensor_name is None else tensor_name in chains


def type_before_parametrizations(module: Module) -> type:
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    """From now on, compute `module.<tensor_name>` by applying `parametrization`.

    If that has a `right_inverse`, the tensor keeps its value and can be assigned to. Unless
    `unsafe`, it is checked to keep the shape and dtype.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            value = getattr(module, tensor_name)
            _check_alike(parametrization(value), value, "a parametrization")
            _check_alike(_inverse_if_any(parametrization, value), value, "right_inverse")
        chain = module.parametrizations[tensor_name]
        chain.append(parametrization)
        chain.unsafe |= unsafe
        return module
    if (original := (module._parameters | module._buffers).get(tensor_name)) is None:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer '{tensor_name}'")
    chain = ParametrizationList([parametrization], original, unsafe)
    plain = type_before_parametrizations(module)
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = chain
    _set_class(module, plain, list(module.parametrizations))
    return module


def remove_parametrizations(
    module: Module, tensor_name: str, leave_parametrized: bool = True
) -> Module:
    """Make the tensor a plain one again, with its computed value or else its original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__} has no parametrization on '{tensor_name}'")
    chain, plain = module.parametrizations[tensor_name], type_before_parametrizations(module)
    tensor = chain._originals()[0]
    if leave_parametrized:
        with opweave.no_grad():
            value = chain()
        if chain.is_tensor:
            _take(tensor, value)
        elif isinstance(tensor, Parameter):
            tensor = Parameter(value, tensor.requires_grad)
        else:
            tensor = value
    elif not chain.is_tensor:
        raise ValueError(f"'{tensor_name}' is made from several tensors, so has no one original")
    del module.parametrizations[tensor_name]
    _set_class(module, plain, list(module.parametrizations))
    if not module.parametrizations:
        del module.parametrizations
    _register(module, tensor_name, tensor)
    return module


def transfer_parametrizations_and_params(
    from_module: Module, to_module: Module, tensor_name: str | None = None
) -> Module:
    """Have `to_module` share the parametrizations of `from_module`, and their originals."""
    if not is_parametrized(from_module):
        return to_module
    for name in list(from_module.parametrizations) if tensor_name is None else [tensor_name]:
        chain = from_module.parametrizations[name]
        if not hasattr(to_module, name):
            setattr(to_module, name, Parameter(getattr(from_module, name)))
        for parametrization in chain:
            register_parametrization(to_module, name, parametrization, unsafe=chain.unsafe)
        for original in chain._names():
            setattr(to_module.parametrizations[name], original, getattr(chain, original))
    return to_module
