"""Compiles tiny models of transformers, and prints how many graphs they took and their errors."""

import json

import torch
import transformers as hf

from opweave.compiler.backend import compile_graph

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": None, **SIZES}
WIDE = {"intermediate_size": 24}


def text(rows=2, length=5):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, : length // 2] = 0
    return {"input_ids": torch.randint(50, (rows, length)), "attention_mask": mask}


def whisper():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 4}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    widths = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_source_positions": 6}
    return hf.WhisperModel(hf.WhisperConfig(**sizes, **heads, **widths)).encoder


def wav2vec2():
    layers = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (4, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2Model(hf.Wav2Vec2Config(**SIZES, **WIDE, **layers, **positions))


def resnet():
    return hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1]))


torch.manual_seed(0)
IMAGE = {"pixel_values": torch.randn(1, 3, 16, 16)}
GPT2 = hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT))
LLAMA = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, **WIDE, num_key_value_heads=2))
CASES = {
    "bert": (hf.BertModel(hf.BertConfig(**TEXT, **WIDE)), text()),
    "gpt2": (GPT2, text()),
    "llama": (LLAMA, text()),
    "vit": (hf.ViTModel(hf.ViTConfig(**SIZES, **WIDE, image_size=16, patch_size=8)), IMAGE),
    "resnet": (resnet(), IMAGE),
    "whisper": (whisper(), {"input_features": torch.randn(1, 4, 12)}),
    "wav2vec2": (wav2vec2(), {"input_values": torch.randn(1, 40)}),
}


def compiled(function, graphs):
    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    return torch.compile(function, backend=backend, fullgraph=True)


def forward(model, inputs):
    fast = compiled(model.eval(), graphs := [])
    want, _, got = model(**inputs), fast(**inputs), fast(**inputs)
    is_same = type(got) is type(want) and list(got) == list(want) and torch.equal(got[0], want[0])
    return {"graphs": len(graphs), "same": is_same}


def generate(model):
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, **text()}
    want = model.generate(**options)
    model.forward = compiled(model.forward, graphs := [])
    is_same = all(torch.equal(model.generate(**options), want) for _ in range(2))
    return {"graphs": len(graphs), "same": is_same}


def generate_natively(model):
    """With a static cache, which the graph writes to."""
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, **text()}
    options["cache_implementation"] = "static"
    vars(model).pop("forward", None)
    want, graphs = model.generate(**options), []

    def backend(graph, example_inputs):
        graphs.append(compile_graph(graph, example_inputs))
        return graphs[-1]

    model.forward = torch.compile(model.forward, backend=backend)
    is_same = torch.equal(model.generate(**options), want)
    is_native = not any(name.startswith(("python", "eager")) for name in graphs[-1].kernels)
    return {"graphs": len(graphs), "same": is_same and is_native}


if __name__ == "__main__":
    with torch.no_grad():
        seen = {name: forward(*case) for name, case in CASES.items()}
    seen |= {"gpt2 tokens": generate(GPT2), "llama tokens": generate(LLAMA)}
    print(json.dumps(seen | {"native tokens": generate_natively(LLAMA)}))
