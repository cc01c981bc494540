"""Causal masks that are built only when attention can't do without them."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.core import dtypes
from opweave.core.dispatch.namespaces import aten
from opweave.core.pytree import tree_map_only
from opweave.core.symbolic import statically_known_true as known
from opweave.core.tensor import Tensor, meta_tensor, shallow_copy
from opweave.nn.functional.attention import scaled_dot_product_attention

__all__ = ["CausalBias", "CausalVariant", "causal_lower_right", "causal_upper_left"]


class CausalVariant(enum.IntEnum):
    """The corner of the scores that the mask's diagonal passes through."""

    UPPER_LEFT = 1
    LOWER_RIGHT = 2


class CausalBias(Tensor):
    """An `attn_mask` for `scaled_dot_product_attention`. Other functions see a boolean matrix."""

    variant: CausalVariant
    seq_len_q: int
    seq_len_kv: int

    def __new__(cls, variant: CausalVariant, seq_len_q: int, seq_len_kv: int) -> "CausalBias":
        if seq_len_q < 0 or seq_len_kv < 0:
            raise RuntimeError(f"lengths can't be negative, but got {seq_len_q} and {seq_len_kv}")
        return shallow_copy(meta_tensor((seq_len_q, seq_len_kv), dtypes.bool), cls)

    def __init__(self, variant: CausalVariant, seq_len_q: int, seq_len_kv: int) -> None:
        self.variant = CausalVariant(variant)
        self.seq_len_q, self.seq_len_kv = seq_len_q, seq_len_kv

    @property
    def _diagonal(self) -> int:
        return 0 if self.variant is CausalVariant.UPPER_LEFT else self.seq_len_kv - self.seq_len_q

    def _materialize(self, device: Any = None) -> Tensor:
        everything: Tensor = aten.ones(self._shape, dtype=dtypes.bool, device=device)
        return everything.tril(self._diagonal)

    def __repr__(self) -> str:
        return repr(self._materialize())

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is scaled_dot_product_attention:
            return _attend(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(cls, cls._materialize, (tuple(args), dict(kwargs or {})))
        return func(*args, **(kwargs or {}))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: CausalBias | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if any(isinstance(each, CausalBias) for each in (query, key, value)) or attn_mask is None:
        raise TypeError("a CausalBias can only be the attn_mask of scaled_dot_product_attention")
    if is_causal:
        raise ValueError("a CausalBias is causal already, so is_causal must be False")
    fits = attn_mask._shape == (query.size(-2), key.size(-2))
    is_causal = fits and known(attn_mask._diagonal == 0)
    hides_nothing = fits and known(attn_mask._diagonal >= attn_mask.seq_len_kv - 1)
    mask = None if is_causal or hides_nothing else attn_mask._materialize(query.device)
    return scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)


def causal_upper_left(*size: int) -> CausalBias:
    """The mask for `(queries, keys)` in which the first query sees the first key alone."""
    return CausalBias(CausalVariant.UPPER_LEFT, *size)


def causal_lower_right(*size: int) -> CausalBias:
    """The mask for `(queries, keys)` in which the last query sees every key."""
    return CausalBias(CausalVariant.LOWER_RIGHT, *size)
