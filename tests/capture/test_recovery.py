"""A compiled call that fails leaves what an eager one would, and shows the user's line."""

import contextlib
import inspect
import signal
import sys
import traceback

import pytest

import opweave as torch
from opweave.capture import modes, tracer
from opweave.capture.faults import CompilerFaultWarning
from opweave.capture.program import Program
from opweave.capture.segments import Settings
from opweave.compiler import registry
from opweave.core.state import state
from tests.capture.support import compiled, plain

BAD, GOOD = torch.tensor([9]), torch.tensor([1])


@torch.library.custom_op("recovery::pick", mutates_args=())
def pick(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return x[index]


pick.register_fake(lambda x, index: x.new_empty(len(index), *x.shape[1:]))


def whole(x, index, log):
    log.append(x * 2)
    x.add_(1)
    y = x[index]  # fails
    log.append("late")
    return x.mul_(y)


def row(x, index, log):
    x[0] += 1
    log.append(x[0].clone())
    return x[index]  # fails


def cache(x, index, log):
    x[GOOD] = 7
    log.append("stored")
    return x[index]  # fails


def drawing(x, index, log):
    log.append(torch.rand(2))
    return x[index] * torch.rand(1)  # fails


def handled(x, index, log):
    x[0] += 1
    try:
        with torch.no_grad():
            return x.index_select(0, index)  # fails
    finally:
        log.append("left")


def suppressed(x, index, log):
    with contextlib.suppress(IndexError, RuntimeError):
        row(x, index, [])
    return row(x, index, log)


def resumed(x, index, log):
    log.append(x.sum().item() > 0)
    x.sub_(2)
    return x[index]  # fails


def custom(x, index, log):
    log.append("first")
    x[0] += 1
    return pick(x, index)  # fails


def failure(function, width):
    torch.manual_seed(0)
    x, log = torch.zeros(3, width), []
    with pytest.raises((IndexError, RuntimeError)) as caught:
        function(x, BAD, log)
    text = "".join(traceback.format_exception(caught.value))
    return plain(
        [x[:, :2], [each[..., :2] if torch.is_tensor(each) else each for each in log]]
    ), text


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("width", [2, 5000])
@pytest.mark.parametrize("function", [whole, row, cache, drawing, handled, suppressed, resumed])
def test_a_failure_leaves_the_effects_of_an_eager_call(function, width, backend):
    want, draw = failure(function, width)[0], torch.rand(1).item()
    for fullgraph in (False, True)[: 1 + (function is not resumed)]:
        fast = torch.compile(function, backend=backend, fullgraph=fullgraph)
        for _ in range(2):
            got, text = failure(fast, width)
            assert (got, torch.rand(1).item()) == (want, draw) and "# fails" in text


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("width", [2, 5000])
def test_a_graph_with_a_custom_operator_keeps_all_effects_or_none(width, fullgraph):
    got, text = failure(torch.compile(custom, fullgraph=fullgraph), width)
    assert got in (plain([torch.zeros(3, 2), []]), failure(custom, width)[0])
    assert "pick(x, index)  # fails" in text


def test_a_handler_sees_a_custom_operator_fail_but_a_finally_breaks_no_graph():
    def tidy(x, index):
        try:
            return pick(x + 1, index)
        finally:
            x = None

    def function(x, index):
        try:
            return tidy(x, index)
        except (IndexError, RuntimeError):
            return -x

    x, fast = torch.ones(3), compiled(tidy)
    assert plain(compiled(function)(x, BAD)) == plain(-x)
    assert fast(x, GOOD).item() == 2 and len(fast.graphs[0].graph.nodes) == 5


def test_a_large_cache_is_not_copied():
    program = Program(Settings(registry.eager, True, None))
    program(cache, (torch.zeros(3, 5000), GOOD, []), {})
    (segment,) = program.segments
    assert segment.recovery.can_start_over and not segment.needs_saving


def test_a_traceback_has_each_frame_once():
    def inner(x):
        with torch.no_grad():
            return x @ x

    def outer(x):
        return inner(x.relu())

    def lines(function):
        with pytest.raises(RuntimeError) as caught:
            function(torch.ones(2, 3))
        entries = traceback.extract_tb(caught.value.__traceback__)
        return [(each.name, each.line) for each in entries if each.filename == __file__]

    fast = compiled(outer)
    assert lines(fast) == lines(fast) == lines(outer)


@pytest.mark.parametrize("place", ["operand", "guard_aliasing"])
def test_a_bug_in_capture_is_reported(monkeypatch, place):
    monkeypatch.setattr(tracer.Tracer, place, lambda *args: {}["bug"])
    fast = compiled(lambda x: x + 1)
    with pytest.warns(CompilerFaultWarning, match="KeyError: 'bug'"):
        assert fast(GOOD).item() == 2
    assert fast(GOOD).item() == 2


def test_an_index_error_that_ends_a_loop_is_no_bug():
    class Rows:
        def __getitem__(self, index):
            return table[index]

    table = torch.ones(2, 3)
    assert compiled(lambda: sum(Rows()))().tolist() == [2, 2, 2]


def test_an_error_that_only_the_graph_raises_is_reported():
    fast = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: lambda x: 1 / 0)
    with pytest.warns(CompilerFaultWarning, match="ZeroDivisionError"):
        assert fast(GOOD).item() == 2


def test_a_backend_that_fails_after_a_break_leaves_the_block():
    def function(x):
        try:
            with torch.no_grad():
                print(end="")
                return x + 1
        finally:
            log.append("left")

    log = []
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ZeroDivisionError"):
        torch.compile(function, backend=lambda graph, inputs: 1 / 0)(GOOD)
    assert log == ["left"] and torch.is_grad_enabled()


def test_an_alarm_in_a_graph_is_not_taken_for_its_error():
    def expire(*_):
        raise TimeoutError

    def backend(graph, inputs):
        return lambda x: signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, expire)
    try:
        with pytest.raises(TimeoutError):
            torch.compile(lambda x: x + 1, backend=backend)(GOOD)
    finally:
        signal.signal(signal.SIGUSR1, before)


def interrupted(call, error, count):
    """Raise an error at the `count`-th call that capture makes. How many it made."""
    seen = 0

    def profile(frame, event, arg):
        nonlocal seen
        # Python drops an error in a finalizer, which may be a generator's or a weak reference's.
        code = frame.f_code
        is_dropped = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("<lambda>", "__del__")
        is_ours = event == "call" and "capture" in frame.f_back.f_globals.get("__name__", "")
        if is_ours and not is_dropped and (seen := seen + 1) == count:
            raise error

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("is_warm", [False, True])
def test_an_interrupt_leaves_the_modes_and_the_function_usable(error, is_warm):
    def function(x):
        with torch.no_grad():
            try:
                y = x + 1
            except ValueError:
                y = x
            print(end="")
            return y * 2

    def call():
        if not is_warm:
            torch.compiler.reset()
        return fast(GOOD)

    fast = compiled(function)
    call()
    before, total = modes.current(), interrupted(call, error, 0)
    for count in range(1, total, max(total // 40, 1)):
        with contextlib.suppress(error):
            assert interrupted(call, error, count) < count, "the interrupt was swallowed"
        assert modes.current() == before and not (modes.is_intercepted() or state.capturing)
        assert fast(GOOD).item() == 4


def test_an_attribute_that_is_set_back_costs_no_copy():
    def function(x, index, options):
        before, options["busy"] = options["busy"], True
        try:
            x[GOOD] = 7
            return pick(x, index)
        finally:
            options["busy"] = before

    program = Program(Settings(registry.eager, False, None))
    program(function, (torch.zeros(3, 5000), GOOD, {"busy": False}), {})
    assert [each.needs_saving for each in program.segments] == [False]
