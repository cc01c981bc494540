"""Whole models: pretrained ones through unmodified transformers, and the examples' training."""

import importlib
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.workloads import Inference, Run, Training, Workload, in_mode, noise

PROMPT, NEW_TOKENS = "The lighthouse keeper", 32
# For perplexity: the start of Isaac Newton's Opticks (1730), which is in the public domain.
TEXT, WINDOWS = Path(__file__).with_name("opticks.txt"), (8, 1, 512)


def _pretrained(kind: str, name: str, **options: Any) -> Any:
    transformers = importlib.import_module("transformers")  # which training does without
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, **options)


def _model(kind: str, name: str) -> Any:
    return _pretrained(kind, name, dtype=torch.float32).eval()


class FirstOutput(nn.Module):
    def __init__(self, model: Any, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**{name: inputs[i] for i, name in enumerate(self.names)})[0]


def text(name: str, batch: int, length: int) -> Workload:
    """In every second row, the last quarter is padding."""
    model = _model("AutoModel", name)
    model.config.use_cache = False
    ids = torch.tensor(np.random.default_rng(0).integers(1000, 20000, (batch, length)))
    mask = torch.ones_like(ids)
    mask[1::2, length * 3 // 4 :] = 0
    return Inference(FirstOutput(model, "input_ids", "attention_mask"), ids, mask)


def image(name: str) -> Workload:
    model = _model("AutoModelForImageClassification", name)
    return Inference(FirstOutput(model, "pixel_values"), noise(1, 3, 224, 224))


def speech_encoder(name: str) -> Workload:
    model = _model("AutoModel", name).encoder
    return Inference(FirstOutput(model, "input_features"), noise(1, 80, 3000))


def waveform(name: str) -> Workload:
    return Inference(FirstOutput(_model("AutoModelForCTC", name), "input_values"), noise(1, 16000))


def character_gpt() -> Workload:
    example = importlib.import_module("examples.char_gpt")
    model = example.GPT()
    ids = torch.randint(len(example.ALPHABET), (example.BATCH, example.CONTEXT + 1))

    def loss(ids: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    return Training(loss, torch.optim.AdamW(model.parameters()), ids, clip=1.0)


def shape_classifier() -> Workload:
    example = importlib.import_module("examples.classify_shapes")
    model, batch = example.make_network(), example.draw_shapes(32).tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    return Training(lambda x, labels: F.cross_entropy(model(x), labels), optimizer, *batch)


class generation(Workload):
    """Greedy `generate`. The compiled forms compile the model's `forward`."""

    def __init__(self, name: str) -> None:
        self.model = _model("AutoModelForCausalLM", name)
        self.tokenize = partial(_pretrained("AutoTokenizer", name), return_tensors="pt")
        # Each token reads the weights of every product, which leaves out the tables of embeddings.
        layers = [each for each in self.model.modules() if not isinstance(each, nn.Embedding)]
        weights = [each for layer in layers for each in layer.parameters(recurse=False)]
        self.traffic = NEW_TOKENS * sum(each.nbytes for each in weights)

    def prepare(self, mode: str) -> Run:
        self.is_scored = mode != "compiled"
        if mode == "int8":
            self.model, self.traffic, mode = torch.quantize(self.model), 0, "compiled"
        self.model.forward = in_mode(self.model.forward, mode)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return partial(self.model.generate, **self.tokenize(PROMPT), **lengths, do_sample=False)

    def facts(self) -> dict[str, float]:
        facts = super().facts() | {"tokens": NEW_TOKENS}
        if not self.is_scored:
            return facts
        ids = self.tokenize(" ".join(TEXT.read_text("utf-8").split())).input_ids
        plain = partial(type(self.model).forward, self.model, use_cache=False)  # not compiled
        losses = [plain(x, labels=x).loss for x in ids[0, : prod(WINDOWS)].view(WINDOWS)]
        return facts | {"perplexity": float(torch.stack(losses).mean().exp())}
