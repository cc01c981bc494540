import numpy as np
import pytest

from opweave.native import (
    Var,
    array_arg,
    f32,
    first_lanes,
    i64,
    iota,
    kernel,
    parallel,
    reduce_sum,
    scalar_arg,
    scratch,
    select_pointer,
    stack,
    subroutine,
    targets,
)
from opweave.native.steps import Region, Step, Steps


def atomic(x, at):
    return (x + at).atomic_add(0.0)


def gather(x, at):
    return reduce_sum(x[iota(4, i64) - 3 + at])


def masked(x, at):
    return reduce_sum((x + at).load(8, first_lanes(1, 8)))


def scatter(x, at):
    (x + at).store(iota(2, f32), stride=-3)


def vector(x, at):
    (x + at - 3).store(iota(4, f32))


def in_variable(x, at):
    held = Var(stack(f32, 100))
    held.value = x + at
    return held.value.load()


def in_subroutine(x, at):
    return subroutine(lambda pointer: pointer + 1)(x)[at - 1]


def in_parallel(x, at):
    for index in parallel(2):
        x[at * index] = 1


def selected(x, at):
    return select_pointer(at != 1000, x, stack(f32, 100))[at]


ACCESSES = [
    atomic,
    gather,
    masked,
    scatter,
    vector,
    in_variable,
    in_subroutine,
    in_parallel,
    selected,
]


def build(access, memory="x", writable=True):
    @kernel
    def probe():
        x, at = array_arg("x", f32, 1, writable=writable).data, scalar_arg("at", i64)
        return access({"x": x, "stack": stack(f32, 6), "scratch": scratch(f32, 6)}[memory], at)

    return probe


@pytest.fixture
def checked(monkeypatch):
    """Check the kernels that the test defines. Those that exist already stay as they are."""
    monkeypatch.setenv("OPWEAVE_CHECK_BOUNDS", "1")
    monkeypatch.setattr(targets, "get_target", targets.get_target.__wrapped__)
    monkeypatch.setattr(targets, "_default_target", targets._default_target.__wrapped__)


def middle():
    return np.zeros(100, np.float32)[40:46]


@pytest.mark.parametrize("access", ACCESSES)
def test_the_last_element_is_inside_and_the_next_is_not(checked, access):
    probe = build(access)()
    probe(middle(), 5)
    for at in (6, -1, 1 << 40):
        with pytest.raises(SystemError, match="probe: a load or store is outside of x"):
            probe(middle(), at)


@pytest.mark.parametrize("memory", ["stack", "scratch"])
def test_temporary_memory_is_checked(checked, memory):
    probe = build(vector, memory)()
    probe(middle(), 5)
    for _ in range(100):  # more than a thread's slots, which a failed call must give back
        with pytest.raises(SystemError, match=f"outside of .*{memory}"):
            probe(middle(), 6)


def test_reversed_and_empty_arrays(checked):
    probe = build(masked)()
    probe(middle()[::-1], -5)
    for array, at in ((middle()[::-1], 1), (middle()[:0], 0)):
        with pytest.raises(SystemError):
            probe(array, at)


def test_a_store_needs_a_writable_declaration(checked):
    with pytest.raises(SystemError, match="x is stored to but is not writable"):
        build(vector, writable=False)()(middle(), 5)


def test_a_step_must_lie_inside_its_array(checked):
    region = Region(0, 4, np.dtype(np.float32), (6,), (4,), True)
    steps = Steps([Step(build(vector)(), [region, 5])])
    steps([np.zeros(7, np.float32)])
    with pytest.raises(SystemError, match="outside of its array of 24 bytes"):
        steps([middle()])


def test_the_mode_has_its_own_kernels_and_is_absent_when_off(request):
    if targets.current_target().checks_bounds:
        pytest.skip("the whole run is checked")
    assert "check" not in build(masked).assembly("avx2")
    assert build(masked)()(middle(), 6) == 0
    request.getfixturevalue("checked")
    with pytest.raises(SystemError):
        build(masked)()(middle(), 6)
