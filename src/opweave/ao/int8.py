"""`quantize`: layers whose weights are int8, with a scale for each row. Activations stay floats."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import traceback
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeVar

from opweave.amp.autocast_mode import is_autocast_enabled
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn.modules.linear import Linear
from opweave.nn.modules.module import Module
from opweave.nn.modules.sparse import Embedding
from opweave.nn.parameter import Parameter
from opweave.operators.int8_views import Int8View, int8_weight, rounded

AnyModule = TypeVar("AnyModule", bound=Module)
_FLOATS = (dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16)
_CONV1D = "transformers.pytorch_utils.Conv1D"


def int8_linear(input: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    columns, depth = weight.shape
    if input.dim() == 0 or input.shape[-1] != depth:
        raise RuntimeError(f"expected {depth} features, but the input has size {list(input.shape)}")
    leading = input.shape[:-1]
    product: Tensor = aten._weight_int8pack_mm(
        input.reshape(leading.numel(), depth), weight, scales
    )
    return product.view(*leading, columns)


def _is_saving_pretrained() -> bool:
    """Hugging Face's libraries load such a folder into a float model, and offer a layer no hook."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "save_pretrained" for frame, _ in frames)


class _Int8Layer(Module):
    weight_int8: Tensor
    weight_scale: Tensor
    _is_transposed: ClassVar[bool] = False

    @staticmethod
    def _float_class() -> type[Module]:
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """The weight as floats. What is written to it, or to a view of it, is rounded and kept."""
        return int8_weight(self.weight_int8, self.weight_scale, self._is_transposed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, Int8View):
            if value.requires_grad or not value.is_whole(self._is_transposed):
                raise TypeError("only a whole quantized weight can be shared: clone() this one")
            self.weight_int8, self.weight_scale = value.integers, value.scales
        elif isinstance(value, Parameter):
            # It may learn, or be tied to another layer, so only the parameter itself will do.
            del self.weight_int8, self.weight_scale
            object.__setattr__(self, "__class__", self._float_class())
            self._parameters = {"weight": value, **self._parameters}
        else:
            raise TypeError(
                f"cannot assign '{type(value).__name__}' as 'weight' "
                "(a Parameter or another quantized weight expected)"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        integers, scales = self.weight_int8, self.weight_scale
        super()._apply(fn, recurse)
        new_integers, new_scales = self.weight_int8.to(dtypes.int8), self.weight_scale
        if new_scales.device != scales.device or new_integers.device != integers.device:
            self.weight_int8 = new_integers
            return self
        # A tied layer holds these same two tensors, and must not be left with only one of them.
        self.weight_int8, self.weight_scale = integers, scales
        if new_scales is not scales or new_integers is not integers:
            integers.data, scales.data = new_integers.clone(), new_scales.clone()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Loaders forgive a missing weight, and leave a float model random. None forgives this size.
        destination[key := f"{prefix}weight"] = self.weight_int8.new_empty(0)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if _is_saving_pretrained():
            destination[key] = self.weight.clone().contiguous()
            del destination[f"{key}_int8"], destination[f"{key}_scale"]

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        weight = state_dict.get(key := f"{prefix}weight")
        if isinstance(weight, Tensor) and weight.shape == (0,):
            del state_dict[key]
        elif isinstance(weight, Tensor):  # It wins, as after `own_state.update(pretrained)`.
            _check_matrix(state_dict.pop(key), key)
            parts = rounded(weight.t() if self._is_transposed else weight, key)
            state_dict[f"{key}_int8"], state_dict[f"{key}_scale"] = parts
        integers = state_dict.get(f"{key}_int8")
        if isinstance(integers, Tensor) and integers.dtype is not dtypes.int8:
            raise RuntimeError(
                f"{key}_int8 is {integers.dtype}, not torch.int8: convert or average the states of "
                "float models, and load the result"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


class _Int8Product(_Int8Layer):
    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        scales = self.weight_scale
        if is_autocast_enabled("cpu") and input.dtype is not dtypes.float64:
            input = input.to(scales.dtype)
        product = int8_linear(input, self.weight_int8, scales)
        return product if self.bias is None else product + self.bias

    def extra_repr(self) -> str:
        columns, depth = self.weight_int8.shape
        return f"in_features={depth}, out_features={columns}, bias={self.bias is not None}"


class Int8Linear(_Int8Product, Linear):  # type: ignore[misc]
    """What `quantize` makes of `nn.Linear`."""

    @staticmethod
    def _float_class() -> type[Module]:
        return Linear


class Int8TransposedLinear(_Int8Product):
    """What `quantize` makes of transformers' `Conv1D`, whose `weight` is [in, out]."""

    _is_transposed = True

    @staticmethod
    def _float_class() -> type[Module]:
        return pkgutil.resolve_name(_CONV1D)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank_conv1d, (), self.__getstate__()


@functools.cache
def _int8_conv1d() -> type[Int8TransposedLinear]:
    """The subclass that is still a `Conv1D`, by which libraries such as peft know the layer."""
    bases = Int8TransposedLinear, Int8TransposedLinear._float_class()
    return type("Int8Conv1D", bases, {"__repr__": Module.__repr__, "__module__": __name__})


def _blank_conv1d() -> Int8TransposedLinear:
    return object.__new__(_int8_conv1d())


class Int8Embedding(_Int8Layer, Embedding):  # type: ignore[misc]
    """What `quantize` makes of `nn.Embedding`."""

    @staticmethod
    def _float_class() -> type[Module]:
        return Embedding

    def forward(self, input: Tensor) -> Tensor:
        scales = F.embedding(input, self.weight_scale.unsqueeze(1))
        return F.embedding(input, self.weight_int8).to(scales.dtype) * scales


def _replacement(layer: Module) -> type[_Int8Layer] | None:
    """Only these very classes, since a subclass may do anything with its weight."""
    kind = type(layer)
    if type(layer._parameters.get("weight")) is not Parameter or "forward" in vars(layer):
        return None
    if kind is Linear:
        return Int8Linear
    if kind is Embedding and layer.max_norm is None:
        return Int8Embedding
    if f"{kind.__module__}.{kind.__name__}" == _CONV1D:
        return _int8_conv1d()
    return None


def _check_matrix(weight: Tensor, label: str) -> None:
    if weight.dtype not in _FLOATS or weight.dim() != 2:
        raise ValueError(
            f"{label} is {weight.dtype} of size {list(weight.shape)}, not a float matrix"
        )


def _chosen(model: Module, skip: Iterable[str]) -> dict[Module, str]:
    named = dict(model.named_modules(remove_duplicate=False))
    skipped: set[Module] = set()
    for name in [skip] if isinstance(skip, str) else skip:
        if name not in named:
            raise ValueError(f"skip names {name!r}, which is no module of the model")
        skipped.update(named[name].modules())
    return {x: name for name, x in named.items() if x not in skipped and _replacement(x)}


def quantize(model: AnyModule, *, skip: Iterable[str] = ()) -> AnyModule:
    """Give the model's linear layers and embeddings int8 weights, in place, and return it.

    `skip` has the names of modules to leave alone, with all that is in them.
    """
    if not isinstance(model, Module):
        raise TypeError(f"quantize needs a module, not {type(model).__name__}")
    layers = _chosen(model, skip)
    # Tied weights stay tied. Nothing changes until all are known to be fine.
    made: dict[Any, tuple[Tensor, Tensor]] = {}
    changes = []
    for layer, name in layers.items():
        kind, weight = _replacement(layer), layer.weight
        label = f"{name}.weight".lstrip(".")
        _check_matrix(weight, label)
        key = id(weight), kind is not None and kind._is_transposed
        if key not in made:
            made[key] = rounded(weight.t() if key[1] else weight, label)
        changes.append((layer, kind, *made[key]))
    for layer, kind, integers, scales in changes:
        del layer.weight
        object.__setattr__(layer, "__class__", kind)
        layer.register_buffer("weight_int8", integers)
        layer.register_buffer("weight_scale", scales)
        if "bias" in layer._parameters:
            layer.register_parameter("bias", layer.bias)  # for the new class to find it quickly
    return model
