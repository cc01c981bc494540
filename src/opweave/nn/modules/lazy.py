"""Layers that learn the size of their input from the first call."""

import sys
from itertools import chain
from typing import Any, ClassVar

from opweave.autograd import no_grad
from opweave.core.tensor import Tensor
from opweave.nn.modules import batchnorm, conv, instancenorm
from opweave.nn.modules.linear import Linear
from opweave.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy


def _initialize(module: Any, args: Any, kwargs: Any) -> None:
    with no_grad():
        module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"{module._get_name()} left some of its tensors without a shape")
    for name in vars(module).keys() & {"_initialize_hook", "_load_hook"}:
        vars(module).pop(name).remove()
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become


class LazyModuleMixin:
    """Passes its first call's arguments to `initialize_parameters`, and becomes `cls_to_become`."""

    cls_to_become: ClassVar[type | None] = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._load_hook = self._register_load_state_dict_pre_hook(self._lazy_load_hook)
        self._initialize_hook = self.register_forward_pre_hook(
            self._infer_parameters, with_kwargs=True
        )

    # A pickle names the two hooks as methods of the module.
    def _lazy_load_hook(self: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        self._materialize_like(state_dict, prefix)

    def _infer_parameters(self, module: Any, args: Any, kwargs: Any = None) -> None:
        _initialize(module, args, kwargs or {})

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Override this to `materialize` and fill the uninitialized tensors."""
        raise NotImplementedError(f"{type(self).__name__} does not implement initialize_parameters")

    def has_uninitialized_params(self: Any) -> bool:
        return any(map(is_lazy, chain(self._parameters.values(), self._buffers.values())))


class _Lazy(LazyModuleMixin):
    """The class that it becomes, without the first argument of that one's constructor."""

    def __init_subclass__(cls) -> None:
        if cls.cls_to_become is None and len(cls.__bases__) == 2:
            cls.cls_to_become = cls.__bases__[1]
            # PyTorch's pickles look for it beside that class.
            home = sys.modules[cls.cls_to_become.__module__]
            vars(home).setdefault(cls.__name__, cls)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        kinds = ((self._parameters, UninitializedParameter), (self._buffers, UninitializedBuffer))
        for members, kind in kinds:
            for name, tensor in members.items():
                if tensor is not None and tensor.ndim:
                    members[name] = kind(device=tensor.device, dtype=tensor.dtype)

    def reset_parameters(self: Any) -> None:
        # The constructor calls this too, and must not use up random numbers.
        if "_initialize_hook" in vars(self) and not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def initialize_parameters(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> None:
        shapes = self._fit(input)
        waiting = [name for name in shapes if is_lazy(getattr(self, name))]
        loaded = {
            name: getattr(self, name).clone()
            for name in shapes
            if name not in waiting and getattr(self, name) is not None
        }
        for name in waiting:
            getattr(self, name).materialize(shapes[name])
        if waiting:
            self.reset_parameters()
            for name, values in loaded.items():
                getattr(self, name).copy_(values)


class LazyLinear(_Lazy, Linear):
    def _fit(self, input: Tensor) -> dict[str, Any]:
        """Take the size from `input`, and give the shapes of the layer's tensors."""
        self.in_features = (input if is_lazy(self.weight) else self.weight).size(-1)
        return {"weight": (self.out_features, self.in_features), "bias": self.out_features}


class _LazyConv(_Lazy):
    def _fit(self: Any, input: Tensor) -> dict[str, Any]:
        if input.ndim - self._dimensions not in (1, 2):
            raise RuntimeError(f"{self._get_name()} can't take an input of {input.shape}")
        channels = input.size(-1 - self._dimensions)
        if not is_lazy(self.weight):
            channels = self.weight.size(0) if self.transposed else self.weight.size(1) * self.groups
        if channels % self.groups:
            raise ValueError(f"{channels} channels can't be divided into {self.groups} groups")
        self.in_channels = channels
        rows, columns = (self.out_channels, channels)[:: -1 if self.transposed else 1]
        return {
            "weight": (rows, columns // self.groups, *self.kernel_size),
            "bias": self.out_channels,
        }


class _LazyNorm(_Lazy):
    def _fit(self: Any, input: Tensor) -> dict[str, Any]:
        self._check_input_dim(input)
        self.num_features = input.size(self._channel_dim())
        return dict.fromkeys(("weight", "bias", "running_mean", "running_var"), self.num_features)

    def _channel_dim(self) -> int:
        return 1


class _LazyInstanceNorm(_LazyNorm):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, *args, **kwargs)

    def _channel_dim(self: Any) -> int:
        return 1 - self._input_ranks[-1]  # there may be no batch


class LazyConv1d(_LazyConv, conv.Conv1d): ...


class LazyConv2d(_LazyConv, conv.Conv2d): ...


class LazyConv3d(_LazyConv, conv.Conv3d): ...


class LazyConvTranspose1d(_LazyConv, conv.ConvTranspose1d): ...


class LazyConvTranspose2d(_LazyConv, conv.ConvTranspose2d): ...


class LazyConvTranspose3d(_LazyConv, conv.ConvTranspose3d): ...


class LazyBatchNorm1d(_LazyNorm, batchnorm.BatchNorm1d): ...


class LazyBatchNorm2d(_LazyNorm, batchnorm.BatchNorm2d): ...


class LazyBatchNorm3d(_LazyNorm, batchnorm.BatchNorm3d): ...


class LazyInstanceNorm1d(_LazyInstanceNorm, instancenorm.InstanceNorm1d): ...


class LazyInstanceNorm2d(_LazyInstanceNorm, instancenorm.InstanceNorm2d): ...


class LazyInstanceNorm3d(_LazyInstanceNorm, instancenorm.InstanceNorm3d): ...
