"""Each script forks while other threads are at a chosen point. An alarm ends a child that hangs."""

from textwrap import dedent

from tests.interpreters import run_script

PRELUDE = """
import os, signal, sys, threading, time
import opweave as torch
from opweave.native import locks

signal.alarm(100)

def in_child(check):
    if not (child := os.fork()):
        signal.alarm(50)
        os._exit(not check())
    assert os.waitpid(child, 0)[1] == 0

def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
"""


def run(source, *arguments):
    return run_script(PRELUDE + dedent(source), *arguments)


def test_a_fork_waits_for_locks_that_are_nested_in_either_order():
    run("""
        locks._PATIENCE_SECONDS = 1000
        first, second, unfinished = locks.awaited_lock(), locks.awaited_lock(), []

        def nest(outer, inner):
            with outer:
                unfinished.append(1)
                inside.set()
                time.sleep(0.1)
                with inner:
                    unfinished.pop()

        for pair in ((first, second), (second, first)):
            inside = threading.Event()
            start(nest, *pair)
            inside.wait()
            in_child(lambda: not unfinished and first.acquire(False) and second.acquire(False))
    """)


def test_a_lock_whose_holder_never_finishes_is_free_in_the_child():
    run("""
        locks._PATIENCE_SECONDS = 0.1
        for lock in (locks.renewed_lock(), locks.awaited_lock()):
            inside = threading.Event()
            start(lambda: (lock.acquire(), inside.set(), time.sleep(100)))
            inside.wait()
            in_child(lambda: lock.acquire(False))
    """)


def test_a_fork_waits_for_a_lazy_import(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, logging, time\n"
        "__main__.inside.set()\n"
        "time.sleep(0.2)\n"
        "log = logging.getLogger()\n"
    )
    script = """
        locks._PATIENCE_SECONDS = 1000
        torch.__path__.append(sys.argv[1])
        inside = threading.Event()
        start(lambda: torch.slow)
        inside.wait()
        in_child(lambda: torch.slow.log)
    """
    run(script, tmp_path)


def test_a_child_compiles_while_the_parent_is_stuck_compiling():
    run("""
        inside, parent, x = threading.Event(), os.getpid(), torch.ones(3)

        def stick():
            if os.getpid() == parent:
                inside.set()
                time.sleep(100)

        @torch.native.kernel
        def seven():
            stick()
            return 7

        compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: stick() or graph)
        for work in (lambda: seven()() == 7, lambda: compiled(x).tolist() == [2, 2, 2]):
            inside.clear()
            start(work)
            inside.wait()
            in_child(work)
    """)


def test_forks_at_any_moment_of_first_use_and_of_steady_work():
    run("""
        def products():
            x = torch.rand(150, 150)
            return bool(((x @ x).softmax(1).sum(1) - 1).abs().max() < 1e-4)

        def inverses():
            x = torch.rand(200, 200, dtype=torch.float64) + 200 * torch.eye(200)
            return bool(torch.linalg.inv(x).diagonal().min() > 0)

        def gradients():
            layer = torch.nn.Linear(40, 40)
            layer(torch.ones(3, 40)).sum().backward()
            return bool((layer.weight.grad == 3).all())

        def repeat(work):
            while not finished.wait(0.001):
                results.add(work())

        kinds, finished, results = (products, inverses, gradients), threading.Event(), {True}
        running = [start(repeat, each) for each in kinds]
        for _ in range(5):
            time.sleep(0.03)
            in_child(lambda: all(work() for work in kinds))
        assert all(each.is_alive() for each in running)
        finished.set()
        for each in running:
            each.join()
        assert results == {True}
    """)
