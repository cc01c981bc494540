"""Guess a model's inputs from its signature and its configuration."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from tools.parity.configs import FIRST_SPECIAL_TOKEN

Inputs = dict[str, Any]
BATCH, LENGTH = 2, 12
_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")


def _setting(config: Any, *names: str, part: str = "", default: Any = None) -> Any:
    """The first of `names` that is set, looking first in the sub-configurations named `part`."""
    parts = [getattr(config, key, None) for key in config.sub_configs if part and part in key]
    others = [getattr(config, key, None) for key in config.sub_configs]
    for holder in (*parts, config, *others):
        for name in names:
            if (value := getattr(holder, name, None)) is not None:
                return value
    return default


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


class _Guesses:
    def __init__(self, model: Any) -> None:
        self.config = model.config
        self.parameters = inspect.signature(model.forward).parameters
        self.random = np.random.default_rng(0)

    def floats(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def tokens(self, *shape: int) -> np.ndarray:
        size = _setting(self.config, "vocab_size", part="text", default=FIRST_SPECIAL_TOKEN)
        return self.random.integers(min(20, size // 2), min(size, FIRST_SPECIAL_TOKEN), shape)

    def text(self) -> Inputs:
        mask = np.ones((BATCH, LENGTH), np.int64)
        mask[1, -3:] = 0
        inputs = {"input_ids": self.tokens(BATCH, LENGTH), "attention_mask": mask}
        if "bbox" in self.parameters:
            inputs["bbox"] = np.sort(self.random.integers(0, 99, (BATCH, LENGTH, 4)))
        return inputs

    def images(self, name: str) -> Iterator[Inputs]:
        def setting(*names: str, default: Any) -> Any:
            return _setting(self.config, *names, part="vision", default=default)

        channels = setting("num_channels", default=3)
        size = _pair(setting("image_size", "crop_size", default=64))
        grid = next((key for key in ("image_grid_thw", "grid_thw") if key in self.parameters), None)
        patch = _pair(setting("patch_size", default=16))[0]
        if grid:
            frames = setting("temporal_patch_size", default=1)
            grids = np.array([[1, 4, 4]] * BATCH)
            yield {name: self.floats(BATCH * 16, 3 * frames * patch * patch), grid: grids}
            yield {name: self.floats(BATCH * 16, 3, patch, patch), grid: grids}
            return
        if "spatial_shapes" in self.parameters:
            yield {
                name: self.floats(BATCH, 16, channels * patch * patch),
                "pixel_attention_mask": np.ones((BATCH, 16), np.int64),
                "spatial_shapes": np.array([[4, 4]] * BATCH),
            }
        sizes = {"image_sizes": np.array([size] * BATCH)}
        frames = setting("num_frames", "frames_per_clip", default=1)
        yield {name: self.floats(BATCH, channels, *size)}
        if "image_sizes" in self.parameters:
            yield {name: self.floats(BATCH, channels, *size), **sizes}
        yield {name: self.floats(BATCH, frames, channels, *size), **sizes}
        yield {name: self.floats(BATCH, 2, channels, *size)}
        yield {name: self.floats(BATCH, 1, 128, 128)}

    def audio(self, name: str) -> Iterator[Inputs]:
        def setting(*names: str, default: Any) -> Any:
            return _setting(self.config, *names, part="audio", default=default)

        bins = setting(
            "num_mel_bins",
            "feature_projection_input_dim",
            "input_feat_per_channel",
            "input_dim",
            "feature_size",
            default=80,
        )
        frames = 2 * setting("max_source_positions", default=32)
        if name == "input_values":
            yield {name: self.floats(BATCH, 3840)}
            yield {name: self.floats(BATCH, setting("audio_channels", default=1), 3840)}
            frames = setting("max_length", default=frames)
        for shape in ((bins, frames), (frames, bins)):
            mask = np.ones((BATCH, frames), np.int64)
            masks = {"input_features_mask": mask, "feature_attention_mask": mask}
            if not self.takes_text():
                yield {name: self.floats(BATCH, *shape), "attention_mask": mask}
            yield {name: self.floats(BATCH, *shape), **masks}

    def series(self) -> Iterator[Inputs]:
        length = _setting(self.config, "context_length", default=32)
        channels = _setting(self.config, "num_input_channels", default=1)
        yield {"past_values": self.floats(BATCH, length, channels)}
        if lags := _setting(self.config, "lags_sequence"):
            past, future = length + max(lags), self.config.prediction_length
            yield {
                "past_values": self.floats(BATCH, past),
                "past_time_features": self.floats(BATCH, past, 0),
                "past_observed_mask": np.ones((BATCH, past), np.float32),
                "future_values": self.floats(BATCH, future),
                "future_time_features": self.floats(BATCH, future, 0),
            }
        yield {"past_values": self.floats(BATCH, length), "freq": np.zeros(BATCH, np.int64)}

    def media(self) -> Iterator[Inputs]:
        for name in _MEDIA:
            if name in self.parameters and not (name.endswith("videos") and self.takes_images()):
                yield from self.images(name) if name.startswith("pixel") else self.audio(name)
        if "past_values" in self.parameters:
            yield from self.series()

    def takes_images(self) -> bool:
        return "pixel_values" in self.parameters

    def takes_text(self) -> bool:
        return "input_ids" in self.parameters


def candidates(model: Any) -> Iterator[Inputs]:
    """Inputs that the model may accept, the fullest first."""
    guess = _Guesses(model)
    text = guess.text() if guess.takes_text() else {}
    others = {
        "decoder_input_ids": guess.tokens(BATCH, 6),
        "qformer_input_ids": guess.tokens(BATCH, 6),
        "task_inputs": guess.tokens(BATCH, _setting(model.config, "task_seq_len", default=6)),
        "lang_ids": np.zeros(BATCH, np.int64),
    }
    options = [{**text, **media} for media in guess.media()]
    if text:
        options += [text, {"input_ids": text["input_ids"]}]
    for inputs in options:
        inputs = {**inputs, **others}
        yield {name: value for name, value in inputs.items() if name in guess.parameters}


def is_partial(model: Any, inputs: Inputs) -> bool:
    """Whether the model also takes images or sound, and these inputs have neither."""
    parameters = inspect.signature(model.forward).parameters
    return any(name in parameters for name in _MEDIA) and not any(name in inputs for name in _MEDIA)


def with_placeholders(model: Any, inputs: Inputs) -> Inputs:
    """The inputs, with a placeholder token in the text for each feature of the image or sound."""
    import torch

    kind = "image" if "pixel_values" in inputs else "audio"
    token = _setting(model.config, f"{kind}_token_id", f"{kind}_token_index")
    owner = next((m for m in model.modules() if hasattr(m, f"get_{kind}_features")), None)
    if token is None or owner is None or "input_ids" not in inputs or is_partial(model, inputs):
        return inputs
    encode = getattr(owner, f"get_{kind}_features")
    names = inspect.signature(encode).parameters
    with torch.no_grad():
        features = encode(**{k: torch.from_numpy(v) for k, v in inputs.items() if k in names})
    features = getattr(features, "pooler_output", features)
    features = features[0] if hasattr(features, "keys") else features
    count = sum(part.numel() // part.shape[-1] for part in features) // BATCH
    if count > 600:
        raise ValueError(f"{count} placeholder tokens are too many")

    def widen(array: np.ndarray, value: int) -> np.ndarray:
        return np.insert(array, [2] * count, value, axis=1)

    inputs = {**inputs, "input_ids": widen(inputs["input_ids"], token)}
    if "attention_mask" in inputs:
        inputs["attention_mask"] = widen(inputs["attention_mask"], 1)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == token).astype(np.int64)
    return inputs
