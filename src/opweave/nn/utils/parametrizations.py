"""Ready-made parametrizations: weight normalization, spectral normalization and orthogonality."""

from __future__ import annotations

import enum
from functools import partial
from typing import Any

import opweave
from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.functional import normalize
from opweave.nn.modules import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Module
from opweave.nn.utils.parametrize import register_parametrization

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]


def tensor_named(module: Module, name: str) -> Tensor:
    if not isinstance(tensor := getattr(module, name, None), Tensor):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer '{name}'")
    return tensor


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return opweave._weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return opweave.norm_except_dim(weight, 2, self.dim), weight


def _rename_older_keys(name: str, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    older = [f"{prefix}{name}_g", f"{prefix}{name}_v"]
    if all(key in state_dict for key in older):
        for index, key in enumerate(older):
            state_dict[f"{prefix}parametrizations.{name}.original{index}"] = state_dict.pop(key)


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """Train the length and the direction of each slice along `dim` separately.

    Checkpoints of the older `nn.utils.weight_norm` load too.
    """
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(partial(_rename_older_keys, name))
    return module


def output_dim(module: Module) -> int:
    return int(isinstance(module, ConvTranspose1d | ConvTranspose2d | ConvTranspose3d))


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def singular_vector_guesses(matrix: Tensor, iterations: int, eps: float) -> list[Tensor]:
    if iterations <= 0:
        raise ValueError(f"n_power_iterations must be positive, not {iterations}")
    return [normalize(matrix.new_empty(size).normal_(), dim=0, eps=eps) for size in matrix.shape]


@opweave.no_grad()
def power_iterate(matrix: Tensor, u: Tensor, v: Tensor, iterations: int, eps: float) -> None:
    """Move `u`, then `v`, towards the matrix's first left and right singular vectors."""
    for _ in range(iterations):
        u.copy_(normalize(matrix @ v, dim=0, eps=eps))
        v.copy_(normalize(matrix.mH @ u, dim=0, eps=eps))


def largest_singular_value(matrix: Tensor, u: Tensor, v: Tensor) -> Tensor:
    # Copies, because another forward pass may update the vectors before the backward pass.
    return opweave.vdot(u.clone(), matrix @ v.clone())


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = as_matrix(weight, dim)
            u, v = singular_vector_guesses(matrix, n_power_iterations, eps)
            power_iterate(matrix, u, v, 15, eps)
            self.register_buffer("_u", u)
            self.register_buffer("_v", v)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalize(weight, dim=0, eps=self.eps)
        matrix = as_matrix(weight, self.dim)
        if self.training:
            power_iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weight / largest_singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Module:
    """Divide a weight by its largest singular value, whose estimate improves while training."""
    weight, dim = tensor_named(module, name), output_dim(module) if dim is None else dim
    return register_parametrization(
        module, name, _SpectralNorm(weight, n_power_iterations, dim, eps)
    )


def _eye_like(matrix: Tensor) -> Tensor:
    return opweave.eye(*matrix.shape[-2:], dtype=matrix.dtype, device=matrix.device)


def _nearby_orthogonal(tall: Tensor) -> Tensor:
    """The Q of the QR factorization whose R has a positive diagonal."""
    q, r = aten.linalg_qr(tall)
    return q * r.diagonal(0, -2, -1).sgn().unsqueeze(-2)


class _OrthMaps(enum.Enum):
    matrix_exp = 1
    cayley = 2
    householder = 3


class _Orthogonal(Module):
    """Maps the lower triangle of a tall matrix to orthonormal columns, turned by `base`."""

    def __init__(self, weight: Tensor, orthogonal_map: str, use_trivialization: bool) -> None:
        super().__init__()
        self.shape, self.orthogonal_map = weight.shape, _OrthMaps[orthogonal_map]
        if use_trivialization:
            self.register_buffer("base", None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.orthogonal_map, str):  # from opweave 0.1
            self.orthogonal_map = _OrthMaps[self.orthogonal_map]

    def _flip_if_wide(self, matrix: Tensor) -> Tensor:
        return matrix.mT if self.shape[-2] < self.shape[-1] else matrix

    def forward(self, weight: Tensor) -> Tensor:
        tall = self._flip_if_wide(weight)
        rows, columns = tall.shape[-2:]
        if self.orthogonal_map is _OrthMaps.householder:
            reflectors = tall.tril(-1)
            q = aten.linalg_householder_product(reflectors, 2 / (1 + reflectors.square().sum(-2)))
            q = q * tall.diagonal(0, -2, -1).int().unsqueeze(-2)  # the diagonal holds signs
        else:
            lower = aten.constant_pad_nd(tall.tril(), (0, rows - columns))
            skew, eye = lower - lower.mH, _eye_like(lower)
            if self.orthogonal_map is _OrthMaps.cayley:
                q = aten.linalg_solve(eye - skew / 2, eye + skew / 2)[..., :columns]
            else:
                q = aten.linalg_matrix_exp(skew)[..., :columns]
        return self._flip_if_wide(self.base @ q if "base" in self._buffers else q)

    def right_inverse(self, value: Tensor) -> Tensor:
        if value.shape != self.shape:
            raise ValueError(f"expected sizes {list(self.shape)}, not {list(value.shape)}")
        tall = self._flip_if_wide(value)
        *batch, rows, columns = tall.shape
        if "base" not in self._buffers:
            if self.orthogonal_map is not _OrthMaps.householder:
                raise NotImplementedError(
                    f"{self.orthogonal_map.name} needs use_trivialization to invert"
                )
            reflectors, scales = aten.geqrf(tall)
            signs = reflectors.diagonal(0, -2, -1).sign_()
            signs.mul_(opweave.where(scales == 0, -1, 1))  # the forward map always reflects
            return self._flip_if_wide(reflectors)
        if rows > columns:
            tall = opweave.cat([tall, tall.new_empty((*batch, rows, rows - columns)).normal_()], -1)
        self.base = _nearby_orthogonal(tall)
        # Every map takes minus the identity to the identity.
        return opweave.zeros_like(value) - _eye_like(value)


def orthogonal(
    module: Module,
    name: str = "weight",
    orthogonal_map: str | None = None,
    *,
    use_trivialization: bool = True,
) -> Module:
    """Keep a matrix's rows or columns, whichever are fewer, orthonormal."""
    weight = tensor_named(module, name)
    if weight.ndim < 2:
        raise ValueError(f"expected a matrix or a batch of them, not sizes {list(weight.shape)}")
    if orthogonal_map is None:
        is_square = weight.shape[-2] == weight.shape[-1]
        orthogonal_map = "matrix_exp" if is_square or weight.is_complex() else "householder"
    if orthogonal_map not in ("matrix_exp", "cayley", "householder"):
        raise ValueError(f"the map is matrix_exp, cayley or householder, not {orthogonal_map!r}")
    if orthogonal_map == "householder" and weight.is_complex():
        raise ValueError("the householder map does not support complex tensors")
    parametrization = _Orthogonal(weight, orthogonal_map, use_trivialization)
    return register_parametrization(module, name, parametrization, unsafe=True)
