import itertools
import math
import random
import re

import pytest

import opweave as torch
from opweave import nn
from opweave.export import ConstraintViolationError, Dim, export
from opweave.export.exploring import MOST_GRAPHS
from opweave.nn import functional as F
from opweave.testing import assert_close


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def exported(function, size, dim=None):
    shapes = ({0: dim or Dim("n")},)
    return export(Call(function), (torch.randn(size, 2),), dynamic_shapes=shapes)


def graphs(program):
    return 1 + sum(
        name.endswith("true_graph_0") for name, _ in program.graph_module.named_modules()
    )


def agrees(run, function, *args):
    """`run` gives what `function` does, and refuses what it refuses."""
    try:
        expected = function(*args)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        with pytest.raises(RuntimeError, match="assumes"):
            run(*args)
    else:
        assert_close(run(*args), expected, equal_nan=True)


def attend(x):
    return F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=bool(x.shape[0] > 1))


def windows(x):
    return (x * (0.5 if x.shape[0] > 8 else 1.0)).unflatten(0, (-1, 4)).amax(1)


def limited(x):
    if x.shape[0] > 6:
        raise ValueError("too long")
    return x + 1


def through_a_copy(x):
    (y := x.clone()).t().contiguous().add_(1)  # no copy where there is one row
    return y


def one_row(x):
    return x.t().view(-1) if x.shape[0] == 1 else x.t().reshape(-1) * 2


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x if x.shape[0] == 1 else x.cumsum(0), 1),
        (lambda x: x[-8:] if x.shape[0] > 8 else x, 1),
        (lambda x: x.flip(0) if x.shape[0] > 1 else x.clone(), 1),
        (lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)) if -x.shape[0] % 4 else x, 1),
        (lambda x: torch.cat([x, x[4:]]) if x.shape[0] > 4 else x, 1),
        (lambda x: F.pad(x, (0, 0, 0, max(0, 6 - x.shape[0]))), 1),
        (lambda x: x[: min(len(x), 3)] * len(x) / float(len(x) + 1), 1),
        (lambda x: x[: int(x.shape[0] * 0.5)] + isinstance(int(x.shape[0]), int), 1),
        (lambda x: x[: int(math.sqrt(len(x)))] * math.sqrt(x.shape[0]) * math.pi, 1),
        (attend, 1),
        (limited, 1),
        (lambda x: x[2], 1),
        (lambda x: x + 1 if x.shape[0] > 4 else x, 2),
        (lambda x: x + 1 if x.shape[0] % 2 else x, 2),
        (lambda x: x + 1 if x.shape[0] == 1 else x, 2),
        (lambda x: x + 1 if x.shape[0] / 4 > 2.6 else x, 2),
        (lambda x: x * (1 + 1e-7) if x.shape[0] > 8 else x, 2),
        (lambda x: x[:3].sum(0) if x.shape[0] > 5 else x[:2].sum(0), 2),
        (lambda x: x * torch.tensor(2.0 if x.shape[0] > 5 else 3.0), 2),
        (lambda x: (x, None, x.shape[0] * 2 if x.shape[0] > 5 else 7), 2),
        (lambda x: x[x[:, 0] > 0] if x.shape[0] > 5 else x[x[:, 1] > 0], 2),
        (lambda x: x * [1.5, 2, 3][x.shape[0] % 3], 3),
        (lambda x: x * (2 if isinstance(x.shape[0], int) else 3), 1),
        (lambda x: torch.cond(x.shape[0] > 4, lambda: x[4] * 2, lambda: x.sum(0)), 2),
        (lambda x: torch.cond(x.shape[0] > 4, lambda: x * 2, lambda: -x), 2),
        (through_a_copy, 2),
        (windows, 2),
        (one_row, 2),
    ],
)
@pytest.mark.parametrize("example", [1, 4])
def test_a_program_is_right_at_every_size_with_as_few_graphs_as_can_be_proved(
    function, count, example
):
    try:
        function(torch.ones(example, 2))
    except (RuntimeError, IndexError):
        example = 12
    program = exported(function, example)
    assert graphs(program) == count
    module = program.module()
    for size in range(14):
        agrees(module, function, torch.randn(size, 2))


@pytest.mark.parametrize("size", [997, 10**6 + 1])
def test_a_branch_far_from_the_example_is_found(size):
    def function(x):
        return x[:1] + (x.shape[0] % 997 == 0 or x.shape[0] > 10**6 or 2)

    module = exported(function, 3).module()
    assert module(torch.zeros(size, 2)).tolist() == [[1, 1]]


def test_sizes_that_the_search_does_not_find_are_refused_at_the_call():
    def function(x):
        return x + 1 if x.shape[0] ** 2 % 100003 == 4321**2 % 100003 else x

    with pytest.raises(RuntimeError, match="assumes"):
        exported(function, 3).module()(torch.ones(4321, 2))


def test_random_operators_hide_no_branch():
    program = exported(lambda x: (x * 2 if x.shape[0] > 8 else x) + 0 * torch.randn_like(x), 4)
    assert program.module()(torch.ones(9, 2))[0, 0] == 2

    def draws(x):
        noise = torch.rand_like(x)
        return noise - (noise if x.shape[0] > 8 else torch.rand_like(x))

    assert graphs(exported(draws, 4)) == 2


def in_pieces(x):
    return torch.cat([each.softmax(0) for each in x.split(4)])


def row_by_row(x):
    return sum(x[row] * row for row in range(x.shape[0]))


def squeezed(x):
    return x.squeeze()


def on_data(x):
    return x if x.shape[0] < 12 or x.sum() > 0 else -x


def through_numpy(x):
    return x if x.shape[0] < 12 else torch.from_numpy(x.numpy())


@pytest.mark.parametrize("function", [in_pieces, row_by_row, squeezed, on_data, through_numpy])
def test_a_refusal_names_the_line_and_a_range_that_holds(function):
    line = function.__code__.co_firstlineno + 1
    with pytest.raises(
        ConstraintViolationError, match=f"test_exploring.py:{line} assumes"
    ) as caught:
        exported(function, 9)
    low, high = re.search(r"Dim\('n', min=(\d+)(?:, max=(\d+))?\)", str(caught.value)).groups()
    module = exported(function, 9, Dim("n", min=int(low), max=high and int(high))).module()
    for size in (int(low), int(high or 20)):
        agrees(module, function, torch.randn(size, 2))


def test_a_loop_is_kept_for_each_size_up_to_the_limit():
    program = exported(in_pieces, 9, Dim("n", min=1, max=4 * MOST_GRAPHS))
    for each in (program, program.run_decompositions()):
        assert MOST_GRAPHS - 1 <= graphs(each) <= MOST_GRAPHS
        for size in (1, 4, 5, 17, 32):
            agrees(each.module(), in_pieces, torch.randn(size, 2))


def test_an_axis_without_a_name_is_narrowed_instead():
    module = exported(in_pieces, 9, Dim.DYNAMIC).module()
    agrees(module, in_pieces, torch.randn(12, 2))
    with pytest.raises(RuntimeError, match="assumes"):
        module(torch.randn(40, 2))


def test_a_write_on_one_path_is_made_only_there():
    def function(x):
        return x.mul_(2) + 1 if x.shape[0] > 4 else x + 1

    module = exported(function, 2).module()
    for size in (3, 5):
        assert module(x := torch.ones(size, 2))[0, 0] == x[0, 0] + 1 == 2 + (size > 4)


def test_redirected_built_ins_are_put_back():
    def function(x):
        return x * len(x) * (type(x.ndim) is int)

    code = function.__code__
    assert exported(function, 2).module()(torch.ones(3, 2))[0, 0] == 3
    assert function.__code__ is code


def test_code_that_needs_a_plain_length_still_gets_one():
    module = exported(lambda x: x * {2: 5, 3: 7}[len(x)], 2, Dim("n", min=2, max=3)).module()
    assert module(torch.ones(3, 2))[0, 0] == 7


def random_program(rng):
    """A function of two matrices, whose steps branch on the rows of both."""

    def question():
        k, step = rng.randint(0, 7), rng.randint(2, 4)
        return rng.choice(
            [
                lambda m, n: m > k,
                lambda m, n: m == k,
                lambda m, n: n <= 1,
                lambda m, n: m % step == k % step,
                lambda m, n: m // step < n,
                lambda m, n: m * n > 2 * k,
                lambda m, n: m + n == k,
                lambda m, n: math.ceil(m / step) > 1,
            ]
        )

    def action():
        k = rng.randint(0, 4)
        return rng.choice(
            [
                lambda x, y: x,
                lambda x, y: x,
                lambda x, y: x[:k],
                lambda x, y: x[-k:],
                lambda x, y: x[:: k + 1],
                lambda x, y: x.flip(0),
                lambda x, y: x.cumsum(0),
                lambda x, y: x.triu(k - 3),
                lambda x, y: x * len(y),
                lambda x, y: x - x[k],
                lambda x, y: x + y[:1],
                lambda x, y: x.t().reshape(x.shape[0], 2),
                lambda x, y: torch.cat([x, y[k:]]),
                lambda x, y: F.pad(x, (0, 0, 0, max(0, k - len(x)))),
            ]
        )

    steps = [(question(), action(), action()) for _ in range(rng.randint(1, 2))]

    def function(x, y):
        for asks, then, otherwise in steps:
            x = (then if asks(x.shape[0], y.shape[0]) else otherwise)(x, y)
        return x

    return function


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_agree_with_eager_calls_at_every_size(seed):
    function = random_program(random.Random(seed))
    calls = [(torch.randn(m, 2), torch.randn(n, 2)) for m in range(10) for n in range(5)]
    for example in random.Random(seed).sample(calls, len(calls)):
        try:
            function(*example)
            break
        except (RuntimeError, IndexError):
            continue
    shapes = {0: Dim("m", max=9)}, {0: Dim("n", max=4)}
    program = export(Call(function), example, dynamic_shapes=shapes)
    runs = [program.module()]
    if seed % 3 == 0:
        file = torch.onnx.export(
            program if seed % 2 else Call(function), example, dynamic_shapes=shapes
        )
        runs.append(lambda *args: file(*args)[0])
    for run in runs:
        for args in calls:
            agrees(run, function, *args)


def test_a_size_read_as_an_integer_is_given_up_early_only_without_a_bound():
    calls = itertools.count()

    def first_piece(x):
        next(calls)
        return x.split(4)[0]

    with pytest.raises(ConstraintViolationError, match=r"Dim\('n', min=5, max=8\)"):
        exported(first_piece, 6)
    assert 2 < next(calls) < 20
    run = exported(first_piece, 6, Dim("n", max=64)).module()
    for size in (0, 3, 6, 64):
        agrees(run, first_piece, torch.randn(size, 2))


def test_local_response_norm_needs_one_graph_for_empty_inputs_too():
    model, shapes = nn.LocalResponseNorm(2), ({0: Dim("b"), 2: Dim("n")},)
    program = export(model, (torch.randn(2, 4, 5),), dynamic_shapes=shapes)
    assert graphs(program) == 1
    for shape in ((0, 4, 3), (2, 4, 0), (1, 4, 1), (3, 4, 7)):
        agrees(program.module(), model, torch.randn(shape))
