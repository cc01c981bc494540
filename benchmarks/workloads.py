"""The workloads of compare.py. Prints the named one's median seconds for each line read."""

import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch

Run = Callable[[], Any]
MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


def load(name: str, kind: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def addition() -> Run:
    x, y = torch.ones(4), torch.ones(4)
    return lambda: x + y


def text(name: str, batch: int, length: int) -> Run:
    model, ids = load(name, "AutoModel"), torch.randint(1000, 20000, (batch, length))
    return lambda: model(ids)


def generation(name: str) -> Run:
    model, ids = load(name, "AutoModelForCausalLM"), torch.randint(1000, 20000, (1, 4))
    return lambda: model.generate(ids, min_new_tokens=24, max_new_tokens=24, do_sample=False)


def image(name: str) -> Run:
    model, pixels = load(name, "AutoModelForImageClassification"), torch.randn(1, 3, 224, 224)
    return lambda: model(pixels)


WORKLOADS: dict[str, Callable[[], Run]] = {
    "add 4 floats": addition,
    "MiniLM, 1 x 16 tokens": lambda: text(MINILM, 1, 16),
    "MiniLM, 8 x 128 tokens": lambda: text(MINILM, 8, 128),
    "distilgpt2, 256 tokens": lambda: text(GPT2, 1, 256),
    "distilgpt2, generate 24": lambda: generation(GPT2),
    "ResNet-50": lambda: image("microsoft/resnet-50"),
    "ViT-Base": lambda: image("google/vit-base-patch16-224"),
}


@torch.no_grad()
def serve(name: str) -> None:
    torch.manual_seed(0)
    timer = timeit.Timer(WORKLOADS[name]())
    timer.timeit(1)
    calls, _ = timer.autorange()
    for _ in sys.stdin:
        print(statistics.median(timer.repeat(3, calls)) / calls, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else print(*WORKLOADS, sep="\n")
