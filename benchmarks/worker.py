"""One contender's process. It reads a call as a line of JSON, and answers with another."""

import importlib
import json
import os
import resource
import statistics
import sys
import time
import timeit
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.catalog import SECTIONS

# The results of this many first runs are checked, so that a training step's update is too.
CHECKED_RUNS = 3
CHECKED_VALUES = 100_000


def _open_onnx(path: str, runtime: str) -> Callable[[], Any]:
    library, feed = importlib.import_module(runtime), dict(np.load(f"{path}.npz"))
    if runtime == "openvino":  # which would compute in bfloat16 where it can
        model = library.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        request = model.create_infer_request()
        return lambda: request.infer(feed, share_inputs=True)[0]
    return partial(library.InferenceSession(path).run, None, feed)


def _samples(result: Any) -> list[np.ndarray]:
    parts = result if isinstance(result, tuple | list) else [result]
    arrays = [np.asarray(each).reshape(-1) for each in parts]
    return [each[:: each.size // CHECKED_VALUES | 1].copy() for each in arrays]


def _peak_bytes() -> int:
    """`getrusage` on Linux would count the memory of the parent too."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


class Worker:
    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.workload: Any = None

    def load(self, section: str, name: str, onnx: str, results: str) -> dict[str, Any]:
        """Get ready to run a workload, and save its first results."""
        if self.mode in ("onnxruntime", "openvino"):
            prepare = partial(_open_onnx, onnx)
        else:
            torch = importlib.import_module("torch")
            torch.set_grad_enabled(False)
            torch.manual_seed(0)
            if self.workload is not None and self.mode == "compiled":
                torch.compiler.reset()
            builder, *arguments = SECTIONS[section][name]
            module = "benchmarks.operators" if section == "kernels" else "benchmarks.models"
            self.workload = getattr(importlib.import_module(module), builder)(*arguments)
            prepare = self.workload.prepare
        start = time.perf_counter()
        self.run = prepare(self.mode)
        found, first = _samples(self.run()), time.perf_counter() - start
        for _ in range(CHECKED_RUNS - 1 if section != "generation" else 1):
            start = time.perf_counter()
            result = self.run()
            self.calls = int(1e-4 / (time.perf_counter() - start)) * 10 + 1
            found += _samples(result)
        np.savez(results, *found)
        costs = {"first_seconds": first, "peak_bytes": _peak_bytes()}
        return costs | (self.workload.facts() if self.workload else {})

    def export(self, onnx: str) -> None:
        try:
            self.workload.export(onnx)
        except Exception:  # This fails the runtimes that need the file, and nobody else.
            traceback.print_exc()

    def measure(self, seconds: float) -> float:
        """The median time of a run, over about that many seconds."""
        timer, times = timeit.Timer(self.run, "import gc; gc.enable()"), []
        while sum(times) < seconds:
            times.append(timer.timeit(self.calls))
        return statistics.median(times) / self.calls


def main() -> None:
    worker, answers = Worker(sys.argv[1]), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # for whatever libraries print
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
