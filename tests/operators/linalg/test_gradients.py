"""Gradients that the table can't check: those for constrained inputs and for arbitrary phases."""

from types import SimpleNamespace

import numpy as np
import pytest

import opweave as torch
from opweave import linalg
from tests.operators.test_gradients import check, weighted_gradients


def definite(x):
    return x @ x.mH + torch.eye(x.shape[-2])


def without_phases(results):
    return [each.abs() for each in results]


def recombined(x):
    u, values, vh = linalg.svd(x)
    size = values.shape[-1]
    return [(u[..., :size] * values.sqrt()) @ vh[..., :size, :]]


CASES = {
    "cholesky": ((2, 3, 3), lambda x: [linalg.cholesky(definite(x))]),
    "cholesky upper": ((3, 3), lambda x: [linalg.cholesky(definite(x), upper=True)]),
    "cholesky_solve": ((3, 3), lambda x: [torch.cholesky_solve(x, x.tril())]),
    "cholesky_solve upper": ((3, 3), lambda x: [torch.cholesky_solve(x, x.triu(), True)]),
    "cholesky_inverse": ((3, 3), lambda x: [torch.cholesky_inverse(x.tril())]),
    "eigh": ((2, 3, 3), lambda x: without_phases(linalg.eigh(x + x.mH))),
    "eigvalsh": ((3, 3), lambda x: [linalg.eigvalsh(x + x.mH, "U")]),
    "eig": ((2, 3, 3), lambda x: without_phases(linalg.eig(x))),
    "svd tall": ((4, 2), recombined),
    "svd wide": ((2, 4), recombined),
    "svd square": ((2, 3, 3), lambda x: without_phases(linalg.svd(x))),
    "pinv of low rank": ((4, 2), lambda x: [linalg.pinv(x @ x[:3].mT, rtol=1e-9)]),
    "pinv hermitian": ((3, 2), lambda x: [linalg.pinv(x @ x.mH, rtol=1e-9, hermitian=True)]),
}


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_two_orders_match_finite_differences(name, is_complex):
    shape, function = CASES[name]
    real, imaginary = np.random.default_rng(3).uniform(-2, 2, (2, *shape))
    arrays = [real + 1j * imaginary if is_complex else real]
    sample = SimpleNamespace(entry=SimpleNamespace(slack=10))
    check(lambda xs: function(*xs), arrays, sample)
    check(lambda xs: weighted_gradients(function(*xs), xs, True), arrays, sample)


@pytest.mark.parametrize(
    ("matrix", "cofactors"),
    [
        ([[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        ([[0, 1], [0, 0]], [[0, 0], [-1, 0]]),
        ([[0]], [[1]]),
        (np.zeros((3, 3)), np.zeros((3, 3))),
        (np.diag([1e10, 1, 0]), np.diag([0, 0, 1e10])),
    ],
)
def test_det_of_a_singular_matrix_has_its_cofactors_as_gradient(matrix, cofactors):
    x = torch.tensor(matrix, dtype=torch.float64, requires_grad=True)
    linalg.det(x).backward()
    np.testing.assert_allclose(x.grad, cofactors, 1e-9, 1e-9)


@pytest.mark.parametrize("values", [linalg.svdvals, linalg.eigvalsh, linalg.eigvals])
def test_repeated_values_have_a_gradient(values):
    x = torch.eye(3, requires_grad=True)
    values(x).abs().sum().backward()
    np.testing.assert_allclose(x.grad, np.eye(3), atol=1e-6)


@pytest.mark.parametrize("function", [linalg.eig, linalg.eigh, linalg.svd])
def test_a_loss_that_depends_on_a_phase_is_refused(function):
    x = torch.tensor([[2, 1j], [-1j, 3]], requires_grad=True)
    with pytest.raises(RuntimeError, match="phase"):
        function(x)[-1].imag.sum().backward()


@pytest.mark.parametrize("mode", ["r", "complete"])
def test_qr_without_a_gradient_says_so(mode):
    with pytest.raises(RuntimeError, match="use mode='reduced'"):
        linalg.qr(torch.eye(3, 2, requires_grad=True), mode).R.sum().backward()
