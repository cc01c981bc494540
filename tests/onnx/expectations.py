"""What each entry of the operator table needs. One that is not named exports from opset 14.

Kept by hand, so that losing an operator fails a test. `docs/onnx-coverage.md` must agree.
"""

# ruff: noqa: SIM905

FIRST_OPSETS = dict.fromkeys(
    """
    bincount index_add index_put istft nn.functional.fold ops.aten.embedding_dense_backward
    ops.aten.multilabel_margin_loss put scatter scatter_add
    """.split(),
    16,
) | dict.fromkeys(
    """
    bitwise_and bitwise_not bitwise_or bitwise_xor embedding_bag index_reduce scatter_reduce
    """.split(),
    18,
)

SOMETIMES_REFUSED = """
    acosh conv_transpose1d linalg.matrix_norm linalg.matrix_power linalg.norm
    matrix_power norm tensor_split
    """.split()

REFUSED = """
    _sample_dirichlet _standard_gamma binomial cholesky cholesky_inverse cholesky_solve frexp
    gcd geqrf histc histogram histogramdd i0 igamma igammac inverse lcm linalg.cholesky
    linalg.cond linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.householder_product
    linalg.inv linalg.inv_ex linalg.lstsq linalg.lu linalg.lu_factor linalg.lu_solve
    linalg.matrix_exp linalg.matrix_rank linalg.pinv linalg.qr linalg.slogdet linalg.solve
    linalg.solve_ex linalg.solve_triangular linalg.svd linalg.svdvals linalg.tensorinv
    linalg.tensorsolve logdet lu lu_solve lu_unpack matrix_exp nextafter nn.functional.ctc_loss
    ops.aten.linalg_ldl_factor ops.aten.linalg_ldl_solve ops.aten.nuclear_norm orgqr ormqr
    pinverse poisson polygamma qr slogdet special.airy_ai special.bessel_j0 special.bessel_j1
    special.bessel_y0 special.bessel_y1 special.chebyshev_polynomial_t
    special.chebyshev_polynomial_u special.chebyshev_polynomial_v special.chebyshev_polynomial_w
    special.erfcx special.hermite_polynomial_h special.hermite_polynomial_he special.i0e
    special.i1 special.i1e special.laguerre_polynomial_l special.legendre_polynomial_p
    special.log_ndtr special.modified_bessel_i0 special.modified_bessel_i1
    special.modified_bessel_k0 special.modified_bessel_k1 special.ndtri
    special.scaled_modified_bessel_k0 special.scaled_modified_bessel_k1
    special.shifted_chebyshev_polynomial_t special.shifted_chebyshev_polynomial_u
    special.shifted_chebyshev_polynomial_v special.shifted_chebyshev_polynomial_w
    special.spherical_bessel_j0 special.zeta svd triangular_solve
    """.split()
