"""Singular, non-finite and empty matrices, and results that the table can't describe."""

import sys
from math import inf, nan

import numpy as np
import pytest

import opweave as torch
from opweave import linalg
from tests.operators.harness import leaves

ITERATIVE = ["eig", "eigvals", "eigh", "eigvalsh", "svd", "svdvals", "pinv", "matrix_rank", "cond"]
DIRECT = ["inv_ex", "cholesky_ex", "det", "slogdet", "qr", "lu_factor_ex", "ldl_factor_ex"]


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def spoiled(value):
    matrices = random(2, 5, 5) + 9 * torch.eye(5)
    matrices[1, 3, 1] = value
    return matrices


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("name", ITERATIVE)
def test_iterations_refuse_values_that_are_not_finite(name, value):
    with pytest.raises(linalg.LinAlgError, match="matrix 1 of the batch has infinite or NaN"):
        getattr(linalg, name)(spoiled(value))


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("name", [*DIRECT, "matrix_exp"])
def test_values_that_are_not_finite_spoil_only_their_own_matrix(name, value):
    function, matrices = getattr(linalg, name), spoiled(value)
    for found, alone in zip(leaves(function(matrices)), leaves(function(matrices[0])), strict=True):
        np.testing.assert_allclose(found[0], alone, atol=1e-12)


def test_the_other_triangle_is_never_read():
    lower = torch.tensor([[4, nan], [2, 5]])
    assert linalg.cholesky(lower).tolist() == [[2, 0], [1, 2]]
    assert linalg.eigvalsh(lower).sum().item() == pytest.approx(9)
    assert linalg.solve_triangular(lower, torch.tensor([[4.0], [7]]), upper=False).tolist() == [
        [1],
        [1],
    ]


def test_a_zero_on_a_triangle_divides_without_an_error():
    found = linalg.solve_triangular(torch.tensor([[0.0, 1], [0, 2]]), torch.ones(2, 1), upper=True)
    assert found.tolist() == [[inf], [0.5]]


def test_info_names_the_step_at_which_each_matrix_failed():
    matrices = torch.tensor([[[2.0, 0], [0, 4]], [[1, 2], [2, 4]], [[0, 0], [0, 1]]])
    for function in (linalg.inv_ex, linalg.cholesky_ex, linalg.lu_factor_ex):
        assert function(matrices).info.tolist() == [0, 2, 1]
        assert function(matrices).info.dtype is torch.int32
        with pytest.raises(linalg.LinAlgError, match=r"matrix 1 of the batch .* 2"):
            function(matrices, check_errors=True)
    assert linalg.inv_ex(matrices).inverse[0].tolist() == [[0.5, 0], [0, 0.25]]
    assert linalg.cond(matrices, 1).tolist() == [2, inf, inf]


@pytest.mark.parametrize("name", [*ITERATIVE, *DIRECT, "matrix_exp", "lu", "matrix_norm"])
@pytest.mark.parametrize("shape", [(2, 3, 3), (0, 3, 3), (2, 0, 0)])
def test_out_gets_the_results(name, shape):
    function, matrices = getattr(linalg, name), random(*shape) + 9 * torch.eye(shape[-1])
    expected = leaves(function(matrices))
    outs = tuple(each.new_empty(0) for each in expected)
    function(matrices, out=outs if len(outs) > 1 else outs[0])
    assert all(map(torch.equal, outs, expected))


@pytest.mark.parametrize("hermitian", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_ldl_solves_indefinite_systems(dtype, hermitian):
    half, sides = random(2, 5, 5, dtype=dtype).tril(-1), random(5, 2, dtype=dtype)
    matrices = half + (half.mH if hermitian else half.mT)
    packed, pivots = linalg.ldl_factor(matrices, hermitian=hermitian)
    assert (pivots < 0).any()
    found = linalg.ldl_solve(packed, pivots, sides, hermitian=hermitian)
    np.testing.assert_allclose(matrices @ found, sides.expand(2, 5, 2), atol=1e-10)


@pytest.mark.parametrize("pivots", [[1, 0, 3], [1, 2, 4], [1, 2, -3], [-2, 2, -2], [-4, -4, 3]])
def test_ldl_refuses_pivots_that_would_read_outside_the_matrix(pivots):
    with pytest.raises(RuntimeError, match="pivots must be"):
        linalg.ldl_solve(torch.eye(3), torch.tensor(pivots), torch.ones(3, 1))


def test_lstsq_gives_residuals_only_at_full_rank():
    sides = torch.tensor([1.0, 2, 6])
    full = linalg.lstsq(torch.ones(3, 1), sides, driver="gelsd")
    np.testing.assert_allclose(torch.cat([x.flatten() for x in full]), [3, 14, 1, 3**0.5], 1e-6)
    deficient = linalg.lstsq(torch.ones(3, 2), sides, driver="gelsd")
    np.testing.assert_allclose(deficient.solution, [1.5, 1.5], 1e-6)
    assert (deficient.rank.item(), deficient.residuals.numel()) == (1, 0)


@pytest.mark.parametrize("shape", [(2, 9, 6), (6, 9)])
def test_low_rank_decompositions_recover_a_matrix_of_low_rank(shape):
    matrix = random(*shape[:-1], 2) @ random(2, shape[-1])
    for function, target in (
        (torch.svd_lowrank, matrix),
        (torch.pca_lowrank, matrix - matrix.mean(-2, True)),
    ):
        u, values, v = function(matrix, 3)
        np.testing.assert_allclose(u * values.unsqueeze(-2) @ v.mT, target, atol=1e-10)


def test_only_lu_and_ldl_need_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.linalg", None)
    matrix = torch.tensor([[2.0, 1], [1, 2]], requires_grad=True)
    (linalg.cholesky(matrix).sum() + linalg.det(matrix) + linalg.inv(matrix).sum()).backward()
    for function in (linalg.lu, linalg.ldl_factor):
        with pytest.raises(ModuleNotFoundError, match="pip install scipy"):
            function(matrix)


@pytest.mark.parametrize("upper", [False, True])
def test_a_large_triangle_is_solved_in_blocks(upper):
    rng = np.random.default_rng(0)
    matrix, sides = rng.random((101, 101)) + 9 * np.eye(101), rng.random((2, 101, 3))
    found = linalg.solve_triangular(torch.tensor(matrix), torch.tensor(sides), upper=upper)
    np.testing.assert_allclose((np.triu if upper else np.tril)(matrix) @ found.numpy(), sides)


def test_empty_matrices_take_no_time_however_many_or_wide():
    many, wide = torch.empty(2**40, 0, 0), torch.empty(0, 2**40)
    assert torch.linalg.svdvals(wide).shape == (0,)
    assert torch.linalg.eigh(many).eigenvectors.shape == many.shape
    assert torch.linalg.solve(torch.eye(2), torch.empty(2**40, 2, 0)).shape == (2**40, 2, 0)
    assert torch.linalg.svd(torch.empty(2, 3, 0)).U.equal(torch.eye(3).expand(2, 3, 3))
