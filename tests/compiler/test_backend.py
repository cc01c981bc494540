"""What graphs are compiled to, and that they give eager's results."""

import threading
from math import inf

import pytest

import opweave as torch
from opweave import native
from opweave.compiler.backend import compile_graph
from opweave.fx.experimental.proxy_tensor import make_fx
from opweave.nn import functional as F
from tests.compiler.graphs import assert_same, compiled, copies, kernels_of
from tests.compiler.programs import random_program
from tests.operators.harness import Sample, assert_agree, entries_where


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def test_a_hand_written_norm_is_one_kernel(target):
    found = kernels_of(rms_norm, *randn((3, 5, 70), (70,)))
    assert found == ["pow + mean + add + rsqrt + mul + mul"]


def test_a_maximum_keeps_nan():
    x = torch.tensor([[1.0, torch.nan, 2.0], [-inf, -inf, -inf], [3.0, 4.0, -1.0]])
    assert kernels_of(lambda x: x.amax(-1), x) == ["amax"]


def test_narrow_floats_are_rounded_after_each_operator():
    x = torch.randn(100).bfloat16()
    assert kernels_of(lambda x: (x + 100) - 100, x, tolerance=0) == ["add + sub"]


def test_integer_division_is_left_to_eager():
    x, run = torch.tensor([4, 0]), compiled(lambda x: 8 // (x + 1), torch.tensor([4, 0]))
    assert run(x).tolist() == [1, 8]
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        run(x - 1)


@pytest.mark.parametrize("shape", [(3, 50, 70), (1, 12, 200)])
def test_a_product_takes_its_activation_and_residual(shape):
    args = randn(shape, (130, shape[2]), (130,), (*shape[:2], 130))
    found = kernels_of(lambda x, w, b, rest: F.gelu(F.linear(x, w, b)) + rest, *args)
    assert found == ["matmul + gelu + add"]


def test_a_batched_product_takes_an_epilogue():
    args = randn((3, 20, 9), (3, 9, 30), (3, 1, 30))
    assert kernels_of(lambda a, b, c: a @ b * c, *args) == ["matmul + mul"]


def test_a_product_that_is_also_returned_is_kept():
    found = kernels_of(lambda a, b: ((c := a @ b), c.relu()), *randn((20, 9), (9, 30)))
    assert found == ["matmul", "relu"]


def test_a_convolution_takes_its_batch_norm_and_activation():
    def block(x, weight, mean, spread):
        return F.batch_norm(F.conv2d(x, weight, padding=1), mean, spread.abs()).relu_()

    found = kernels_of(block, *randn((3, 5, 9, 9), (31, 5, 3, 3), (31,), (31,)))
    assert found[-1] == "convolution + sub + mul + relu"


def test_a_convolution_of_infinity_is_as_in_eager():
    x, weight = randn((1, 32, 14, 14), (32, 32, 3, 3))
    x[0, 0, 5, 5] = inf
    assert kernels_of(lambda x, w: F.conv2d(x, w, padding=1), x, weight) == ["convolution"]


@pytest.mark.parametrize("masking", ["none", "add", "fill"])
def test_hand_written_attention_uses_the_flash_kernel(masking):
    def attend(query, key, value, hidden, bias):
        scores = query @ key.mT / 3
        if masking != "none":
            scores = scores + bias if masking == "add" else scores.masked_fill(hidden, -inf)
        return scores.softmax(-1) @ value

    hidden = torch.ones(20, 20, dtype=torch.bool).triu()  # the first query sees nothing
    bias = torch.randn(20, 20).masked_fill(hidden, -inf)
    found = kernels_of(attend, *randn(*[(2, 3, 20, 8)] * 3), hidden, bias)
    assert "attention" in found
    assert "softmax" not in found


def test_repeated_heads_are_not_copied():
    def attend(query, *shared):
        key, value = (x[:, :, None].expand(2, 2, 3, 20, 8).reshape(2, 6, 20, 8) for x in shared)
        return F.scaled_dot_product_attention(query, key, value)

    assert kernels_of(attend, *randn((2, 6, 20, 8), *[(2, 2, 20, 8)] * 2)) == ["attention"]


def test_constants_duplicates_and_dead_code_cost_nothing():
    def function(x):
        x.cumsum(0)
        return x.sin() * torch.arange(5).flip(0) + x.sin()

    assert kernels_of(function, torch.randn(5)) == ["sin + mul + add"]


def test_equal_outputs_do_not_share_memory():
    run = compiled(lambda x: (x + 1, x + 1, torch.zeros(2)), torch.ones(2))
    for each in run(torch.ones(2)):
        each.add_(10)
        assert each.max() <= 12
    assert run(torch.ones(2))[2].tolist() == [0, 0]


def test_an_index_out_of_range_raises():
    table = torch.randn(4, 3)
    run = compiled(F.embedding, torch.tensor([3, 0]), table)
    assert_same(run(torch.tensor([3, 0]), table), table[[3, 0]])
    for bad in (4, -1):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            run(torch.tensor([0, bad]), table)


def test_small_lookups_are_native_and_checked():
    def function(x, index):
        return x[index, index[:1] - 2], x.gather(-1, index.expand(2, 3, 2))

    x, index = torch.randn(2, 3, 4), torch.tensor([1, 0])
    assert kernels_of(function, x, index) == ["sub", "index", "gather"]
    for bad in (2, -1):
        with pytest.raises(IndexError):
            compiled(function, x, index)(x, torch.tensor([1, bad]))


def test_weights_that_change_take_effect():
    x, weight = randn((20, 9), (30, 9))
    run = compiled(F.linear, x, weight)
    run(x, weight)
    weight.numpy()[:] = 2
    assert_same(run(x, weight), 2 * x.sum(1, True).expand(20, 30))


def test_sizes_that_depend_on_data():
    run = compiled(lambda x: x[x > 0].sum() + x, torch.ones(3))
    assert run(torch.tensor([1.0, -1.0, 2.0])).tolist() == [4, 2, 5]
    assert "python: index" in run.kernels


def test_branches_run_between_native_steps():
    def function(x):
        y = x + 1
        return torch.cond(y.sum() > 0, lambda: y + 1, lambda: -y) + 1

    run = compiled(function, torch.ones(2))
    assert (run(torch.ones(2)).tolist(), run(-5 * torch.ones(2)).tolist()) == ([4, 4], [5, 5])
    assert "python: cond" in run.kernels


def test_new_sizes_compile_nothing():
    args = randn((3, 5, 70), (70,))
    run = compile_graph(make_fx(rms_norm, tracing_mode="symbolic")(*args), args)
    before = native.statistics()[:2]
    args = randn((4, 9, 33), (33,))
    assert_same(run(*args), rms_norm(*args))
    assert [len(traces) for traces in run._traces.values()] == [1]
    assert len(run._latest.forward.programs) == 1
    assert native.statistics()[:2] == before


def test_temporaries_share_the_arena():
    def chain(x):
        for _ in range(10):
            x = x.softmax(-1)
        return x

    assert compiled(chain, torch.ones(16, 16))._latest.forward.latest.arena_bytes == 2 * 16 * 16 * 4


def test_threads_share_a_program():
    def function(x, weight):
        return F.linear(F.linear(x, weight).relu(), weight).softmax(-1)

    weight, *inputs = randn(*[(64, 64)] * 5)
    run, results = compiled(function, weight, weight), {}

    def work(number):
        results[number] = [run(inputs[number], weight) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, x in enumerate(inputs):
        assert_same(results[number], [function(x, weight)] * 50)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, trains):
    program, inputs = random_program(seed)
    inputs[0].requires_grad_(trains)

    def observed(function):
        args = copies(inputs)
        try:
            results = function(*args)
            if losses := [each.sum() for each in results if each.requires_grad]:
                sum(losses).backward()
        except RuntimeError:
            return None
        storages = [each.untyped_storage() for each in (*results, *args)]
        return results, args, args[0].grad, [storages.index(each) for each in storages]

    if (expected := observed(program)) is not None:
        assert_same(observed(compiled(program, *copies(inputs))), expected, 1e-9)


@entries_where(lambda entry: "empty" not in entry.name)
def test_operator_table(entry):
    sample = Sample(entry, entry.calls[0], entry.dtypes[0])
    expected = sample.run(sample.tensors())
    run = compiled(lambda *operands: sample.run(operands), *sample.tensors())
    torch.manual_seed(0)  # as the fixture did before the eager call
    assert_agree(run(*sample.tensors()), expected, sample)


@pytest.mark.parametrize("length", [3, 300, 30000])
def test_a_mean_overflows_with_its_sum_at_every_size(length):
    x = torch.tensor([0, 3e38, 3e38]).repeat(2, length // 3)
    assert x.mean(1).isinf().all()
    assert kernels_of(lambda x: (x.mean(1), x.mean(), x.mean(0)), x)
