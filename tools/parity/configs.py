"""Shrink any default configuration of transformers, by the names of its fields."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from transformers import PreTrainedConfig

FIRST_SPECIAL_TOKEN = 100
VOCABULARY = 160

_LAYERS = re.compile(r"(^|_)(layers|n_layer|depth|num_blocks)$")
_HEADS = re.compile(r"(^|_)(heads?|query_groups)$")
_SHARED_HEADS = re.compile(r"key_value_heads|kv_heads")
_HEAD_WIDTH = re.compile(r"head_dim$|head_size$|^d_kv$|d_head$|^kv_channels$|^dim_head$")
_FEED_FORWARD = re.compile(
    r"intermediate_(size|dim)|ffn_(dim|hidden_size)|mlp_dim|d_ff$|d_inner|feed_?forward|^dff$"
)
_WIDTH = re.compile(
    r"(hidden|embed|embedding|proj|projection|output|feature_proj)_(sizes?|dims?)|d_model$|n_embd$"
    r"|_dims?$|^dim$|_channels?$|^d_embed$|_rank$|num_filters|_units$|^width$|hidden_size"
)
_NO_WIDTH = re.compile(r"^(num|in|input|audio)_channels$|^(mel|input)_dim$|input_dim$")
_TOKEN = re.compile(r"token(_id|_index|_ids)?$|_patch_id$")
_EXPERTS = re.compile(r"(num|n)_(local_|routed_)?experts$")
_CHOSEN_EXPERTS = re.compile(r"experts_per_tok|moe_top_?k|^moe_k$|top_k_experts|selected_experts")
_CEILINGS = {
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "num_kv_shared_layers": 0,
    "sliding_window": 8,
    "attention_window": 4,
    "num_queries": 10,
    "num_denoising": 4,
    "num_codebooks": 4,
    "codebook_size": 64,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "max_source_positions": 64,
    "max_position_embeddings": 4096,
    "state_size": 16,
    "mamba_d_state": 16,
    "ssm_state_size": 16,
    "mamba_chunk_size": 8,
    "n_groups": 1,
    "mamba_n_groups": 1,
    "index_topk": 8,
    "index_n_heads": 32,
    "rotary_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "ngram_vocab_size_base": 200,
    "mm_tokens_per_image": 4,
    "frames_per_clip": 4,
    "num_frames": 8,
    "index_kpool": 4,
    "num_latents": 16,
    "num_pos_feats": 16,
}
# For fields that default to None, though the model needs a value.
_BLANKS = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "prediction_length": 4,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    "n_shared_experts": 1,
    "pad_token_id": 0,
    "attn_layer_indices": [1],
    "layer_types": ["conv", "full_attention"],
    "vocabulary_map": {"<image>": FIRST_SPECIAL_TOKEN - 1},
}
# In place of backbones that need the timm package.
_BACKBONE = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 32, 32],
    "depths": [1, 1, 1, 1],
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    # Widths are divided by this, which keeps the ratios that pyramids of features rely on.
    # With 0 they all become one size.
    divisor: int = 0
    keeps_layers: bool = False
    fills_blanks: bool = False
    # The size of the noise added to a matrix, times the square root of its inputs' number.
    noise: float = 0.5


RECIPES = (
    Recipe(),
    Recipe(fills_blanks=True),
    Recipe(noise=0.05),
    Recipe(keeps_layers=True),
    Recipe(divisor=8),
    Recipe(divisor=8, keeps_layers=True),
    Recipe(divisor=1),
)


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _fields(config: PreTrainedConfig) -> dict[str, Any]:
    return {
        field.name: vars(config)[field.name]
        for field in dataclasses.fields(config)
        if field.name in vars(config)
    }


def _departures(config: PreTrainedConfig) -> dict[str, Any]:
    """What a parent has set in a sub-configuration."""
    try:
        defaults = _fields(type(config)())
    except Exception:  # It has no defaults, so every field counts.
        defaults = {}
    return {name: value for name, value in _fields(config).items() if value != defaults.get(name)}


def _layer_count(fields: dict[str, Any]) -> int:
    """Two layers, or as many as it takes to have one of each kind."""
    kinds = fields.get("layer_types") or fields.get("layers_block_type") or ()
    kinds = [str(kind) for kind in kinds]
    return min(8, max([2, *(kinds.index(kind) + 1 for kind in kinds)]))


class Shrinker:
    """Gives the arguments of a tiny configuration. Equal sizes stay equal across its parts."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._divisor = recipe.divisor
        self._tokens: dict[int, int] = {}

    def arguments(self, config: PreTrainedConfig, nested: bool = False) -> dict[str, Any]:
        fields = _fields(config)
        given = _departures(config) if nested else {}
        derived = {f.name for f in dataclasses.fields(config) if f.default is None} - set(given)
        layers = _layer_count(fields)
        depths = {v for k, v in fields.items() if _LAYERS.search(k) and _is_size(v) and v > layers}
        # The stages that a backbone offers are named after its layers.
        is_backbone = nested and "stage_names" in vars(config)
        keeps_depth = self._recipe.keeps_layers or (is_backbone and "depths" not in fields)
        for name, value in fields.items():
            if value is None and self._recipe.fills_blanks and name in _BLANKS:
                given[name] = _BLANKS[name]
                continue
            if getattr(value, "model_type", None) == "timm_backbone":
                given[name] = {**_BACKBONE, "out_indices": list(value.out_indices or [4])}
                continue
            if isinstance(value, PreTrainedConfig):
                given[name] = {**self.arguments(value, True), "model_type": value.model_type}
                continue
            if _LAYERS.search(name) and _is_size(value):
                small = value if keeps_depth else min(value, layers)
            elif (
                isinstance(value, list | tuple) and len(value) in depths and "depths" not in fields
            ):
                small = self._value(name, value if keeps_depth else value[:layers], fields)
            else:
                small = self._value(name, value, fields)
            if small != value and not (name in derived and _is_size(value) and "token" not in name):
                given[name] = small
        if is_backbone:
            given["out_indices"] = list(config.out_indices)
        self._fit_attention(given, config)
        return given

    def _value(self, name: str, value: Any, fields: dict[str, Any]) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self._value(name, item, fields) for item in value)
        if not _is_size(value):
            return value
        if name in _CEILINGS:
            return min(value, _CEILINGS[name])
        if _TOKEN.search(name) and "per_" not in name:
            if value < FIRST_SPECIAL_TOKEN:
                return value
            return self._tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(self._tokens))
        if "vocab_size" in name:
            return min(value, VOCABULARY)
        if _CHOSEN_EXPERTS.search(name):
            return min(value, 2)
        if _EXPERTS.search(name):
            return min(value, 4)
        if name in ("depths", "num_block_repeats", "stage_num_blocks"):
            return min(value, 2)
        if name in ("image_size", "crop_size"):
            return self._image_size(value, fields)
        if _FEED_FORWARD.search(name) and "chunk" not in name:
            return min(value, 64) if self._divisor < 2 else max(value // self._divisor, 1)
        return self._width(name, value, fields)

    def _width(self, name: str, value: int, fields: dict[str, Any]) -> int:
        if self._divisor == 1:
            return value
        if _HEADS.search(name) and "index" not in name:  # With few heads, an indexer has ties.
            if self._divisor:
                return value
            grouped = _SHARED_HEADS.search(name) and value < fields.get("num_attention_heads", 0)
            return 1 if grouped else min(value, 2)
        if _HEAD_WIDTH.search(name):
            return max(value // self._divisor, 2) if self._divisor else min(value, 16)
        if _WIDTH.search(name) and not _NO_WIDTH.search(name) and value > 8:
            return max(value // self._divisor, 1) if self._divisor else min(value, 32)
        return value

    def _image_size(self, size: int, fields: dict[str, Any]) -> int:
        patch = fields.get("patch_size")
        if self._divisor == 0 and _is_size(patch) and "depths" not in fields:
            return min(size, 4 * patch)
        return min(size, 256) if self._divisor == 0 else size

    def _fit_attention(self, given: dict[str, Any], config: PreTrainedConfig) -> None:
        """Restore the equations between sizes that shrinking each one alone breaks."""
        if self._divisor:
            return
        fields = _fields(config)
        if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
            given["num_key_value_heads"] = given.get("num_attention_heads", 2)
        for heads in ("mamba_n_heads", "mamba_num_heads", "num_heads"):
            expansion = fields.get("mamba_expand") or fields.get("expand")
            if heads in fields and _is_size(expansion):
                given[heads] = 2 * expansion
        if _is_size(fields.get("mamba_d_head")):
            given["mamba_d_head"] = 16
        if fields.get("mamba_d_ssm"):
            given["mamba_d_ssm"] = 64
        if fields.get("upsample_groups"):
            given["upsample_groups"] = 32
        if "axial_pos_embds_dim" in fields:
            given["axial_pos_embds_dim"] = [16, 16]
        if "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ()):
            rotation = fields["rope_parameters"]
            pairs = int(8 * rotation.get("partial_rotary_factor", 1))
            sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
            given["rope_parameters"] = {**rotation, "mrope_section": sections}
