"""PyTorch's side: find a tiny model that runs, and record what it computes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from tools.parity import configs, running
from tools.parity import inputs as guessing
from tools.parity.comparison import Arrays, shares_of_tolerance
from tools.parity.isolation import describe

Results = dict[str, Arrays]
MOST_PARAMETERS = 16_000_000
_LANGUAGE_HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")
_HEADS = (
    *_LANGUAGE_HEADS,
    "CAUSAL_LM",
    "OBJECT_DETECTION",
    "SEMANTIC_SEGMENTATION",
    "DEPTH_ESTIMATION",
    "CTC",
)


def _tables() -> list[dict[str, Any]]:
    """transformers' tables from model types to class names, the most wanted first."""
    first = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS] + ["MODEL_MAPPING_NAMES"]
    rest = [name for name in vars(modeling_auto) if name.startswith("MODEL_FOR_")]
    return [getattr(modeling_auto, name) for name in first + rest if name.endswith("_NAMES")]


def architectures() -> list[str]:
    """One model type for each folder of `transformers.models` that the auto classes can load."""
    by_folder: dict[str, str] = {}
    for model_type in sorted(
        {key for table in _tables() for key in table}, key=lambda k: (len(k), k)
    ):
        if model_type in transformers.CONFIG_MAPPING:
            by_folder.setdefault(model_type_to_module_name(model_type), model_type)
    return sorted(by_folder.values())


def _class_names(model_type: str) -> list[str]:
    entries = [table[model_type] for table in _tables() if model_type in table]
    names = [entry if isinstance(entry, str) else entry[0] for entry in entries]
    return list(dict.fromkeys(names))[:2]


def _perturb(model: Any, noise: float) -> None:
    """Move the weights off zeros, ones and tiny values, which would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.numel():
                fan_in = parameter[0].numel() if parameter.ndim > 1 else 100
                parameter.add_(torch.randn_like(parameter), alpha=noise / max(fan_in, 25) ** 0.5)


def _tiny_model(
    model_type: str, class_name: str, recipe: configs.Recipe
) -> tuple[Any, dict[str, Any]]:
    arguments = configs.Shrinker(recipe).arguments(transformers.CONFIG_MAPPING[model_type]())
    with torch.device("meta"):
        count = running.build(model_type, class_name, arguments).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count} parameters are too many")
    model = running.build(model_type, class_name, arguments)
    _perturb(model, recipe.noise)
    return model, arguments


def _labelled(model: Any, inputs: Arrays) -> Iterator[Arrays]:
    inputs = guessing.with_placeholders(model, inputs)
    targets = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if targets is not None and model.get_output_embeddings() is not None:
        yield {**inputs, "labels": targets}
    yield inputs


def _steady(model: Any, weights: Arrays, run: Callable[[], Results]) -> Results:
    """What `run` gives, unless that is NaN or depends on the weights' last bit."""
    try:
        results = run()
        running.load_weights(model, weights)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter.mul_(1 + torch.randn_like(parameter).sign() * 2**-23)
        nudged = run()
    finally:
        running.load_weights(model, weights)
    for kind, (share, words) in shares_of_tolerance(nudged, results).items():
        if share > 0.5:
            raise ArithmeticError(f"rounding alone changes PyTorch's {kind}: {words}")
    outputs = next(iter(results.values())).values()
    if not outputs or any(np.isnan(array).any() for array in outputs):
        raise ValueError("the outputs are empty or NaN")
    return results


def _results(model: Any, inputs: Arrays) -> dict[str, Any]:
    weights = {name: running.to_array(value) for name, value in model.state_dict().items()}

    def evaluate() -> Results:
        try:
            return running.evaluate(model, inputs, with_gradients=True)
        except RuntimeError as error:  # A few models overwrite what their gradients need.
            if "inplace" not in str(error):
                raise
            return running.evaluate(model, inputs, with_gradients=False)

    record = {"inputs": inputs, "weights": weights, **_steady(model, weights, evaluate)}
    further: dict[str, Callable[[], Results]] = {
        "generation": lambda: {"generation": running.generation(model, inputs)},
        "training": lambda: _steady(model, weights, lambda: running.training(model, inputs)),
        "bfloat16": lambda: {"bfloat16 types": running.bfloat16_types(model, inputs)},
    }
    for name, run in further.items():
        try:
            record |= run()
        except Exception as error:  # PyTorch can't, so there is nothing to compare.
            record[f"no {name}"] = describe(error)
    return record


def _records(model_type: str, failures: list[str]) -> Iterator[dict[str, Any]]:
    for class_name in _class_names(model_type):
        for recipe in configs.RECIPES:
            try:
                model, arguments = _tiny_model(model_type, class_name, recipe)
                options = list(guessing.candidates(model))
            except Exception as error:
                failures.append(describe(error))
                continue
            for option in options:
                if record := _first_that_runs(model, option, failures):
                    partial = guessing.is_partial(model, option)
                    yield {**record, "class": class_name, "config": arguments, "partial": partial}
                    break


def _first_that_runs(model: Any, option: Arrays, failures: list[str]) -> dict[str, Any] | None:
    try:
        variants = list(_labelled(model, option))
    except Exception as error:
        failures.append(describe(error))
        return None
    for inputs in variants:
        try:
            return _results(model, inputs)
        except Exception as error:
            failures.append(describe(error))
    return None


def record(model_type: str) -> dict[str, Any]:
    """The first guess that runs, or the reasons why none does."""
    if hasattr(torch, "__opweave__"):
        sys.exit("The recording side needs PyTorch itself.")
    failures: list[str] = []
    found = None
    for candidate in itertools.islice(_records(model_type, failures), 3):
        if found is None or not candidate["partial"]:
            found = candidate
        if not found["partial"]:
            break
    failures = list(dict.fromkeys(failures)) or ["its inputs could not be guessed"]
    if found is None:
        return {"status": "unbuilt", "reason": failures[0], "failures": failures}
    return {"status": "recorded", "failures": failures, **found}
