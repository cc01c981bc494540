import functools

import numpy as np
import scipy.linalg

import opweave as torch
from tests.operators.table import COMPLEX, REALS, Entry, T, call

REAL = (torch.float32, torch.float64)
SQUARE = [call(T(3, 3)), call(T(2, 4, 4)), call(T(1, 1))]
EMPTY = [call(T(0, 2, 2)), call(T(2, 0, 0))]
OBLONG = [call(T(4, 2)), call(T(2, 3, 5)), call(T(3, 3))]
NOT_MATRICES = [
    (RuntimeError, call(T(3))),
    (RuntimeError, call(T(2, 2, dtype=torch.int64))),
    (RuntimeError, call(T(2, 2, dtype=torch.float16))),
]
NOT_SQUARE = [*NOT_MATRICES, (RuntimeError, call(T(2, 3)))]
SINGULAR = T(values=[[1, 2], [2, 4]])
DEFINITE = T(values=[[[4, 2, 1], [2, 5, 3], [1, 3, 6]], [[9, 1, 2], [1, 2, 0], [2, 0, 3]]])
FACTOR = T(2, 3, 3, low=1, grad=False)


def entry(name, reference, calls, dtypes=REAL + COMPLEX, slack=20, **options):
    return Entry(name, reference, calls, dtypes, slack=slack, **options)


def real_part(dtype):
    return dtype.to_real()


def adjoint(x):
    return x.conj().mT


def each_matrix(function, *arrays):
    """`function` on each item of a batch of one dimension, or on the only one."""
    if arrays[0].ndim == 2:
        return function(*arrays)
    results = [function(*items) for items in zip(*arrays, strict=True)]
    if isinstance(results[0], tuple):
        return tuple(map(np.stack, zip(*results, strict=True)))
    return np.stack(results)


def solve(a, b, left=True):
    if b.shape == a.shape[:-1]:
        return np.linalg.solve(a, b[..., None])[..., 0]
    return np.linalg.solve(a, b) if left else b @ np.linalg.inv(a)


def solve_triangular(a, b, upper, left=True, unitriangular=False):
    strict = np.triu(a, 1) if upper else np.tril(a, -1)
    inverse = np.linalg.inv(strict + np.eye(a.shape[-1]) * (1 if unitriangular else a))
    return inverse @ b if left else b @ inverse


def triangular_solve(b, a, upper=True, transpose=False):
    found = solve_triangular(a.mT if transpose else a, b, upper != transpose)
    return found, np.broadcast_to(a, (*found.shape[:-2], *a.shape[-2:]))


def from_factor(factor, upper=False):
    lower = np.tril(adjoint(factor) if upper else factor)
    return lower @ adjoint(lower)


def lu_factor(a):
    packed, pivots = each_matrix(scipy.linalg.lu_factor, a)
    return packed, pivots + 1


def lu_unpack(packed, pivots):
    rows, size = packed.shape[0], len(pivots)
    swaps = np.eye(rows)
    for row, other in enumerate(pivots - 1):
        swaps[:, [row, other]] = swaps[:, [other, row]]
    return swaps, np.tril(packed[:, :size], -1) + np.eye(rows, size), np.triu(packed[:size])


def lu_solve(packed, pivots, b, left=True, adjoint=False):
    a = functools.reduce(np.matmul, lu_unpack(packed, pivots))
    return solve(a.conj().T if adjoint else a, b, left)


def pivots(*values):
    return T(values=values, dtype=torch.int32)


def reflections(packed, scales):
    q = np.eye(len(packed))
    for vector, scale in zip((np.tril(packed, -1) + np.eye(*packed.shape)).T, scales, strict=False):
        q = q - scale * np.outer(q @ vector, vector.conj())
    return q


def householder_product(packed, scales):
    return each_matrix(reflections, packed, scales)[..., : packed.shape[-1]]


def ormqr(packed, scales, other, left=True, transpose=False):
    q = each_matrix(reflections, packed, scales)
    q = adjoint(q) if transpose else q
    return q @ other if left else other @ q


def svd(a):
    u, values, vh = np.linalg.svd(a, False)
    return u, values, adjoint(vh)


def lstsq(a, b, driver):
    solution, residuals, rank, _ = np.linalg.lstsq(a, b)
    if driver == "gels":
        return solution, residuals, np.empty(0), np.empty(0)
    return solution, np.empty(0), rank, np.empty(0)


def norm(x, ord=None, dim=None, keepdim=False):
    return np.linalg.norm(x, ord, dim, keepdim)


SYSTEMS = [
    call(T(3, 3), T(3, 2)),
    call(T(2, 3, 3), T(3)),
    call(T(2, 3, 3), T(2, 3)),
    call(T(3, 3), T(2, 1, 3, 2)),
    call(T(2, 1, 3, 3), T(4, 3, 3)),
    call(T(3, 3), T(2, 4, 3), left=False),
    call(T(0, 0), T(0, 2)),
]
REFLECTORS = [call(T(4, 3), T(3, low=0, high=1)), call(T(2, 4, 3), T(2, 2, low=0, high=1))]
ORDERS = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
POWERS = [call(T(2, 3, 3), n) for n in (0, 1, 2, 5, -1, -3)]

ENTRIES = [
    entry(
        "linalg.solve",
        solve,
        SYSTEMS,
        errors=[
            (torch.linalg.LinAlgError, call(SINGULAR, T(2))),
            (RuntimeError, call(T(3, 3), T(2, 2))),
            (RuntimeError, call(T(3, 3), T(3), left=False)),
            (RuntimeError, call(T(3, 3), T(3, dtype=torch.float64))),
        ],
    ),
    entry(
        "linalg.solve_ex",
        lambda a, b, **options: (solve(a, b, **options), np.zeros(a.shape[:-2])),
        SYSTEMS,
        orders=1,
    ),
    *[
        entry(
            name,
            np.linalg.inv,
            SQUARE + EMPTY,
            errors=[*NOT_SQUARE, (torch.linalg.LinAlgError, call(SINGULAR))],
        )
        for name in ("linalg.inv", "inverse")
    ],
    entry("linalg.inv_ex", lambda a: (np.linalg.inv(a), np.zeros(a.shape[:-2])), SQUARE),
    entry("linalg.tensorinv", np.linalg.tensorinv, [call(T(2, 2, 4)), call(T(4, 2, 2), 1)]),
    entry(
        "linalg.tensorsolve",
        np.linalg.tensorsolve,
        [call(T(2, 2, 4), T(2, 2)), call(T(2, 4, 2), T(4), (0, 2))],
        errors=[(RuntimeError, call(T(2, 3, 4), T(2, 3)))],
    ),
    entry(
        "linalg.solve_triangular",
        solve_triangular,
        [
            call(T(3, 3, low=1), T(2, 3, 2), upper=True),
            call(T(2, 3, 3, low=1), T(3, 1), upper=False, unitriangular=True),
            call(T(2, 3, 3, low=1), T(2, 2, 3), upper=True, left=False),
            call(T(3, 3, low=1), T(2, 3), upper=False, left=False),
            call(T(0, 0), T(0, 2), upper=True),
            call(T(3, 3, low=1), T(3, 2, dtype=torch.float64), upper=True),
        ],
        errors=[(RuntimeError, call(T(3, 3), T(3), upper=True))],
    ),
    entry(
        "triangular_solve",
        triangular_solve,
        [call(T(2, 3, 2), T(3, 3, low=1)), call(T(3, 2), T(3, 3, low=1), False, True)],
    ),
    # Gradients for symmetric matrices and their factors are checked in linalg/test_gradients.py.
    *[
        entry(
            name,
            np.linalg.cholesky,
            [call(DEFINITE), call(DEFINITE, upper=True), *EMPTY],
            errors=[*NOT_SQUARE, (torch.linalg.LinAlgError, call(SINGULAR))],
            orders=0,
        )
        for name in ("linalg.cholesky", "cholesky")
    ],
    entry(
        "cholesky_solve",
        lambda b, factor, upper=False: np.linalg.solve(from_factor(factor, upper), b),
        [call(T(3, 2), FACTOR), call(T(2, 3, 1), FACTOR, True)],
    ),
    entry(
        "cholesky_inverse",
        lambda factor, upper=False: np.linalg.inv(from_factor(factor, upper)),
        [call(FACTOR), call(FACTOR, True)],
        errors=[(RuntimeError, call(T(values=[[1, 0], [1, 0]])))],
    ),
    *[entry(x, np.linalg.det, SQUARE + EMPTY, errors=NOT_SQUARE) for x in ("linalg.det", "det")],
    *[entry(name, np.linalg.slogdet, SQUARE + EMPTY) for name in ("linalg.slogdet", "slogdet")],
    entry("logdet", lambda a: np.log(np.linalg.det(a)), [call(DEFINITE)]),
    *[entry(x, lu_factor, OBLONG, errors=NOT_MATRICES) for x in ("linalg.lu_factor", "lu")],
    entry("linalg.lu", scipy.linalg.lu, OBLONG),
    entry(
        "lu_unpack",
        lu_unpack,
        [call(T(4, 3), pivots(3, 4, 4)), call(T(2, 3), pivots(2, 2))],
        errors=[(RuntimeError, call(T(2, 2), pivots(*bad))) for bad in ((0, 1), (1, 3), (1,))],
    ),
    entry(
        "linalg.lu_solve",
        lu_solve,
        [
            call(T(3, 3, low=1), pivots(2, 3, 3), T(2, 3, 3), left=left, adjoint=adjoint)
            for left in (True, False)
            for adjoint in (True, False)
        ],
    ),
    entry(
        "lu_solve",
        lambda b, packed, pivots: lu_solve(packed, pivots, b),
        [call(T(3, 2), T(3, 3, low=1), pivots(2, 3, 3))],
    ),
    entry(
        "linalg.qr",
        np.linalg.qr,
        [*OBLONG, *EMPTY, call(T(2, 3), "complete")],
        errors=[*NOT_MATRICES, (RuntimeError, call(T(2, 2), "raw"))],
    ),
    entry("qr", lambda a, some: np.linalg.qr(a, "complete"), [call(T(4, 2), False)], orders=0),
    entry(
        "geqrf",
        lambda a: each_matrix(lambda x: scipy.linalg.qr(x, mode="raw")[0], a),
        OBLONG,
        orders=0,
    ),
    *[
        entry(name, householder_product, REFLECTORS, errors=[(RuntimeError, call(T(2, 3), T(2)))])
        for name in ("linalg.householder_product", "orgqr")
    ],
    entry(
        "ormqr",
        ormqr,
        [
            call(T(2, 3, 2), T(2, 2, low=0, high=1), T(2, 3, 3), left, transpose)
            for left in (True, False)
            for transpose in (True, False)
        ],
        errors=[(RuntimeError, call(T(3, 2), T(2), T(2, 2)))],
    ),
    *[
        entry(
            f"linalg.{name}",
            getattr(np.linalg, name),
            [*SQUARE, *EMPTY, call(T(3, 3), "U")],
            result=real_part,
            errors=[*NOT_SQUARE, (RuntimeError, call(T(2, 2), "X"))],
            orders=0,
        )
        for name in ("eigh", "eigvalsh")
    ],
    *[
        entry(name, function, SQUARE + EMPTY, result=torch.dtype.to_complex, orders=orders)
        for name, function, orders in (
            ("linalg.eig", np.linalg.eig, 0),
            ("linalg.eigvals", np.linalg.eigvals, 2),
        )
    ],
    entry("linalg.svd", np.linalg.svd, [*OBLONG, *EMPTY, call(T(3, 0))], orders=0),
    entry("svd", svd, OBLONG, REAL, errors=NOT_MATRICES),
    entry("linalg.svdvals", np.linalg.svdvals, OBLONG + EMPTY, result=real_part),
    entry(
        "linalg.pinv",
        np.linalg.pinv,
        [*OBLONG, *EMPTY, call(T(3, 2), 1e-5), call(T(2, 3), rtol=1e-5)],
        errors=NOT_MATRICES,
    ),
    entry(
        "linalg.pinv",
        np.linalg.pinv,
        [call(SINGULAR, rtol=1e-5), call(DEFINITE, rtol=0.3, hermitian=True)],
        orders=0,
    ),
    entry("pinverse", np.linalg.pinv, OBLONG),
    entry(
        "linalg.matrix_rank",
        lambda a, tol=None, atol=None, **options: np.linalg.matrix_rank(a, atol or tol, **options),
        [
            *OBLONG,
            call(SINGULAR),
            call(DEFINITE, 2.5),
            call(DEFINITE, atol=2.5, hermitian=True),
            call(DEFINITE, rtol=T(values=[0.1, 0.5], dtype=torch.float32)),
        ],
        result=lambda _: torch.int64,
    ),
    entry(
        "linalg.lstsq",
        lstsq,
        [
            call(T(4, 2), T(4, 3), driver="gels"),
            call(T(4, 2), T(4), driver=None),
            call(T(2, 4), T(2, 1), driver="gelsy"),
        ],
        errors=[
            (RuntimeError, call(T(4, 2), T(3))),
            (RuntimeError, call(T(2, 2), T(2), driver="")),
        ],
    ),
    entry(
        "linalg.matrix_norm",
        lambda x, ord="fro", dim=(-2, -1), keepdim=False: norm(x, ord, dim, keepdim),
        [call(T(2, 3)), *[call(T(3, 2, 4), order, (2, 0), True) for order in ORDERS]],
        result=real_part,
        errors=[
            (RuntimeError, each)
            for each in (call(T(3)), call(T(2, 2), 3), call(T(2, 2), 1, (0, 0)))
        ],
    ),
    entry(
        "linalg.norm",
        norm,
        [
            call(T(2, 3, 2)),
            call(T(4), 3),
            call(T(2, 3), 1, 0, True),
            call(T(2, 3), "nuc"),
            call(T(2, 3), -1),
        ],
        result=real_part,
        errors=[(RuntimeError, call(T(2, 2, 2), 2)), (RuntimeError, call(T(2), "fro"))],
    ),
    entry("norm", norm, [call(T(2, 3), "nuc"), call(T(2, 3, 2), "nuc", (0, 1))], result=real_part),
    entry(
        "linalg.cond",
        lambda a, p=None: np.linalg.cond(a, p).real,
        [call(T(2, 3)), *[call(T(2, 3, 3), order) for order in ORDERS]],
        result=real_part,
    ),
    *[entry(x, np.linalg.matrix_power, POWERS) for x in ("linalg.matrix_power", "matrix_power")],
    *[
        entry(name, scipy.linalg.expm, [*SQUARE, call(T(3, 3, low=-0.01, high=0.01))])
        for name in ("linalg.matrix_exp", "matrix_exp")
    ],
    entry("linalg.matmul", np.matmul, [call(T(2, 3), T(3))]),
    entry("linalg.diagonal", np.linalg.diagonal, [call(T(2, 3, 4), offset=1)], aliases=True),
    entry("linalg.vecdot", np.vecdot, [call(T(2, 3), T(3))]),
    entry(
        "linalg.cross",
        lambda a, b, dim=-1: np.cross(a, b, axis=dim),
        [call(T(2, 3), T(1, 3)), call(T(3, 2), T(3, 2), dim=0)],
        REALS + COMPLEX,
        slack=1,
        errors=[(RuntimeError, call(T(2), T(2))), (RuntimeError, call(T(3), T(2, 3)))],
    ),
    entry("cross", lambda a, b: np.cross(a, b, axis=1), [call(T(2, 3, 3), T(2, 3, 3))]),
    entry(
        "linalg.multi_dot",
        np.linalg.multi_dot,
        [call([T(2, 5), T(5, 1), T(1, 4), T(4, 3)]), call([T(2), T(2, 3), T(3)])],
        errors=[(RuntimeError, call([T(2, 2)])), (RuntimeError, call([T(2, 2), T(2), T(2, 2)]))],
    ),
    entry("chain_matmul", lambda a, b, c: a @ b @ c, [call(T(2, 3), T(3, 4), T(4, 1))]),
    entry(
        "linalg.vander",
        lambda x, N=3: x[..., None] ** np.arange(N),
        [call(T(3)), call(T(2, 2), N=4)],
    ),
    entry("vander", np.vander, [call(T(3)), call(T(2), 4, True), call(T(2), 0)]),
]
