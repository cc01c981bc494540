import numpy as np
import pytest

from opweave.native import (
    TraceError,
    Var,
    array_arg,
    f32,
    i8,
    i64,
    kernel,
    loop,
    loop_while,
    otherwise,
    parallel,
    require,
    scalar_arg,
    subroutine,
    when,
)


def test_while_and_branches():
    @kernel
    def collatz_steps():
        number, steps = Var(scalar_arg("number", i64)), Var(0)
        with loop_while(lambda: number.value != 1):
            with when(number.value % 2 == 0):
                number.value //= 2
            with otherwise():
                number.value = 3 * number.value + 1
            steps.value += 1
        return steps.value

    assert [collatz_steps()(number) for number in (1, 6, 27)] == [0, 8, 111]


@pytest.mark.parametrize("step", [3, -2])
def test_loop_counts_like_range(step):
    @kernel
    def total():
        result = Var(0)
        for index in loop(scalar_arg("start", i64), scalar_arg("stop", i64), step):
            result.value += index
        return result.value

    for start, stop in [(0, 0), (2, 11), (11, 2), (-5, 6)]:
        assert total()(start, stop) == sum(range(start, stop, step))


def test_a_subroutine_is_compiled_once_for_each_specialisation():
    traced = []

    @subroutine
    def read(pointer, index, factor):
        traced.append(factor)
        require(index < 3, "past the end", IndexError)
        return pointer[index] * factor, pointer + 1

    @kernel
    def combine():
        x, index = array_arg("x", f32, 1), scalar_arg("index", i64)
        first, moved = read(x.data, index, 10)
        return first + read(moved, index, 10)[0] + read(x.data, index, 100)[0]

    combine.assembly("neon")
    assert traced == [10, 100]
    run, x = combine(), np.arange(4, dtype="f4")
    assert run(x, 1) == 130
    with pytest.raises(IndexError, match="past the end"):
        run(x, 3)


def branch_in_python():
    return 1 if scalar_arg("x", i64) else 0


def leak_a_value():
    for index in loop(3):
        last = index
    return last


def break_out():
    for _ in parallel(3):
        break


def race():
    total = Var(0)
    for index in parallel(3):
        total.value += index


def dangling_otherwise():
    with otherwise():
        Var(0)


@pytest.mark.parametrize(
    "misuse", [branch_in_python, leak_a_value, break_out, race, dangling_otherwise]
)
def test_misuse_is_reported(misuse):
    with pytest.raises(TraceError):
        kernel(misuse)()


@kernel
def checked():
    array_arg("out", f32, 1, writable=True, contiguous=True)
    return scalar_arg("small", i8)


GOOD = np.zeros(4, "f4")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((GOOD,), TypeError, "takes 2 arguments"),
        (([0.0], 1), TypeError, "NumPy array"),
        ((GOOD.view("i4"), 1), TypeError, "float32"),
        ((GOOD.view(">f4"), 1), TypeError, "float32"),
        ((GOOD[None], 1), ValueError, "dimensions"),
        ((GOOD[::2], 1), ValueError, "contiguous"),
        ((np.frombuffer(bytes(8), "f4"), 1), ValueError, "writable"),
        ((GOOD, 1.5), TypeError, "integer"),
        ((GOOD, 128), OverflowError, "out of range"),
        ((GOOD, 2**70), OverflowError, "too"),
    ],
)
def test_bad_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        checked()(*arguments)
    assert checked()(GOOD, -1) == -1


@kernel
def doubled():
    array = array_arg("array", f32, 1, writable=True)
    for index in loop(array.shape[0]):
        array.at(index).store(array.at(index).load() * 2)


def test_arrays_may_start_at_any_byte_but_step_by_whole_elements():
    shifted = np.zeros(401, "u1")[1:].view("f4")
    shifted[:] = np.arange(100)
    doubled()(shifted)
    assert shifted.tolist() == list(range(0, 200, 2))
    with pytest.raises(ValueError, match="whole elements"):
        doubled()(np.zeros(4, "f4,u1")["f0"])
