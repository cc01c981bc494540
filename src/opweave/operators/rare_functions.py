"""Special functions that few programs need. SciPy computes them, in double precision."""

from __future__ import annotations

import importlib
from math import pi, sqrt
from typing import Any

import numpy as np

from opweave.core.dispatch.namespaces import aten
from opweave.core.dispatch.resolution import Kernel
from opweave.core.tensor import Tensor
from opweave.operators.arithmetic import Value
from opweave.operators.declare import Expose, Promotion, pointwise
from opweave.operators.declare.pointwise import Pointwise

_MAX_DEGREE = 1 << 20  # each degree is one step of a recurrence


def scipy_module(name: str) -> Any:
    """The module `scipy.<name>`, or an error that says how to get it."""
    try:
        return importlib.import_module(f"scipy.{name}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "this function needs SciPy: pip install scipy", name=error.name
        ) from error


def scipy_function(name: str) -> Kernel:
    """The function `scipy.special.<name>`. SciPy loads when it is first called."""

    def function(*operands: Any) -> Any:
        widened = [
            np.asarray(each, np.float64) if np.asarray(each).dtype.kind == "f" else each
            for each in operands
        ]
        return getattr(scipy_module("special"), name)(*widened)

    return function


def _declare(formula: Kernel, *schemas: str) -> Pointwise:
    """Operators named `special_*` are public through that module alone, and never in place."""
    is_special = schemas[0].startswith("special_")
    return pointwise(
        *[f"{schema} -> Tensor" for schema in schemas],
        expose=Expose.NOWHERE if is_special else Expose.BOTH,
        inplace=not is_special,
        promote=Promotion.FLOAT,
        accepts="buif",
        numpy_only=True,
    )(formula)


def _special(name: str, in_scipy: str, argument: str = "self") -> Pointwise:
    return _declare(scipy_function(in_scipy), f"special_{name}(Tensor {argument})")


_special("erfcx", "erfcx").derivatives(
    self=lambda grad, self, result: grad * (2 * self * result - 2 / sqrt(pi))
)
_special("ndtri", "ndtri").derivatives(
    self=lambda grad, result: grad * sqrt(2 * pi) * (result * result / 2).exp()
)
_special("log_ndtr", "log_ndtr").derivatives(
    self=lambda grad, self: grad * sqrt(2 / pi) / aten.special_erfcx(self * -sqrt(0.5))
)


def _over(bessel: Tensor, x: Tensor) -> Any:
    """A first-order Bessel function divided by its argument, which tends to 1/2 at zero."""
    return aten.where(x == 0, 0.5, bessel / aten.where(x == 0, 1, x))


_declare(np.i0, "i0(Tensor self)").derivatives(self=lambda grad, self: grad * aten.special_i1(self))
_special("i0e", "i0e").derivatives(
    self=lambda grad, self, result: grad * (aten.special_i1e(self) - self.sign() * result)
)
_special("i1", "i1").derivatives(
    self=lambda grad, self, result: grad * (self.i0() - _over(result, self))
)
_special("i1e", "i1e").derivatives(
    self=lambda grad, self, result: (
        grad * (aten.special_i0e(self) - self.sign() * result - _over(result, self))
    )
)

# As in PyTorch, the results of these never require grad.
for _order in "01":
    _special(f"bessel_j{_order}", f"j{_order}").derivatives()
    _special(f"bessel_y{_order}", f"y{_order}").derivatives()
    _special(f"modified_bessel_i{_order}", f"i{_order}").derivatives()
    _special(f"modified_bessel_k{_order}", f"k{_order}").derivatives()
    _special(f"scaled_modified_bessel_k{_order}", f"k{_order}e", "x").derivatives()
_declare(lambda x: scipy_function("airy")(x)[0], "special_airy_ai(Tensor x)").derivatives()
_declare(
    lambda x: np.where(np.isinf(x), 0, np.where(x == 0, 1, np.sin(x) / x)),
    "special_spherical_bessel_j0(Tensor x)",
).derivatives()


def _gamma_density(a: Tensor, x: Tensor) -> Any:
    return (aten.xlogy(a - 1, x) - x - a.lgamma()).exp()


def _no_derivative(grad: Tensor) -> Tensor:
    raise NotImplementedError("the derivative for the first argument is not implemented")


_declare(scipy_function("gammainc"), "igamma(Tensor self, Tensor other)").derivatives(
    self=_no_derivative, other=lambda grad, self, other: grad * _gamma_density(self, other)
)
_declare(scipy_function("gammaincc"), "igammac(Tensor self, Tensor other)").derivatives(
    self=_no_derivative, other=lambda grad, self, other: -grad * _gamma_density(self, other)
)
_declare(
    scipy_function("zeta"),
    "special_zeta(Tensor self, Tensor other)",
    "special_zeta.other_scalar(Tensor self, Scalar other)",
    "special_zeta.self_scalar(Scalar self, Tensor other)",
).derivatives(
    self=_no_derivative,
    other=lambda grad, self, other: -grad * self * aten.special_zeta(self + 1, other),
)


def _polynomials(name: str, evaluate: Kernel, *, shifted: bool = False) -> None:
    """Declare a family. Degrees are truncated to integers, and negative ones give zero."""

    def formula(x: Value, n: Value) -> Value:
        degree = np.asarray(n).astype(np.int64)
        if degree.max(initial=0) > _MAX_DEGREE:
            raise RuntimeError(
                f"a polynomial's degree is at most {_MAX_DEGREE}, not {degree.max()}"
            )
        value = evaluate(np.maximum(degree, 0), 2 * x - 1 if shifted else x)
        return np.where(degree > 0, value, degree == 0)

    _declare(
        formula,
        f"special_{name}(Tensor x, Tensor n)",
        f"special_{name}.n_scalar(Tensor x, Scalar n)",
        f"special_{name}.x_scalar(Scalar x, Tensor n)",
    ).derivatives()


_second_kind = scipy_function("eval_chebyu")
for _kind, _evaluate in {
    "t": scipy_function("eval_chebyt"),
    "u": _second_kind,
    "v": lambda n, x: _second_kind(n, x) - _second_kind(n - 1, x),
    "w": lambda n, x: _second_kind(n, x) + _second_kind(n - 1, x),
}.items():
    _polynomials(f"chebyshev_polynomial_{_kind}", _evaluate)
    _polynomials(f"shifted_chebyshev_polynomial_{_kind}", _evaluate, shifted=True)
_polynomials("hermite_polynomial_h", scipy_function("eval_hermite"))
_polynomials("hermite_polynomial_he", scipy_function("eval_hermitenorm"))
_polynomials("laguerre_polynomial_l", scipy_function("eval_laguerre"))
_polynomials("legendre_polynomial_p", scipy_function("eval_legendre"))
