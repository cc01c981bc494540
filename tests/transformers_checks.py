"""Runs tiny random models of transformers, and prints what test_transformers.py compares."""

import json
import sys

import torch
import transformers as hf

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "bert": (hf.BertForMaskedLM, hf.BertConfig(**SIZES, intermediate_size=24)),
    "gpt2": (hf.GPT2LMHeadModel, hf.GPT2Config(**SIZES, **TOKENS, initializer_range=0.5)),
    "llama": (
        hf.LlamaForCausalLM,
        hf.LlamaConfig(
            **SIZES, **TOKENS, intermediate_size=24, num_key_value_heads=2, initializer_range=0.5
        ),
    ),
    "t5": (
        hf.T5ForConditionalGeneration,
        hf.T5Config(
            vocab_size=50, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4,
            decoder_start_token_id=0, initializer_factor=4.0,
        ),
    ),
}  # fmt: skip


def observe(kind, config, folder):
    torch.manual_seed(0)
    inputs = {
        "input_ids": torch.randint(3, 50, (2, 5)),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
    }
    decoder = {"decoder_input_ids": inputs["input_ids"]} if config.is_encoder_decoder else {}

    def logits(model):
        return model(**inputs, **decoder).logits[:, 2:].tolist()

    model = kind(config).eval()
    model.save_pretrained(folder)
    found = {
        "built": logits(model),
        "reloaded": logits(kind.from_pretrained(folder)),
        "attention": model.config._attn_implementation,
        "eager": logits(kind.from_pretrained(folder, attn_implementation="eager")),
    }
    if model.can_generate():
        for name, cached in (("cached", True), ("uncached", False)):
            lengths = {"min_new_tokens": 6, "max_new_tokens": 6}
            found[name] = model.generate(**inputs, **lengths, use_cache=cached).tolist()
    return found


if __name__ == "__main__":
    with torch.no_grad():
        seen = {name: observe(*model, f"{sys.argv[1]}/{name}") for name, model in MODELS.items()}
    print(json.dumps({"version": torch.__opweave__, **seen}))
