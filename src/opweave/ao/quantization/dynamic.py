"""`quantize_dynamic`, and the configurations that it takes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from opweave import nn
from opweave.ao.nn.quantized import dynamic
from opweave.core import dtypes

# What PyTorch would convert too. Neither library converts other classes, such as convolutions.
_UNSUPPORTED = (nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell, nn.Embedding, nn.EmbeddingBag)


class _Rounding(NamedTuple):
    dtype: dtypes.dtype
    by_row: bool = False


class _DynamicConfig(NamedTuple):
    activation: _Rounding
    weight: _Rounding


default_dynamic_qconfig = _DynamicConfig(_Rounding(dtypes.quint8), _Rounding(dtypes.qint8))
per_channel_dynamic_qconfig = default_dynamic_qconfig._replace(weight=_Rounding(dtypes.qint8, True))
float16_dynamic_qconfig = _DynamicConfig(_Rounding(dtypes.float16), _Rounding(dtypes.float16))
_DEFAULTS = {dtypes.qint8: default_dynamic_qconfig, dtypes.float16: float16_dynamic_qconfig}


def _configs(spec: Any, dtype: Any) -> Mapping[Any, Any]:
    if not isinstance(spec, Mapping):
        if dtype not in _DEFAULTS:
            raise ValueError(f"dtype can be torch.qint8 or torch.float16, not {dtype}")
        return dict.fromkeys([nn.Linear] if spec is None else spec, _DEFAULTS[dtype])
    for key, each in spec.items():
        if not (each is None or isinstance(each, _DynamicConfig)):
            raise NotImplementedError(f"the qconfig for {key!r} is not one of the dynamic ones")
    return spec


def _is_named(module: nn.Module, name: str, configs: Mapping[Any, Any]) -> bool:
    """Whether a module is asked for itself, and not only as a part of another."""
    return hasattr(module, "qconfig") or name in configs or type(module) in configs


def quantize_dynamic(
    model: Any,
    qconfig_spec: Any = None,
    dtype: Any = dtypes.qint8,
    mapping: Any = None,
    inplace: bool = False,
) -> Any:
    """A model for inference whose linear layers have quantized weights.

    `qconfig_spec` is a set of classes and names of modules, or a dict from those to qconfigs.
    """
    if mapping is not None:
        raise NotImplementedError("quantize_dynamic takes no mapping")
    configs = _configs(qconfig_spec, dtype)
    model = model if inplace else copy.deepcopy(model)
    made: dict[Any, nn.Module] = {}
    changes: list[tuple[nn.Module, str, nn.Module]] = []

    def config_of(module: nn.Module, name: str, inherited: Any) -> Any:
        return getattr(module, "qconfig", configs.get(name, configs.get(type(module), inherited)))

    def visit(parent: nn.Module, prefix: str, inherited: Any) -> None:
        for name, child in list(parent._modules.items()):
            config = child is not None and config_of(child, prefix + name, inherited)
            if config and type(child) is nn.Linear:
                if (child, config) not in made:
                    layer = made[child, config] = dynamic.Linear.converted(child, config)
                    vars(layer).update({k: v for k, v in vars(child).items() if "_forward_" in k})
                changes.append((parent, name, made[child, config]))
            elif (
                config and type(child) in _UNSUPPORTED and _is_named(child, prefix + name, configs)
            ):
                raise NotImplementedError(
                    f"quantize_dynamic converts only nn.Linear, and not the "
                    f"{type(child).__name__} at {prefix + name!r}: leave it out of qconfig_spec"
                )
            elif child is not None:
                visit(child, f"{prefix}{name}.", config)

    visit(model, "", config_of(model, "", None))
    for parent, name, layer in changes:
        parent._modules[name] = layer
    return model.eval()
