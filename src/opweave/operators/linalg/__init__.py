"""Dense linear algebra on batches of matrices. A few primitives call LAPACK; the rest compose."""

from opweave.operators.linalg import (  # noqa: F401
    cholesky,
    determinants,
    ldl,
    least_squares,
    lu,
    norms,
    powers,
    products,
    qr,
    spectral,
    systems,
)
