import dis
import gc
import signal
import sys
import threading
import traceback

import pytest

import opweave as torch
from opweave import func, nn
from opweave._interrupts import uninterrupted
from opweave.amp import autocast_mode
from opweave.autograd import anomaly, engine, forward_ad
from opweave.core.dispatch.functional_mode import FunctionalTensorMode
from opweave.core.state import state
from opweave.fake import FakeTensorMode
from opweave.fx._symbolic_trace import is_fx_tracing
from opweave.fx.experimental.proxy_tensor import make_fx
from opweave.nn.attention import SDPBackend, sdpa_kernel
from opweave.overrides import TorchFunctionMode
from opweave.utils._python_dispatch import TorchDispatchMode
from opweave.utils.checkpoint import checkpoint
from tests.interpreters import run_script

MOST_MOMENTS = 400
LAYER = nn.Linear(2, 2)


def modes():
    found = {k: v.copy() if isinstance(v, list | dict) else v for k, v in vars(state).items()}
    found["mode_stacks"] = [mode for each in state.mode_stacks.values() for mode in each.modes]
    autocast = vars(autocast_mode._settings) | {"weights": None}
    own = [*map(id, LAYER._parameters.values())], nn.Module.__call__, is_fx_tracing()
    return found, autocast, anomaly.settings.enabled, engine._running.innermost, own


def may_handle_signals(frame, event):
    if "importlib" in frame.f_code.co_filename:  # Real signals are held back there.
        return False
    if event != "call":
        return event == "c_return"
    code = frame.f_code
    operation, argument = code.co_code[frame.f_lasti : frame.f_lasti + 2]
    is_finalizer = code.co_name in ("__del__", "remove", "_remove", "cb", "__call__")
    return dis.opname[operation] == "RESUME" and argument & 3 < 2 and not is_finalizer


def interrupted(work, moment):
    """Raise at one of the places where CPython could. Gives the error, and the places passed."""
    passed = 0

    def watch(frame, event, _):
        nonlocal passed
        if may_handle_signals(frame, event) and (passed := passed + 1) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(watch)
        try:
            work()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt as error:
        return error, passed
    return None, passed


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs)


class PassingFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def inside(context, *args, **options):
    def work(x):
        with context(*args, **options):
            (x @ x).view(-1)

    return work


def step(x):
    optimizer = torch.optim.SGD([x], 0.0)
    x.sum().backward()
    optimizer.step()


def dual(x):
    with forward_ad.dual_level():
        forward_ad.make_dual(x, x.detach()).sin()


def switching(x):
    with torch.no_grad():
        y = x + 1
    return y * x


def breaking(x):
    with torch.no_grad(), torch.autocast("cpu"):
        y = x + 1
        print(end="")
        return y * x


COMPILED, RESUMED = torch.compile(switching), torch.compile(breaking, backend="eager")
WORKS = {
    "no_grad": inside(torch.no_grad),
    "decorated": torch.no_grad()(torch.sin),
    "inference_mode": inside(torch.inference_mode),
    "autocast": inside(torch.autocast, "cpu"),
    "device": inside(torch.device, "meta"),
    "anomaly": inside(torch.autograd.detect_anomaly),
    "saved hooks": inside(torch.autograd.graph.saved_tensors_hooks, torch.clone, torch.clone),
    "dispatch mode": inside(Passing),
    "function mode": inside(PassingFunctions),
    "fake": inside(FakeTensorMode, allow_non_fake_inputs=True),
    "functional": inside(FunctionalTensorMode),
    "flags": inside(sdpa_kernel, SDPBackend.MATH),
    "dual": dual,
    "backward": lambda x: Doubling.apply(x).sum().backward(),
    "checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False).sum().backward(),
    "optimizer": step,
    "vmap of grad": lambda x: func.vmap(func.grad(lambda row: row.sin().sum()))(x),
    "functional_call": lambda x: func.functional_call(LAYER, {"weight": x, "bias": x[0]}, x),
    "jvp": lambda x: func.jvp(torch.sin, (x,), (x,)),
    "symbolic_trace": lambda x: torch.fx.symbolic_trace(LAYER),
    "make_fx": lambda x: make_fx(torch.sin, tracing_mode="fake")(x),
    "export": lambda x: torch.export.export(nn.ReLU(), (x,)),
    "compiled": lambda x: COMPILED(x).sum().backward(),
    "graph break": RESUMED,
    "capture": lambda x: torch.compile(switching, backend="eager", isolate_recompiles=True)(x),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", WORKS)
def test_an_interrupt_at_any_moment_leaves_the_modes_as_they_were(name):
    x, leaks = torch.ones(2, 2, requires_grad=True), []

    def try_moments():
        before = modes()
        for _ in range(3):
            _, count = interrupted(lambda: WORKS[name](x), None)
        for moment in range(1, count + 1, count // MOST_MOMENTS + 1):
            # The error stays alive, as in a notebook, so no finalizer tidies up.
            error, _ = interrupted(lambda: WORKS[name](x), moment)
            assert modes() == before, "".join(traceback.format_tb(error.__traceback__)[-4:])
        WORKS[name](x)

    def run():  # in a thread, whose modes can't spoil other tests
        try:
            try_moments()
        except BaseException as failure:
            leaks.append(failure)

    gc.collect()
    (thread := threading.Thread(target=run)).start()
    thread.join()
    if leaks:
        raise leaks[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_held_back_and_then_handled(number):
    steps, before = [], signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            with uninterrupted():
                signal.raise_signal(number)
            steps.append("finished")
        assert steps and signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)


def test_real_signals_leave_grad_mode_on():
    run_script("""
        import random, signal
        import opweave as torch

        y = torch.ones(2, requires_grad=True).sum()
        y.backward(retain_graph=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-5, 2e-4))
                for _ in range(1000):
                    with torch.no_grad(), torch.inference_mode():
                        pass
                    attempt % 2 and y.backward(retain_graph=True)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    """)


def test_an_import_that_is_interrupted_can_be_repeated():
    run_script("""
        import os, signal

        def start():
            import opweave as torch
            import opweave.nn.functional as F
            return F.gelu(torch.ones(2).add_(1)).tolist(), torch.nn.ReLU()

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        import numpy
        for step in range(1, 9):
            if not (child := os.fork()):
                for attempt in range(1, 200):
                    try:
                        signal.setitimer(signal.ITIMER_REAL, 1e-3 * step * attempt)
                        found = start()
                        signal.setitimer(signal.ITIMER_REAL, 0)
                        break
                    except KeyboardInterrupt:
                        pass
                os._exit(abs(found[0][0] - 1.9545) > 1e-3)
            assert os.waitpid(child, 0)[1] == 0
    """)
