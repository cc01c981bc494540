"""`quantize`: layers whose weights are int8, with a scale for each row. Activations stay floats."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from opweave.amp.autocast_mode import is_autocast_enabled
from opweave.autograd.grad_mode import no_grad
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.core.type_info import finfo
from opweave.nn import functional as F
from opweave.nn.modules.linear import Linear
from opweave.nn.modules.module import Module
from opweave.nn.modules.sparse import Embedding
from opweave.nn.parameter import Parameter

AnyModule = TypeVar("AnyModule", bound=Module)
_LARGEST = 127
_FLOATS = (dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16)
_ELEMENTS_AT_ONCE = 1 << 20


def int8_linear(input: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    columns, depth = weight.shape
    if input.dim() == 0 or input.shape[-1] != depth:
        raise RuntimeError(f"expected {depth} features, but the input has size {list(input.shape)}")
    leading = input.shape[:-1]
    product: Tensor = aten._weight_int8pack_mm(
        input.reshape(leading.numel(), depth), weight, scales
    )
    return product.view(*leading, columns)


class _Int8Layer(Module):
    weight_int8: Tensor
    weight_scale: Tensor

    @property
    def weight(self) -> Tensor:
        """A float copy, for code that reads the weight itself. Writing to it changes nothing."""
        return self.weight_int8.to(self.weight_scale.dtype) * self.weight_scale.unsqueeze(1)


class Int8Linear(_Int8Layer):
    """What `quantize` makes of `nn.Linear`."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        scales = self.weight_scale
        if is_autocast_enabled("cpu") and input.dtype is not dtypes.float64:
            input = input.to(scales.dtype)
        product = int8_linear(input, self.weight_int8, scales)
        return product if self.bias is None else product + self.bias

    def extra_repr(self) -> str:
        columns, depth = self.weight_int8.shape
        return f"in_features={depth}, out_features={columns}, bias={self.bias is not None}"


class Int8TransposedLinear(Int8Linear):
    """What `quantize` makes of transformers' `Conv1D`, whose `weight` is [in, out]."""

    @property
    def weight(self) -> Tensor:
        return super().weight.t()


class Int8Embedding(_Int8Layer):
    """What `quantize` makes of `nn.Embedding`."""

    def forward(self, input: Tensor) -> Tensor:
        scales = F.embedding(input, self.weight_scale.unsqueeze(1))
        return F.embedding(input, self.weight_int8).to(scales.dtype) * scales

    def extra_repr(self) -> str:
        return "{}, {}".format(*self.weight_int8.shape)


def _replacement(layer: Module) -> type[_Int8Layer] | None:
    """Only these very classes, since a subclass may do anything with its weight."""
    kind = type(layer)
    if type(layer._parameters.get("weight")) is not Parameter or "forward" in vars(layer):
        return None
    if kind is Linear:
        return Int8Linear
    if kind is Embedding and layer.max_norm is None:
        return Int8Embedding
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return Int8TransposedLinear
    return None


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    integers = aten.zeros(weight.shape, dtype=dtypes.int8, device=weight.device)
    scales = weight.new_ones(len(weight))
    limits, step = finfo(weight.dtype), _ELEMENTS_AT_ONCE // (weight.shape[1] + 1) + 1
    for start in range(0, len(weight) if weight.numel() and not weight.is_meta else 0, step):
        part = slice(start, start + step)
        rows = weight[part].to(dtypes.accumulator(weight.dtype))
        scales[part] = (rows.abs().amax(1) / _LARGEST).clamp_min(limits.tiny * limits.eps)
        integers[part] = (rows / scales[part, None]).round().clamp(-_LARGEST, _LARGEST)
    return integers, scales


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
        if weight.dtype not in _FLOATS or weight.dim() != 2:
            raise ValueError(
                f"{label} is {weight.dtype} of size {list(weight.shape)}, not a float matrix"
            )
        key = id(weight), kind is Int8TransposedLinear
        if key not in made:
            with no_grad():
                made[key] = _rounded(weight.t() if key[1] else weight)
            if not (weight.is_meta or made[key][1].isfinite().all()):
                raise ValueError(f"{label} has values that are not finite")
        changes.append((layer, kind, *made[key]))
    for layer, kind, integers, scales in changes:
        del layer.weight
        object.__setattr__(layer, "__class__", kind)
        layer.register_buffer("weight_int8", integers)
        layer.register_buffer("weight_scale", scales)
        if "bias" in layer._parameters:
            layer.register_parameter("bias", layer.bias)  # for the new class to find it quickly
    return model
