"""The PyTorch programs that `serving.py` measures. Each prints one line of JSON at its end."""

import json
import random
import sys
import time

import psutil
import torch
import transformers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Tiny(torch.nn.Module):
    """One block of a transformer, whose larger results are big enough to be recycled."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(30_000, width)
        self.block = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.block(self.words(tokens)).mean(1),)


def load(name: str) -> torch.nn.Module:
    if name == "tiny":
        return Tiny().eval()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(MINILM).eval()


def growth(name: str, mode: str, warm_up: str, requests: str, most_rows: str, longest: str) -> None:
    """Resident bytes after the warm-up, and the most of any later hundredth of the run."""
    model, lengths, process = load(name), random.Random(0), psutil.Process()
    run = torch.compile(model, dynamic=True) if mode == "compiled" else model

    def resident_after(count: int) -> int:
        for _ in range(count):
            shape = lengths.randint(1, int(most_rows)), lengths.randint(1, int(longest))
            run(torch.randint(1000, 20_000, shape))
        return int(process.memory_info().rss)

    before = resident_after(int(warm_up))
    print(json.dumps([before, max(resident_after(int(requests) // 100) for _ in range(100))]))


def worker() -> None:
    """For each line that it reads, run MiniLM for that many seconds and print the rate."""
    model, tokens = load("minilm"), torch.randint(1000, 20_000, (1, 64))
    model(tokens)
    print(0, flush=True)
    for line in sys.stdin:
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < float(line):
            model(tokens)
            count += 1
        print(count / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        {"growth": growth, "worker": worker}[sys.argv[1]](*sys.argv[2:])
