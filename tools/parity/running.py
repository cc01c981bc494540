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


def load_weights(model: Any, weights: Arrays) -> None:
    model.load_state_dict(_to_tensors(weights))


def settle_ties() -> None:
    """Make `topk` always sort, and prefer the first of equal values: PyTorch promises neither."""
    original = torch.topk

    def topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        found = original(input, k, dim, largest)
        ranked = input.sort(dim=dim, descending=largest, stable=True)
        leaders = ranked.values.movedim(dim, 0)[: k + 1]
        if (leaders[1:] == leaders[:-1]).any():
            return type(found)([part.narrow(dim, 0, k).contiguous() for part in ranked])
        return found

    torch.topk = torch.Tensor.topk = topk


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


def _forward(model: Any, inputs: Arrays) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    np.random.seed(0)
    return dict(_tensors_in(model(**_to_tensors(inputs)), "output"))


def _gradients(model: Any, outputs: dict[str, torch.Tensor]) -> Arrays:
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


def evaluate(model: Any, inputs: Arrays, with_gradients: bool) -> dict[str, Arrays]:
    model.zero_grad()
    outputs = _forward(model, inputs)
    results = {"outputs": {name: to_array(output) for name, output in outputs.items()}}
    if with_gradients:
        results["gradients"] = _gradients(model, outputs)
    return results


def training(model: Any, inputs: Arrays) -> dict[str, Arrays]:
    """The same with dropout and batch statistics, whose running averages count as outputs."""
    try:
        results = evaluate(model.train(), inputs, with_gradients=True)
    finally:
        model.eval()
    averages = {k: to_array(v) for k, v in model.named_buffers() if ".running_" in k}
    return {
        "training outputs": results["outputs"] | averages,
        "training gradients": results["gradients"],
    }


def bfloat16_types(model: Any, inputs: Arrays) -> Arrays:
    """The outputs' dtypes and ranks in bfloat16. This converts the model."""
    tensors = {
        k: v.bfloat16() if v.is_floating_point() else v for k, v in _to_tensors(inputs).items()
    }
    with torch.no_grad():
        outputs = _tensors_in(model.to(torch.bfloat16)(**tensors), "output")
    return {name: np.array(f"{output.dtype} {output.ndim}") for name, output in outputs}


def generation(model: Any, inputs: Arrays) -> Arrays:
    """Three tokens of greedy decoding, which go through the model's cache."""
    prompt = {k: v for k, v in inputs.items() if k not in ("labels", "decoder_input_ids")}
    if "attention_mask" in prompt:
        mask = prompt["attention_mask"] = np.ones_like(prompt["attention_mask"])
        mask[-1, :2] = 0  # Prompts are padded on the left.
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 0
    torch.manual_seed(0)  # A few models sample whatever they are told.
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
