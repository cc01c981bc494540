import numpy as np

import opweave as torch
from tests.operators.table import EVERYTHING, FLOATS, Entry, T, always, call
from tests.operators.table.views import refused


def factory(name, reference, calls, errors=(), dtype=torch.float32):
    return Entry(name, reference, calls, (dtype,), errors=list(errors))


def indices(reference):
    return lambda row, col, offset=0: np.stack(reference(row, offset, col))


def window(symmetric):
    def reference(length, periodic=True, *parameters):
        return symmetric(length + (periodic and length > 1), *parameters)[:length]

    return reference


CORNERS = [call(row, col, k) for row, col in ((3, 5), (4, 2), (0, 2)) for k in range(-6, 7)]
LENGTHS = [call(0), call(1), call(2), call(8), call(7, False)]

ENTRIES = [
    factory("zeros", np.zeros, [call((2, 3)), call(())], refused(call((-1,)), call((2**62, 4)))),
    factory("ones", np.ones, [call(3), call((0, 2))]),
    factory("full", np.full, [call((2,), 1.5)], refused(call((2,), 300, dtype=torch.uint8))),
    factory("scalar_tensor", np.array, [call(2)]),
    factory("eye", np.eye, [call(3), call(2, 4), call(3, 1), call(0)], refused(call(-1))),
    Entry("zeros_like", np.zeros_like, [call(T(2, 3))], EVERYTHING),
    Entry("ones_like", np.ones_like, [call(T(2, 3))], EVERYTHING),
    Entry("full_like", np.full_like, [call(T(2, 3), 1)], EVERYTHING),
    Entry("fill", np.full_like, [call(T(2, 3), 2)]),
    Entry("Tensor.new_zeros", lambda x, size: np.zeros(size), [call(T(2), (3, 1))], EVERYTHING),
    Entry("Tensor.new_ones", lambda x, size: np.ones(size), [call(T(2), 3)]),
    Entry("Tensor.new_full", lambda x, size, v: np.full(size, v), [call(T(2), (3,), 2)]),
    Entry("clone", np.copy, [call(T(2, 3)), call(T()), call(T(100, 90))], EVERYTHING),
    Entry("Tensor.contiguous", np.copy, [call(T(2, 3))], aliases=True),
    Entry("Tensor.double", np.copy, [call(T(2, 3))], FLOATS, always(torch.float64), aliases=True),
    factory(
        "arange",
        np.arange,
        [call(5), call(0), call(-2, 3), call(1, 8, 3), call(7, 0, -2), call(2**60, 2**60 + 2)],
        refused(call(0, 3, 0), call(3, 0), call(0, 3, -1), call(np.inf), call(1e30), call(2**61)),
        torch.int64,
    ),
    factory("arange", np.arange, [call(2.5), call(0, 1, 0.3), call(1, -1, -0.25)]),
    factory(
        "range",
        lambda a, b, step=1: np.arange(a, b + step / 2, step),
        [call(1, 4), call(1, 2, 0.5)],
    ),
    factory(
        "linspace",
        np.linspace,
        [call(0, 1, 5), call(2.5, -1, 4), call(1, 2, 1), call(1, 2, 0), call(T(), T(), 3)],
        refused(call(0, 1, -1), call(T(2), 1, 3), call(1j, 1, 3, dtype=torch.float32)),
    ),
    factory("linspace", np.linspace, [call(1j, 2, 3)], dtype=torch.complex64),
    factory(
        "logspace",
        lambda start, end, steps, base=10: np.logspace(start, end, steps, base=base),
        [call(-1, 2, 4), call(0, T(), 3, 2)],
    ),
    factory("tril_indices", indices(np.tril_indices), CORNERS, refused(call(-1, 2)), torch.int64),
    factory("triu_indices", indices(np.triu_indices), CORNERS, dtype=torch.int64),
    factory(
        "hann_window", window(np.hanning), LENGTHS, refused(call(-1), call(2, dtype=torch.int64))
    ),
    factory("hamming_window", window(np.hamming), LENGTHS),
    factory("hamming_window", window(lambda n, *_: np.hanning(n)), [call(5, True, 0.5, 0.5)]),
    factory("bartlett_window", window(np.bartlett), LENGTHS),
    factory("blackman_window", window(np.blackman), LENGTHS),
    factory(
        "kaiser_window",
        window(lambda n, beta=12: np.kaiser(n, beta)),
        [*LENGTHS, call(5, False, 3)],
    ),
]
