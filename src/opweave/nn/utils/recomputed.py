"""What the older weight and spectral normalizations share: a hook that remakes a weight."""

from typing import Any, ClassVar

from opweave.core.tensor import Tensor
from opweave.nn.base.calling import Recomputing
from opweave.nn.modules import Module
from opweave.nn.parameter import Parameter


class RecomputedWeight(Recomputing):
    """Before each call of a module, computes its attribute `name` from `<name>_<suffix>`."""

    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, module: Module, name: str) -> None:
        if self._key_in(module, name) is not None:
            raise RuntimeError(f"'{name}' already has a {type(self).__name__} hook")
        if module._parameters.get(name) is None:
            raise ValueError(f"{type(module).__name__} has no parameter '{name}'")
        self.name = name

    @property
    def _tensor_name(self) -> str:  # type: ignore[override]
        return self.name

    @classmethod
    def _key_in(cls, module: Module, name: str) -> int | None:
        hooks = module._forward_pre_hooks.items()
        return next((k for k, hook in hooks if isinstance(hook, cls) and hook.name == name), None)

    def parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.suffixes]

    def compute_weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def attach(self, module: Module, first_value: Tensor, *parts: Tensor) -> None:
        delattr(module, self.name)
        for suffix, part in zip(self.suffixes, parts, strict=True):
            if isinstance(part, Parameter):
                module.register_parameter(f"{self.name}_{suffix}", part)
            else:
                module.register_buffer(f"{self.name}_{suffix}", part)
        setattr(module, self.name, first_value)
        module.register_forward_pre_hook(self)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    @classmethod
    def detach(cls, module: Module, name: str) -> Module:
        if (key := cls._key_in(module, name)) is None:
            raise ValueError(f"'{name}' of {type(module).__name__} has no {cls.__name__} hook")
        weight = module._forward_pre_hooks.pop(key).compute_weight(module)
        for suffix in cls.suffixes:
            delattr(module, f"{name}_{suffix}")
        setattr(module, name, Parameter(weight.detach()))
        return module
