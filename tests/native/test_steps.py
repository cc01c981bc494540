import numpy as np
import pytest

from opweave.native import array_arg, call_step, i64, kernel, require, scalar_arg, step_arg
from opweave.native.steps import Region, Step, Steps

INT64 = np.dtype(np.int64)


@kernel
def put():
    value, out = scalar_arg("value", i64), array_arg("out", i64, 1, writable=True)
    require(value != 13, "unlucky", IndexError)
    out.data[0] = value
    return value > 0


@kernel
def relay():
    call_step(step_arg("step"), 7)


def cell(position):
    return Region(1, 8 * position, INT64, (1,), (8,), True)


def run(*steps):
    out = np.zeros(4, INT64)
    Steps(steps)([None, out])
    return out.tolist()


def test_a_fallback_runs_only_after_false():
    first = Step(put(), [1, cell(0)], Step(put(), [2, cell(1)]))
    second = Step(put(), [-1, cell(2)], Step(put(), [4, cell(3)]))
    assert run(first, second) == [1, 0, -1, 4]


def test_a_kernel_calls_another_with_its_own_first_arguments():
    assert run(Step(relay(), [Step(put(), [0, cell(2)])]), Step(relay(), [None])) == [0, 0, 7, 0]


def test_python_can_pass_no_step():
    assert relay()(None) is None
    with pytest.raises(TypeError, match="must be None"):
        relay()(1234)


def test_errors_stop_the_walk():
    with pytest.raises(IndexError, match="unlucky"):
        run(Step(put(), [13, cell(0)]))
    with pytest.raises(ValueError, match="missing"):
        Steps([Step(put(), [1, cell(0)])])([None, None])
