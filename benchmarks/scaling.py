"""How training speeds up from one single-threaded rank to several.

    opweave run --nproc 2 -m benchmarks.scaling

One plain process and all the ranks take turns at training the example GPT, with a batch each.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from examples import char_gpt

STEPS = 10


def training(model: Any, batch: int) -> Callable[[], float]:
    """A function that takes some steps, and gives the median time of one."""
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(len(char_gpt.ALPHABET), (batch, char_gpt.CONTEXT + 1))

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        return time.perf_counter() - start

    step()
    return lambda: statistics.median(step() for _ in range(STEPS))


def alone(run: Callable[[], float]) -> float:
    """Run on rank 0, while the others sleep."""
    seconds = run() if dist.get_rank() == 0 else 0.0
    done = dist.barrier(async_op=True)
    while not done.is_completed():
        time.sleep(0.01)
    dist.barrier()
    return seconds


def apart(run: Callable[[], float]) -> float:
    """Run on every rank at once, and give the slowest's time."""
    dist.all_reduce(seconds := torch.tensor(run()), dist.ReduceOp.MAX)
    return float(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=char_gpt.BATCH, help="for each rank")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", action="store_true", help="print every time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    size, model = dist.get_world_size(), char_gpt.GPT()
    plain = training(copy.deepcopy(model), options.batch)
    whole = training(copy.deepcopy(model), options.batch * size)
    together = training(DistributedDataParallel(model), options.batch)
    rounds = [
        (alone(plain), alone(whole), apart(together), apart(plain)) for _ in range(options.rounds)
    ]
    if dist.get_rank() == 0:
        one, large, ranks, silent = zip(*rounds, strict=True)
        scaled = [size * each for each in one]
        rows = {
            f"{size} ranks, against one process with one rank's batch": (scaled, ranks),
            f"{size} ranks, against one process with the whole batch": (large, ranks),
            f"{size} processes that exchange nothing: the limit": (scaled, silent),
        }
        if options.json:
            print(json.dumps(rows))
        for name, (baseline, seconds) in () if options.json else rows.items():
            speed = statistics.median(a / b for a, b in zip(baseline, seconds, strict=True))
            print(f"{name}: {speed:.2f} times, {statistics.median(seconds) * 1e3:.1f} ms a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
