"""The forms that a workload takes. This runs on PyTorch, and on opweave as `torch`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

Run = Callable[[], Any]


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))


def in_mode(function: Any, mode: str, **options: bool) -> Any:
    if mode not in ("eager", "compiled"):
        raise ValueError(f"this workload has no {mode} form")
    return torch.compile(function, **options) if mode == "compiled" else function


class Workload:
    # What one run must do at the least: arithmetic, and bytes to or from memory.
    flops = traffic = 0

    def prepare(self, mode: str) -> Run:
        """A function that does the work once, and gives a tensor or several to check."""
        raise NotImplementedError

    def facts(self) -> dict[str, float]:
        return {"flops": self.flops, "traffic": self.traffic}


class Inference(Workload):
    def __init__(self, module: Any, *inputs: torch.Tensor) -> None:
        self.module, self.inputs = module, inputs

    def prepare(self, mode: str) -> Run:
        return partial(in_mode(self.module, mode, fullgraph=True), *self.inputs)

    def export(self, path: str) -> None:
        """Write the ONNX file, and the inputs beside it."""
        feed = {f"input{i}": each.numpy() for i, each in enumerate(self.inputs)}
        torch.onnx.export(self.module, self.inputs, path, input_names=list(feed), verbose=False)
        np.savez(f"{path}.npz", **feed)


class Gradient(Workload):
    """The backward pass alone, through a graph that is kept."""

    def __init__(self, function: Any, *inputs: torch.Tensor) -> None:
        weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
        self.leaves = [*(each.requires_grad_() for each in inputs), *weights]
        with torch.enable_grad():
            self.result = function(*inputs)

    def prepare(self, mode: str) -> Run:
        seed, grad = noise(*self.result.shape, seed=9), in_mode(torch.autograd.grad, mode)
        return partial(grad, self.result, self.leaves, seed, retain_graph=True)


class Training(Workload):
    """A step of an optimizer. The compiled form compiles the model and its loss."""

    def __init__(self, loss: Any, optimizer: Any, *batch: torch.Tensor, clip: float = 0) -> None:
        self.loss, self.optimizer, self.batch, self.clip = loss, optimizer, batch, clip

    def prepare(self, mode: str) -> Run:
        compute, weights = in_mode(self.loss, mode), self.optimizer.param_groups[0]["params"]

        def step() -> torch.Tensor:
            self.optimizer.zero_grad()
            with torch.enable_grad():
                loss = compute(*self.batch)
                loss.backward()
            if self.clip:
                torch.nn.utils.clip_grad_norm_(weights, self.clip)
            self.optimizer.step()
            return loss.detach()

        return step
