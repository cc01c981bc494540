"""Spectral normalization by a hook. `parametrizations.spectral_norm` supersedes it."""

from __future__ import annotations

from typing import Any

from opweave.core.dispatch.namespaces import aten
from opweave.core.tensor import Tensor
from opweave.nn.modules import Module
from opweave.nn.utils.parametrizations import (
    as_matrix,
    largest_singular_value,
    output_dim,
    power_iterate,
    singular_vector_guesses,
)
from opweave.nn.utils.recomputed import RecomputedWeight


class SpectralNorm(RecomputedWeight):
    suffixes = ("orig", "u", "v")
    dim: int
    n_power_iterations: int
    eps: float

    def compute_weight(self, module: Module) -> Tensor:
        weight, u, v = self.parts(module)
        return weight / largest_singular_value(as_matrix(weight, self.dim), u, v)

    def __call__(self, module: Module, inputs: Any) -> None:
        if module.training:
            weight, u, v = self.parts(module)
            # This form updates `v` first, which is to iterate on the transpose.
            power_iterate(as_matrix(weight, self.dim).mH, v, u, self.n_power_iterations, self.eps)
        super().__call__(module, inputs)


class SpectralNormStateDictHook:
    """Notes the version of the entries in a state dict."""

    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    def __call__(self, module: Module, state_dict: Any, prefix: str, metadata: Any) -> None:
        metadata.setdefault("spectral_norm", {})[f"{self.fn.name}.version"] = 1


class SpectralNormLoadStateDictPreHook:
    """Converts the entries of the first version, which has the normalized weight and no `v`."""

    def __init__(self, fn: SpectralNorm) -> None:
        self.fn = fn

    def __call__(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        key = prefix + self.fn.name
        if f"{key}_v" in state_dict or not {key, f"{key}_orig", f"{key}_u"} <= state_dict.keys():
            return
        original, u = state_dict[f"{key}_orig"].detach(), state_dict[f"{key}_u"]
        matrix = as_matrix(original, self.fn.dim)
        sigma = original.norm() / state_dict.pop(key).detach().norm()
        v = aten.linalg_pinv(matrix) @ u
        state_dict[f"{key}_v"] = v * (sigma / largest_singular_value(matrix, u, v))


def spectral_norm(
    module: Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Module:
    """Replace a parameter by `<name>_orig` over an estimate of its largest singular value."""
    hook = SpectralNorm(module, name)
    hook.dim = output_dim(module) if dim is None else dim
    hook.n_power_iterations, hook.eps, weight = n_power_iterations, eps, getattr(module, name)
    u, v = singular_vector_guesses(as_matrix(weight, hook.dim), n_power_iterations, eps)
    hook.attach(module, weight.data, weight, u, v)
    module._register_state_dict_hook(SpectralNormStateDictHook(hook))
    module._register_load_state_dict_pre_hook(SpectralNormLoadStateDictPreHook(hook))
    return module


def remove_spectral_norm(module: Module, name: str = "weight") -> Module:
    """Undo `spectral_norm`, keeping the weight's normalized value."""
    kinds = (SpectralNormStateDictHook, SpectralNormLoadStateDictPreHook)
    for table in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, entry in list(table.items()):
            if isinstance(hook := getattr(entry, "hook", entry), kinds) and hook.fn.name == name:
                del table[key]
    return SpectralNorm.detach(module, name)
