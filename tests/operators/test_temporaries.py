"""No operator's temporaries dwarf its inputs and results."""

import tracemalloc
from math import prod

import pytest

import opweave as torch
from opweave.kernels import memory
from opweave.nn import functional as F
from opweave.utils._python_dispatch import TorchDispatchMode
from tests.operators.harness import leaves


class Largest(TorchDispatchMode):
    """Notes the most elements that any operator gave in new memory."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs)
        for each in () if func.is_view else leaves(result):
            self.count = max(self.count, prod(getattr(each, "shape", ())))
        return result


def words(count):
    return torch.arange(count).view(4, -1) % 10


CALLS = {
    "cdist": (lambda x, y: torch.cdist(x, y, 1), (40, 50), (40, 50)),
    "cdist of a shared set": (torch.cdist, (40, 1, 50), (40, 50)),
    "pdist": (torch.pdist, (40, 50)),
    "multilabel_margin_loss": (lambda x: F.multilabel_margin_loss(x, words(400)), (4, 100)),
    "bags' maxima": (lambda w: F.embedding_bag(words(400), w, mode="max"), (10, 50)),
    "bags' means": (lambda w: F.embedding_bag(words(400), w, padding_idx=0), (10, 50)),
    "weighted bags": (
        lambda w, f: F.embedding_bag(words(400), w, mode="sum", per_sample_weights=f),
        (10, 50),
        (4, 100),
    ),
    "shared left factor": (torch.matmul, (1, 30, 40), (50, 40, 1)),
    "shared right factor": (torch.matmul, (3, 20, 1, 40), (3, 1, 40, 30)),
    "factor of a lower rank": (torch.matmul, (2, 30, 40), (25, 1, 40, 1)),
    "lu of a tall matrix": (lambda a: torch.linalg.lu_factor(a)[0], (100, 2)),
    "solve": (torch.linalg.solve, (30, 30), (50, 30, 1)),
    "solve_triangular": (
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
        (1, 30, 30),
        (50, 30, 1),
    ),
    "cholesky_solve": (lambda b, a: torch.cholesky_solve(b, a.tril()), (50, 30, 1), (30, 30)),
    "cosines of all pairs": (lambda x, y: F.cosine_similarity(x, y, -1), (40, 1, 50), (30, 50)),
    "products of all pairs": (
        lambda x, y: torch.linalg.vecdot(x, y, dim=0),
        (50, 1, 40),
        (50, 30, 1),
    ),
}


@pytest.mark.parametrize("case", CALLS.values(), ids=CALLS)
def test_forward_and_backward_stay_near_the_size_of_the_job(case):
    function, *shapes = case
    torch.manual_seed(0)
    inputs = [torch.rand(each, dtype=torch.float64) / 30 for each in shapes]
    for each in inputs:
        each.diagonal(0, -2, -1).add_(1)
        each.requires_grad_()
    with Largest() as largest:
        result = function(*inputs)
        gradients = torch.autograd.grad(result.square().sum(), inputs)
    assert largest.count <= 3 * max(each.numel() for each in (*inputs, result))
    steps = [torch.randn_like(each) * 1e-8 for each in inputs]
    ahead, behind = (
        function(*[x + sign * step for x, step in zip(inputs, steps, strict=True)]).square().sum()
        for sign in (1, -1)
    )
    predicted = sum((grad * step).sum() for grad, step in zip(gradients, steps, strict=True))
    assert predicted.item() == pytest.approx((ahead - behind).item() / 2, 1e-4)


def test_bilinear_takes_many_rows_in_parts():
    torch.manual_seed(0)
    inputs = [torch.randn(each).requires_grad_() for each in ((5000, 3), (5000, 30), (30, 3, 30))]
    with Largest() as largest:
        found = F.bilinear(*inputs)
        gradients = torch.autograd.grad(found.sum(), inputs)
    assert largest.count <= 1 << 20
    expected = torch.einsum("bi,bj,oij->bo", *inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    wanted = torch.autograd.grad(expected.sum(), inputs)
    torch.testing.assert_close(gradients, wanted, atol=1e-3, rtol=1e-4)


@pytest.fixture
def peak_bytes(monkeypatch):
    """Measures the second of two calls, since the first loads code."""
    monkeypatch.setattr(memory, "_LARGEST_RECYCLED", 0)  # tracemalloc can't see recycled blocks

    def measure(call):
        call()
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean"])
def test_a_few_rows_of_a_table_are_updated_without_a_copy(peak_bytes, reduce):
    table = torch.ones(1 << 14, 64, dtype=torch.bfloat16)
    index, rows = torch.ones(2, 64, dtype=torch.int64), table[:2].clone()
    assert peak_bytes(lambda: table.scatter_reduce_(0, index, rows, reduce)) < table.nbytes / 50
    assert peak_bytes(lambda: table.index_add_(0, index[:, 0], rows)) < table.nbytes / 50


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[(name, torch.uint8) for name in ("bincount", "unique", "median")],
        ("unique_consecutive", torch.uint8),
        ("count_nonzero", torch.bool),
        ("histc", torch.float16),
    ],
)
def test_narrow_elements_are_not_widened_all_at_once(peak_bytes, name, dtype):
    labels = torch.ones(1 << 20, dtype=dtype)
    assert peak_bytes(getattr(labels, name)) < 4.5 * labels.nbytes
