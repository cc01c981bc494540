"""Finds the model that `opweave export` is given, and example inputs for it."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from opweave.autograd import no_grad
from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.modules.module import Module
from opweave.operators.predicates import _check

_BATCH, _LENGTH, _PAST = 2, 5, 3
_TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}


class Job(NamedTuple):
    """A model, its example inputs, and further arguments of `onnx.export`."""

    model: Any
    args: Any
    options: dict[str, Any]


class _ByKeyword(Module):
    def __init__(self, model: Any, names: list[str], **fixed: Any) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *tensors: Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.fixed)


class _Decoder(Module):
    """One step of a language model, with the keys and values of earlier tokens as tensors."""

    def __init__(self, model: Any, make_cache: Any) -> None:
        super().__init__()
        self.model, self.make_cache = model, make_cache

    def forward(self, tokens: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> Any:
        _check(mask.shape[1] == past[0].shape[2] + tokens.shape[1])
        cache = self.make_cache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        given = {
            "attention_mask": mask,
            "position_ids": positions,
            _cache_argument(self.model): cache,
        }
        return self.model(tokens, **given, use_cache=True).logits, *_cached(cache)


def _cache_argument(model: Any) -> str:
    """Its name differs between versions of transformers."""
    accepted = inspect.signature(model.forward).parameters
    return "cache" if "cache" in accepted else "past_key_values"


def _cached(cache: Any) -> list[Tensor]:
    return [each for layer in cache.layers for each in (layer.keys, layer.values)]


def _tokens(config: Any, length: int) -> Any:
    return (aten.arange(_BATCH * length).view(_BATCH, length) * 37 + 5) % config.vocab_size


def decoder_job(model: Any, make_cache: Any) -> Job:
    config = model.config.get_text_config()
    with no_grad():
        cache = make_cache()
        model(_tokens(config, _PAST), **{_cache_argument(model): cache}, use_cache=True)
    mask = aten.ones((_BATCH, _PAST + _LENGTH), dtype=dtypes.int64)
    mask[1, 0] = 0
    args = _tokens(config, _LENGTH), mask, mask.cumsum(1)[:, _PAST:] - 1, *_cached(cache)
    slots = [f"{layer}.{kind}" for layer in range(len(cache.layers)) for kind in ("key", "value")]
    axes = {
        "input_ids": _TOKEN_AXES,
        "attention_mask": {0: "batch_size", 1: "total_sequence_length"},
        "position_ids": _TOKEN_AXES,
        **{f"past_key_values.{x}": {0: "batch_size", 2: "past_sequence_length"} for x in slots},
    }
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    options = {"input_names": list(axes), "output_names": outputs, "dynamic_axes": axes}
    return Job(_Decoder(model, make_cache), args, options)


def _examples(model: Any, accepted: Any) -> dict[str, tuple[Tensor, dict[int, str]]]:
    """An example for each input, with its dynamic axes."""
    config, name, batch = model.config, model.main_input_name, {0: "batch_size"}
    if name == "input_ids":
        tokens = _tokens(config, _LENGTH)
        mask = aten.ones_like(tokens)
        mask[1, -1] = 0
        given = {name: tokens, "attention_mask": mask, "token_type_ids": aten.zeros_like(tokens)}
        inputs = {key: (value, _TOKEN_AXES) for key, value in given.items() if key in accepted}
    elif name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sizes = (size, size) if isinstance(size, int) else size
        inputs = {name: (aten.randn((_BATCH, config.num_channels, *sizes)), batch)}
    elif name == "input_values":
        inputs = {name: (aten.randn((_BATCH, 4000)), batch | {1: "samples"})}
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = _BATCH, config.num_mel_bins, 2 * config.max_source_positions
        inputs = {name: (aten.randn(shape), batch)}
    else:
        raise ValueError(f"there is no example for the input {name!r}: use MODULE:CALLABLE")
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _tokens(config, _PAST), batch | {1: "target_length"}
    return inputs


def _loaded(kind: Any, name: str) -> Any:
    """transformers gives random values to whatever it does not find."""
    refusal = f"the weights of {kind.__name__} did not load from {name}"
    try:
        model, report = kind.from_pretrained(
            name, dtype=dtypes.float32, trust_remote_code=False, output_loading_info=True
        )
    except RuntimeError as error:  # as for weights of other sizes
        raise ValueError(f"{refusal}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{refusal}: {len(missing)} are missing, such as {missing[0]}")
    return model.eval()


def _pretrained(name: str) -> Job:
    try:
        transformers = importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: pip install transformers") from error
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kinds = (getattr(transformers, each, None) for each in config.architectures or ())
    kind = next(filter(None, kinds), transformers.AutoModel)
    model = _loaded(kind, name)
    accepted = inspect.signature(model.forward).parameters
    is_decoder = model.can_generate() and not config.is_encoder_decoder
    if is_decoder and _cache_argument(model) in accepted:
        return decoder_job(model, transformers.DynamicCache)
    inputs = _examples(model, accepted)
    fixed = {"use_cache": False} if "use_cache" in accepted else {}
    axes = {key: dynamic for key, (_, dynamic) in inputs.items()}
    args = tuple(example for example, _ in inputs.values())
    options = {"input_names": list(inputs), "dynamic_axes": axes}
    return Job(_ByKeyword(model, list(inputs), **fixed), args, options)


def _module(name: str) -> ModuleType:
    """A module by its dotted name, or by the path of its file."""
    if not name.endswith(".py") and all(part.isidentifier() for part in name.split(".")):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(name)
    path = Path(name).resolve()
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise ValueError(f"{name} is neither a module's name nor a Python file")
    sys.path.insert(0, str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def _from_callable(name: str) -> Job:
    module, _, member = name.rpartition(":")
    if not callable(make := getattr(_module(module), member, None)):
        raise ValueError(f"{module} has no function {member!r}")
    made = make()
    if not (isinstance(made, tuple) and len(made) in (2, 3)):
        raise ValueError(f"{name} must return (model, args) or (model, args, dynamic_shapes)")
    return Job(made[0], made[1], {"dynamic_shapes": made[2] if len(made) == 3 else None})


def find(name: str) -> Job:
    return _from_callable(name) if ":" in name and not os.path.isdir(name) else _pretrained(name)
