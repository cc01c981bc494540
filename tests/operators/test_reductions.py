"""What the operator table can't say: ties, zeros, narrow floats, and large sizes."""

import numpy as np
import pytest

import opweave as torch

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (torch.max, [1, 1, 0], [0.5, 0.5, 0]),
        (torch.max, [1, NAN, NAN], [0, 0.5, 0.5]),
        (lambda x: x.max(0).values, [1, 1, 0], [1, 0, 0]),
        (torch.median, [1, 1, 2], [0.5, 0.5, 0]),
        (torch.std, [1, 1], [0, 0]),
        (torch.norm, [0, 0], [0, 0]),
        (lambda x: x.norm(INF), [1, -1, 0], [0.5, -0.5, 0]),
        (lambda x: x.norm(0.5), [1, 0], [1, 0]),
        (torch.nansum, [1, NAN], [1, 0]),
        (lambda x: torch.cdist(x[None], x[None], 2, "use_mm_for_euclid_dist"), [1, 2], [0, 0]),
    ],
)
def test_gradients_where_there_is_no_derivative(function, values, expected):
    x = torch.tensor(values, dtype=torch.float32, requires_grad=True)
    function(x).sum().backward()
    assert x.grad.tolist() == expected


@pytest.mark.parametrize("count", [1000, 100_000])
def test_narrow_floats_are_accumulated_in_wider_ones(count):
    x = torch.tensor([300, 900], dtype=torch.float16).repeat(count)
    assert (x.mean().item(), x.std(correction=0).item()) == (600, 300)
    assert torch.ones(count, dtype=torch.bfloat16).cumsum(0)[-1].item() == pytest.approx(
        count, 0.01
    )


@pytest.mark.parametrize("count", [100, 100_000])
def test_a_large_mean_does_not_swamp_the_variance(count):
    x = (1e4 + 1e-2 * np.random.default_rng(0).standard_normal(count)).astype(np.float32)
    assert torch.from_numpy(x).var().item() == pytest.approx(x.astype(float).var(ddof=1), 1e-6)


def test_dtype_converts_the_elements_first():
    x = torch.tensor([0.5, 0.5, 1.5])
    assert x.sum(dtype=torch.int32).item() == x.cumsum(0, dtype=torch.int32)[-1].item() == 1


def test_a_variance_without_freedom_warns():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert torch.ones(1).var().isnan()


def test_an_empty_list_is_every_dimension_except_for_all_and_any():
    x = torch.tensor([[0, 2]])
    assert (x.sum(()).tolist(), x.all(()).tolist()) == (2, [[False, True]])


@pytest.mark.parametrize("dim", [0, 1, 2, (0, 2), None])
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin", "var", "norm"])
def test_large_permuted_tensors_give_contiguous_results(name, dim):
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((20, 30, 40), np.float32))
    x, options = x.permute(2, 0, 1), {} if dim is None else {"dim": dim}
    exact = x.numpy().astype(float)
    special = {"var": exact.var(dim, ddof=1), "norm": np.sqrt((exact**2).sum(dim))}
    expected = special[name] if name in special else getattr(np, name)(exact, dim)
    found = getattr(x, name)(**options)
    assert found.is_contiguous() and found.view(-1).shape == (expected.size,)
    np.testing.assert_allclose(found.view(-1).numpy(), expected.ravel(), 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("mean.dim", ((1,), True, None)),
        ("var.correction", ((0,), 2, False)),
        ("std.correction", (None, None, True)),
        *[("linalg_vector_norm.default", (p, (1,), False, None)) for p in (0, 2, 3, -INF)],
        ("isin.Tensor_Tensor", (torch.tensor([1.0, 4.0]), False, True)),
    ],
)
def test_decompositions_agree_with_kernels(name, args):
    packet, overload = name.split(".")
    op, x = getattr(getattr(torch.ops.aten, packet), overload), torch.arange(12.0).view(3, 4)
    found, expected = op.declaration.decomposed(x, *args), op.call((x, *args))
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-6, strict=True)


@pytest.mark.parametrize("name", ["amax", "argmin", "max", "aminmax"])
def test_extrema_refuse_an_output_of_another_dtype(name):
    wide = torch.empty(2, dtype=torch.float64)
    out = (wide, wide.long()) if name in ("max", "aminmax") else wide
    with pytest.raises(RuntimeError, match="expected an output of"):
        getattr(torch, name)(torch.ones(2, 2), dim=0, out=out)


def test_running_logarithms_of_complex_sums():
    torch.manual_seed(0)
    x = torch.randn(2, 7, dtype=torch.complex128) * 2
    torch.testing.assert_close(x.logcumsumexp(1).exp(), x.exp().cumsum(1))
    torch.testing.assert_close((x + 1000).logcumsumexp(1), x.logcumsumexp(1) + 1000)
    assert torch.autograd.gradgradcheck(lambda z: z.logcumsumexp(1), x.requires_grad_())
    assert torch.autograd.gradcheck(lambda z: z.logcumsumexp(1), x)
    edges = torch.tensor([-np.inf, -np.inf, 2 - 5j, np.inf, np.inf])
    assert edges.logcumsumexp(0).equal(edges)
