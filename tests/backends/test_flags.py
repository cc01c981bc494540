import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opweave as torch
from opweave import backends
from opweave.core import flags
from opweave.nn import functional as F

INEXACT = 1 + 2**-10  # bfloat16 rounds it to 1


@pytest.fixture(autouse=True)
def restore_flags():
    touched = [*flags.PRECISIONS.values(), flags.tuned_kernels, flags.deterministic]
    before = [flag.shared for flag in touched]
    yield
    for flag, value in zip(touched, before, strict=True):
        flag.shared = value
    flags.forget_routes()


def square():
    x = torch.tensor([[INEXACT]])
    return (x @ x).item()


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    ("product", "expected"),
    [
        (lambda x: x.mm(x), 1),
        (lambda x: x[None].bmm(x[None]), 1),
        (lambda x: x[None, None] @ x[None], 1),
        (lambda x: F.linear(x, x, x[0]), 1 + INEXACT),
        (lambda x: x.addmm(x, x, alpha=2), 2 + INEXACT),
        (lambda x: F.conv1d(x, x[None], x[0]), 1 + INEXACT),
        (lambda x: x.double() @ x.double(), INEXACT**2),
    ],
)
def test_bf16_rounds_float32_factors_only(product, expected):
    with backends.flags(fp32_precision="bf16"):
        assert product(torch.tensor([[INEXACT]])).item() == expected


def test_assignment_reaches_cached_routes_and_other_threads():
    assert square() == INEXACT**2
    backends.mkldnn.matmul.fp32_precision = "bf16"
    assert square() == in_another_thread(square) == 1
    backends.mkldnn.matmul.fp32_precision = "none"
    assert square() == INEXACT**2


def test_a_context_stays_in_its_thread():
    with backends.flags(fp32_precision="bf16"):
        assert (square(), in_another_thread(square)) == (1, INEXACT**2)
        assert in_another_thread(lambda: backends.fp32_precision) == "none"
        with backends.flags(fp32_precision="ieee"):
            assert square() == INEXACT**2
        assert square() == 1
    assert square() == INEXACT**2


def test_leaving_a_context_keeps_what_another_thread_assigned():
    with backends.flags(fp32_precision="ieee"):
        thread = threading.Thread(target=backends.set_flags, args=("bf16",))
        thread.start()
        thread.join()
        assert square() == INEXACT**2
    assert square() == 1


def test_reference_kernels_sum_in_float64():
    left, right = torch.tensor([[2.0**30, 1, -(2.0**30)]]), torch.ones(3, 1)
    backends.mkldnn.enabled = False
    assert (left @ right).item() == F.linear(left, right.T).item() == 1


def test_reference_kernels_agree_with_tuned_ones():
    def run():
        y = F.layer_norm(F.linear(x, weight), (8,))
        loss = F.scaled_dot_product_attention(y, y, y, is_causal=True).log_softmax(-1).mean()
        return loss, torch.autograd.grad(loss, weight)

    x, weight = torch.randn(2, 2, 5, 8), torch.randn(8, 8, requires_grad=True)
    with backends.mkldnn.flags(enabled=False):
        reference = run()
    torch.testing.assert_close(run(), reference)


def test_precision_is_inherited():
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    assert (cudnn.conv.fp32_precision, cudnn.allow_tf32) == ("tf32", True)
    mkldnn.fp32_precision = "bf16"
    assert (backends.fp32_precision, mkldnn.conv.fp32_precision) == ("none", "bf16")
    backends.fp32_precision = "ieee"
    assert (cudnn.conv.fp32_precision, cudnn.allow_tf32) == ("ieee", False)
    backends.fp32_precision = "bf16"
    assert cudnn.fp32_precision == "none"
    with pytest.raises(RuntimeError, match="bf16"):
        cudnn.conv.fp32_precision = "bf16"


@pytest.mark.parametrize("name", ["highest", "high", "medium"])
def test_matmul_precision_round_trips(name):
    torch.set_float32_matmul_precision(name)
    assert torch.get_float32_matmul_precision() == name
    assert backends.cuda.matmul.allow_tf32 is (name != "highest")
    assert square() == INEXACT**2


def test_frozen_flags_change_only_in_contexts():
    with getattr(backends, "__allow_nonbracketed_mutation")():
        backends.disable_global_flags()
        with pytest.raises(RuntimeError, match="cudnn"):
            backends.cudnn.benchmark = True
        with backends.cudnn.flags(benchmark=True):
            assert backends.cudnn.benchmark and backends.flags_frozen()
    assert not backends.flags_frozen() and not backends.cudnn.benchmark


def test_a_bad_value_changes_nothing():
    with pytest.raises(RuntimeError, match="fast"):
        backends.mkldnn.set_flags(False, _fp32_precision="fast")
    with pytest.raises(RuntimeError, match="bool"), backends.mkldnn.flags(enabled="no"):
        raise AssertionError("entered")
    assert backends.mkldnn.enabled is True


def test_deterministic_mode_fills_empty_tensors():
    torch.set_deterministic_debug_mode("error")
    assert torch.are_deterministic_algorithms_enabled()
    assert torch.get_deterministic_debug_mode() == 2
    assert np.isnan(torch.empty(3).numpy()).all()
    assert torch.empty(1, dtype=torch.int8).item() == 127


def test_the_quantized_engine_takes_known_names_only():
    before = backends.quantized.engine
    backends.quantized.engine = "qnnpack"
    with pytest.raises(RuntimeError, match="tensorrt"):
        backends.quantized.engine = "tensorrt"
    assert backends.quantized.engine == "qnnpack"
    backends.quantized.engine = before


def test_cuda_reads_an_inherited_bf16_as_none():
    with backends.flags(fp32_precision="bf16"):
        assert backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "none"


def test_switches_of_gpu_languages_can_be_read_back():
    native = backends.python_native
    assert (native.available_dsls, native.triton.available) == ([], False)
    with native.triton.disabled(), native.operations_disabled("mm"):
        assert native.is_dsl_disabled("triton") and native.is_operation_disabled("mm")
        assert native.cutedsl.enabled
    assert native.triton.enabled and not native.is_operation_disabled("mm")
