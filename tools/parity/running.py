"""What both sides do with a model. `torch` is PyTorch on one side and opweave on the other."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from tools.parity.comparison import MASKED, Arrays


def build(model_type: str, class_name: str, arguments: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(arguments))
    torch.manual_seed(0)
    return getattr(transformers, class_name)(config).eval()


def to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _to_tensors(inputs: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array.copy()) for name, array in inputs.items()}


def _tensors_in(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{path}.{key}")


def forward(model: Any, inputs: Arrays) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    np.random.seed(0)
    return dict(_tensors_in(model(**_to_tensors(inputs)), "output"))


def gradients(model: Any, outputs: dict[str, torch.Tensor]) -> Arrays:
    """The parameters' gradients for a fixed random weighting of all the outputs."""
    roots = {name: output for name, output in outputs.items() if output.requires_grad}
    weights = []
    for name, output in roots.items():
        weight = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(output.shape)
        weight = np.where(abs(to_array(output)) < MASKED, weight, 0)
        weights.append(torch.from_numpy(weight).to(output.dtype))
    if roots:
        torch.autograd.backward(list(roots.values()), weights)
    return {name: to_array(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def generation(model: Any, inputs: Arrays) -> Arrays:
    """Three tokens of greedy decoding, which go through the model's cache."""
    prompt = {k: v for k, v in inputs.items() if k not in ("labels", "decoder_input_ids")}
    if "attention_mask" in prompt:
        mask = prompt["attention_mask"] = np.ones_like(prompt["attention_mask"])
        mask[-1, :2] = 0  # Prompts are padded on the left.
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 0
    result = model.generate(
        **_to_tensors(prompt),
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        return_dict_in_generate=True,
        output_logits=True,
    )
    found = _tensors_in({"tokens": result.sequences, "logits": result.logits}, "generated")
    return {name: to_array(tensor) for name, tensor in found}
