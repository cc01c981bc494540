"""Conjugate and negative views."""

import copy
import io
import pickle

import numpy as np
import pytest

import opweave as torch
from opweave.autograd import forward_ad, gradcheck, gradgradcheck
from opweave.fx.experimental.proxy_tensor import make_fx
from opweave.utils.data import DataLoader
from tests.operators.harness import assert_agree, contiguous, entries_where, leaves, samples

VALUES = np.array([[1 + 2j, 3 - 4j], [5 + 6j, -7 + 8j]])
# Each with the same values in NumPy.
VIEWS = {
    "conj": (lambda z: z.conj(), np.conj),
    "mH": (lambda z: z.mH, lambda a: a.conj().T),
    "H[0]": (lambda z: z.H[0], lambda a: a.conj().T[0]),
    "adjoint.diagonal": (lambda z: z.adjoint().diagonal(), lambda a: a.conj().diagonal()),
    "imag": (lambda z: z.conj().imag, lambda a: -a.imag),
    "real": (lambda z: z.conj().real, np.real),
    "imag.t": (lambda z: z.mH.imag.t()[1:], lambda a: -a.imag[1:]),
    "twice": (lambda z: z.conj().view(4).conj(), np.ravel),
    "split": (lambda z: z.conj().unbind()[1], lambda a: a[1].conj()),
    "t_": (lambda z: z.conj().t_(), lambda a: a.conj().T),
    "both": (lambda z: torch._neg_view(z.conj()), lambda a: -a.conj()),
}
WRITES = {
    "mul_": lambda v: v.mul_(3).add_(1),
    "itself": lambda v: v.mul_(v.clone()),
    "copy_": lambda v: v.copy_(v.flip(0) * 2),
    "index": lambda v: v.__setitem__(0, 9),
    "index list": lambda v: v.__setitem__([0], v[[-1]] * 2),
    "foreach": lambda v: torch._foreach_mul_([v], 2),
}


def fresh():
    return torch.tensor(VALUES)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_writes_pass_both_ways(name, mode):
    view, mirror = VIEWS[name]
    for write in (*WRITES.values(), lambda v: torch.exp(v, out=v)):
        with mode():
            shown, expected = view(base := fresh()), torch.tensor(mirror(VALUES).copy())
            write(shown), write(expected)
            np.testing.assert_allclose(mirror(base.numpy()), expected.numpy())
            base.mul_(1j)
            assert shown.tolist() == mirror(base.numpy()).tolist()


def scaled_through(view):
    def function(z):
        z = z * 1
        shown, earlier = view(z), z.mH
        shown.mul_(shown.clone() + 2)
        return z * z, earlier * 3j, view(z) * 2

    return function


@pytest.mark.parametrize("name", [each for each in VIEWS if each != "t_"])  # which is a write
def test_gradients_follow_a_write(name):
    function, z = scaled_through(VIEWS[name][0]), fresh().requires_grad_()
    assert gradcheck(function, (z,)) and gradgradcheck(function, (z,))
    tangent, step = fresh().flip(0), 1e-6
    with torch.no_grad():
        ahead, behind = function(z + step * tangent), function(z - step * tangent)
    with forward_ad.dual_level():
        duals = function(forward_ad.make_dual(fresh(), tangent))
        pushed = [forward_ad.unpack_dual(each).tangent for each in duals]
    slopes = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    torch.testing.assert_close(pushed, slopes, rtol=1e-5, atol=1e-5)
    found = torch.func.jvp(function, (fresh(),), (tangent,))[1]
    torch.testing.assert_close(list(found), slopes, rtol=1e-5, atol=1e-5)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


TRANSFORMS = {
    "compile": torch.compile,
    "functionalize": torch.func.functionalize,
    "vmap": lambda f: lambda z: [each[0] for each in torch.vmap(f)(z[None])],
    "export": lambda f: lambda z: torch.export.export(Calls(f), (z,)).module()(z),
    "make_fx": lambda f: lambda z: make_fx(f)(z)(z),
}


@pytest.mark.parametrize("name", ["mH", "imag.t", "both"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_agree_with_eager(name, transform):
    function = scaled_through(VIEWS[name][0])
    for z in (fresh(), fresh().conj()):
        torch.testing.assert_close(list(TRANSFORMS[transform](function)(z)), list(function(z)))


@pytest.mark.parametrize("name", ["mH", "imag"])
def test_a_compiled_function_returns_and_saves_views(name):
    view, mirror = VIEWS[name]
    shown, own = torch.compile(lambda z: (view(z), view(z * 2)))(base := fresh())
    assert own.tolist() == mirror(2 * VALUES).tolist()
    base.add_(1j)
    assert shown.tolist() == mirror(VALUES + 1j).tolist()

    def gradient(function):
        z = fresh().requires_grad_()
        result = function(z)
        return torch.autograd.grad(result, z, fresh().conj())

    def product(z):
        return view(z * z) * z

    torch.testing.assert_close(gradient(torch.compile(product)), gradient(product))


@pytest.mark.parametrize("name", ["mH", "imag"])
def test_onnx_has_the_values_that_are_shown(name):
    pytest.importorskip("onnxruntime")
    view, constant = VIEWS[name][0], fresh().cfloat().conj()
    model, z = Calls(lambda z: (view(z) * constant).imag).eval(), fresh().cfloat()
    program = torch.onnx.export(model, (z,))
    for given in (z, z.conj()):
        torch.testing.assert_close(program(given)[0], model(given))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("name", ["mH", "imag", "both"])
def test_readers_get_the_values_that_are_shown(name):
    view, mirror = VIEWS[name]
    shown, expected = view(base := fresh()), mirror(VALUES)
    plain = torch.tensor(expected.copy())
    assert (repr(shown), f"{shown[0, 0]:.1f}") == (repr(plain), f"{plain[0, 0]:.1f}")
    loaded = next(iter(DataLoader([shown], batch_size=None, num_workers=1)))
    for found in (
        *(shown.numpy(force=True), shown.resolve_conj().resolve_neg().numpy(), loaded),
        *(torch.tensor([*shown]), pickle.loads(pickle.dumps(shown)), shown.data),
        torch.empty(0, dtype=shown.dtype).set_(shown),
    ):
        assert found.tolist() == expected.tolist()
    for duplicate in (saved_and_loaded, copy.deepcopy):
        twin, twin_base = duplicate([shown, base])
        twin_base.mul_(2)
        assert twin.tolist() == (2 * expected).tolist()
    for refused in (shown.numpy, shown.__dlpack__, lambda: shown.view(torch.uint8)):
        with pytest.raises((RuntimeError, BufferError), match="resolve_"):
            refused()


def test_the_bits_are_reported_and_survive_a_move():
    base = fresh()
    views = base, base.conj(), base.conj().imag, base.conj().real, base.conj().conj()
    assert [x.is_conj() + 2 * x.is_neg() for x in views] == [0, 1, 2, 0, 0]
    assert views[1].data_ptr() == base.data_ptr() and base.resolve_conj() is base
    base.resize_(100).fill_(1j)
    assert views[2].tolist() == [[-1, -1]] * 2
    assert torch.mul(fresh(), 2, out=torch.empty(0, dtype=base.dtype).conj()).equal(fresh() * 2)


def test_as_strided_scatter_counts_in_the_storage():
    shown, values = torch.arange(6).mul(1j).conj()[2:], torch.zeros(1, dtype=torch.cfloat)
    assert shown.as_strided_scatter(values, (1,), (1,), 3).tolist() == [-2j, 0, -4j, -5j]


def conjugated(array):
    return (
        contiguous(np.asarray(array.conj())).conj()
        if array.dtype.kind == "c"
        else contiguous(array)
    )


@entries_where(lambda entry: torch.complex64 in entry.dtypes or torch.complex128 in entry.dtypes)
def test_operators_take_conjugates_and_make_none_unasked(entry):
    dtype = next(each for each in entry.dtypes if each.is_complex)
    for sample in samples(entry, [dtype])[:3]:
        expected = sample.run(sample.tensors())
        results = [each for each in leaves(expected) if isinstance(each, torch.Tensor)]
        assert entry.aliases or not any(each.is_conj() or each.is_neg() for each in results)
        try:
            assert_agree(sample.run(sample.tensors(conjugated)), expected, sample)
        except RuntimeError as error:
            assert "resolve_conj" in str(error) and "view" in str(entry)
