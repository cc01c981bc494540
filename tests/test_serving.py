"""What a server needs of whole operators and models. Forks and the cache are in `native`."""

import gc
import importlib.util
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import opweave as torch
from opweave import nn
from opweave.kernels import memory
from tests.interpreters import run_script, write_files


def encoder():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(32, 2, 256, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), block).eval()


def requests(count):
    lengths = random.Random(0)
    return [torch.randint(50, (2, lengths.randint(2, 100))) for _ in range(count)]


def test_ctrl_c_stops_work_that_would_take_hours():
    """Expanded operands make the work long without making it large."""
    script = """
        import signal
        import opweave as torch
        from opweave.native import jit
        from opweave.nn.functional import scaled_dot_product_attention as attention

        def ones(*shape):
            return torch.ones(shape[-1]).expand(shape)

        def press_inside_a_kernel(_, frame):
            places.append((frame, frame.f_lasti))
            if places[-1:] == places[-2:-1] and not jit._building._is_owned():
                print(frame.f_globals["__name__"])
                signal.raise_signal(signal.SIGINT)
            signal.setitimer(signal.ITIMER_REAL, 0.05)

        def attend(n, function=attention):
            return function(ones(1, 1, 64, 64), ones(1, 1, n, 64), ones(1, 1, n, 64))

        compiled, places = torch.compile(lambda *operands: attention(*operands) + 1), []
        works = [
            (lambda n: ones(n, 1000).sum(), 10**9),
            (lambda n: ones(n, 20_000) @ ones(20_000, n), 7000),
            (attend, 10**10),
            (lambda n: attend(n, compiled), 10**10),
        ]
        signal.signal(signal.SIGALRM, press_inside_a_kernel)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for work, size in works:
            expected = work(32)
            for count in (1, 3):
                torch.set_num_threads(count)
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.05)
                    work(size)
                except KeyboardInterrupt:
                    torch.testing.assert_close(work(32), expected)
    """
    stopped = run_script(script).split()
    assert len(stopped) == 8 and stopped[-1].startswith(("opweave.native", "opweave.compiler"))


def test_signal_handlers_run_during_a_kernel_and_may_compute():
    run_script("""
        import signal
        import opweave as torch

        def handle(*_):
            seen.append((x + x).sum().item())
            if len(seen) == 3:
                raise TimeoutError
            signal.setitimer(signal.ITIMER_REAL, 0.01)

        x, seen = torch.ones(100_000), []
        (x + x).sum(), x.expand(9, -1).amax()
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            x.expand(10**7, -1).amax()
        except TimeoutError:
            assert seen == [200_000] * 3
        else:
            raise AssertionError
    """)


def test_a_child_that_a_signal_handler_forks_gets_no_half_result():
    run_script("""
        import os, signal
        import opweave as torch

        def fork(*_):
            if child := os.fork():
                os._exit(os.waitpid(child, 0)[1] != 0)

        torch.set_num_threads(2)
        x = torch.ones(100_000)
        x.expand(9, -1).amax()
        signal.signal(signal.SIGALRM, fork)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            x.expand(10**7, -1).amax()
        except RuntimeError as error:
            assert "forked" in str(error) and x.expand(9, -1).amax() == 1
        else:
            raise AssertionError
    """)


def test_a_process_exits_while_its_daemon_threads_are_in_kernels():
    run_script("""
        import threading, time
        import opweave as torch

        def work(x):
            while True:
                x @ x

        x = torch.ones(200, 200)
        x @ x
        for _ in range(3):
            threading.Thread(target=work, args=(x,), daemon=True).start()
        time.sleep(0.05)
    """)


@pytest.mark.parametrize("compiled", [False, True])
def test_many_threads_call_one_model(compiled):
    model, inputs, interval = encoder(), requests(80), sys.getswitchinterval()
    run = torch.inference_mode()(torch.compile(model) if compiled else model)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(run, inputs))
    finally:
        sys.setswitchinterval(interval)
    for tokens, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, model(tokens), atol=1e-5, rtol=1e-4)


def test_threads_that_arrive_together_compile_once():
    graphs, together = [], threading.Barrier(12)

    def backend(graph, _):
        graphs.append(graph)
        time.sleep(0.05)
        return graph

    def call(number):
        together.wait()
        return compiled(torch.tensor([number])).item()

    compiled = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(call, range(12))) == list(range(1, 13))
    assert len(graphs) == 1


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_requests_leave_nothing_behind(compiled, monkeypatch):
    monkeypatch.setattr(memory, "_heap", memory._Heap())
    model, inputs = encoder(), requests(150)
    run = torch.compile(model, dynamic=True) if compiled else model

    def held_after_all():
        for tokens in inputs:
            run(tokens)
        gc.collect()
        return sys.getallocatedblocks(), memory._heap.most_lent

    _, (blocks, lent), (later_blocks, later_lent) = (held_after_all() for _ in range(3))
    assert later_blocks - blocks < len(inputs) and later_lent == lent


HUGE = 1 << 44


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(HUGE),
        lambda: torch.zeros(HUGE),
        lambda: torch.ones(1 << 40, 1 << 40),
        lambda: torch.randn(HUGE),
        lambda: torch.arange(HUGE),
        lambda: torch.randperm(HUGE),
        lambda: torch.eye(1 << 22),
        lambda: torch.ones(1).expand(HUGE) + 1,
        lambda: torch.ones(1).expand(HUGE).clone(),
        lambda: torch.ones(1).expand(HUGE).double(),
        lambda: torch.ones(1).expand(HUGE).cumsum(0),
        lambda: torch.ones(1).expand(HUGE).sort(),
        lambda: torch.ones(1).repeat(HUGE),
        lambda: torch.ones(1).resize_(HUGE),
        lambda: torch.cat([torch.ones(1).expand(HUGE)] * 2),
        lambda: torch.ones(1).expand(1 << 22, 1) @ torch.ones(1).expand(1, 1 << 22),
        lambda: nn.functional.pad(torch.ones(1), (0, HUGE)),
        lambda: nn.functional.one_hot(torch.tensor([0]), HUGE),
        lambda: torch.bincount(torch.tensor([HUGE])),
        lambda: torch.compile(lambda x: x + 1)(torch.ones(1).expand(HUGE)),
    ],
)
def test_an_impossible_allocation_raises(make):
    with pytest.raises(RuntimeError, match=r"allocate|overflow"):
        make()


def test_the_example_answers_from_forked_workers(tmp_path, monkeypatch):
    for name in ("fastapi", "gunicorn", "uvicorn_worker", "transformers", "psutil"):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"needs {name}")
    harness = importlib.import_module("benchmarks.serving")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cold", "soup", "word"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "bert", "vocab_size": len(words), "intermediate_size": 8, **sizes}
    write_files(tmp_path, {"vocab.txt": "\n".join(words), "config.json": json.dumps(config)})
    torch.save({}, tmp_path / "pytorch_model.bin")  # so the weights are random
    monkeypatch.setenv("MODEL", str(tmp_path))
    monkeypatch.setattr(harness, "CORES", 2)
    with harness.server(harness.OURS, compiled=False) as (port, _):
        batches = [["soup"], ["cold soup word", "soup"]] * 4
        with ThreadPoolExecutor(4) as pool:
            replies = pool.map(lambda texts: json.loads(harness.ask(port, texts)), batches)
            vectors = [torch.tensor(reply["embeddings"]) for reply in replies]
        with pytest.raises(OSError, match="422"):
            harness.ask(port, [])
    for each in vectors:
        torch.testing.assert_close(each[-1], vectors[0][0])
        torch.testing.assert_close(each.norm(dim=1), torch.ones(len(each)))
    assert not torch.allclose(*vectors[1])
