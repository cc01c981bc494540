"""What is timed, and who runs it. Each workload names the function that builds it."""

from typing import Any, NamedTuple

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Contender(NamedTuple):
    title: str
    is_ours: bool
    mode: str


BASELINE = "torch"
CONTENDERS = {
    "torch": Contender("PyTorch", False, "eager"),
    "inductor": Contender("Inductor", False, "compiled"),
    "onnxruntime": Contender("ONNX Runtime", False, "onnxruntime"),
    "openvino": Contender("OpenVINO", False, "openvino"),
    "eager": Contender("opweave", True, "eager"),
    "compiled": Contender("opweave compiled", True, "compiled"),
    "int8": Contender("opweave int8", True, "int8"),
}

# A name gives a function of `models` or `operators`, and its arguments.
Workloads = dict[str, tuple[Any, ...]]


def _both_ways(workloads: Workloads) -> Workloads:
    return {
        f"{name}{'-backward' * backward}": (*recipe, backward)
        for name, recipe in workloads.items()
        for backward in (False, True)
    }


SECTIONS: dict[str, Workloads] = {
    "models": {
        "minilm-1x16": ("text", MINILM, 1, 16),
        "minilm-8x128": ("text", MINILM, 8, 128),
        "distilgpt2-1x256": ("text", GPT2, 1, 256),
        "smollm2-1x64": ("text", SMOLLM, 1, 64),
        "resnet50": ("image", "microsoft/resnet-50"),
        "vit-base": ("image", "google/vit-base-patch16-224"),
        "whisper-encoder": ("speech_encoder", "openai/whisper-tiny"),
        "wav2vec2": ("waveform", "facebook/wav2vec2-base-960h"),
    },
    "training": {"char-gpt": ("character_gpt",), "classify-shapes": ("shape_classifier",)},
    "generation": {"distilgpt2": ("generation", GPT2), "smollm2": ("generation", SMOLLM)},
    "kernels": {
        **_both_ways(
            {
                "linear-128x768x3072": ("linear", 128, 768, 3072),
                "linear-197x3072x768": ("linear", 197, 3072, 768),
                "linear-1024x384x1536": ("linear", 1024, 384, 1536),
                "linear-333x1001x777": ("linear", 333, 1001, 777),
                "attention-128": ("attention", 8, 128, False),
                "attention-128-causal": ("attention", 8, 128, True),
                "attention-1024": ("attention", 1, 1024, False),
                "attention-1024-causal": ("attention", 1, 1024, True),
                "attention-4096": ("attention", 1, 4096, False),
                "attention-4096-causal": ("attention", 1, 4096, True),
                "conv-3x3-64x56x56": ("convolution", 64, 64, 56, 3, 1),
                "conv-3x3-256x14x14": ("convolution", 256, 256, 14, 3, 1),
                "conv-1x1-512x28x28": ("convolution", 512, 128, 28, 1, 1),
                "conv-7x7-3x224x224": ("convolution", 3, 64, 224, 7, 2),
                "layer-norm": ("norm", "LayerNorm", (768,), (16384, 768)),
                "rms-norm": ("norm", "RMSNorm", (768,), (16384, 768)),
                "batch-norm": ("norm", "BatchNorm2d", (128,), (32, 128, 56, 56)),
            }
        ),
        "add-4-floats": ("addition",),
    },
}
# Programs that are timed as whole processes.
STARTS = {
    "import-and-add": "import torch; torch.ones(2) + torch.ones(2)",
    "first-embedding": (
        "import torch; from benchmarks import catalog, models; torch.set_grad_enabled(False); "
        "models.text(catalog.MINILM, 1, 16).prepare('eager')()"
    ),
}


def default_contenders(section: str, name: str) -> list[str]:
    if section == "models":
        return [who for who in CONTENDERS if who != "int8"]
    if section == "training":
        return ["torch", "inductor", "eager", "compiled"]
    if section == "generation":  # Inductor would take many minutes for its several graphs.
        return ["torch", "eager", "compiled", *["int8"] * (name == "smollm2")]
    # Compiling a lone operator changes only that its weights are prepared beforehand.
    has_weights = name.startswith(("linear", "conv")) and not name.endswith("backward")
    return ["torch", "eager", *["compiled"] * has_weights]
