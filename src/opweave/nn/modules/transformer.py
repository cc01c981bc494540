"""The encoder and decoder of the original Transformer."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

from opweave.backends.mha import get_fastpath_enabled
from opweave.core.dispatch.namespaces import aten
from opweave.core.portable import defaults
from opweave.core.state import is_grad_enabled
from opweave.core.tensor import Tensor
from opweave.nn import functional as F
from opweave.nn import init
from opweave.nn.modules.activation import GELU, ReLU
from opweave.nn.modules.attention import MultiheadAttention
from opweave.nn.modules.container import ModuleList
from opweave.nn.modules.dropout import Dropout
from opweave.nn.modules.linear import Linear
from opweave.nn.modules.module import Module
from opweave.nn.modules.normalization import LayerNorm

Mask = Tensor | None
Activation = Callable[[Tensor], Tensor]


def _get_activation_fn(activation: str) -> Activation:
    if activation not in ("relu", "gelu"):
        raise RuntimeError(f"activation should be relu/gelu, not {activation}")
    return getattr(F, activation)


def _get_clones(module: Module, N: int) -> ModuleList:
    return ModuleList([copy.deepcopy(module) for _ in range(N)])


def _attend(layer: Any, x: Tensor, source: Tensor, mask: Mask, padding: Mask, causal: bool) -> Any:
    masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": causal}
    return layer(x, source, source, need_weights=False, **masks)[0]


class _Layer(Module):
    """Attention blocks and a feed-forward block, each with a norm and a residual connection."""

    _attention_names: ClassVar[tuple[str, ...]]
    _later_fields = defaults(norm_first=False, activation=F.relu)

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str):
            activation = _get_activation_fn(activation)
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attention_names:
            attention = MultiheadAttention(
                d_model, nhead, dropout, batch_first=batch_first, **common
            )
            self.add_module(name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        blocks = range(1, len(self._attention_names) + 2)
        for block in blocks:
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, **common))
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation = activation

    def _residual(self, norm: Any, block: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
        return x + block(norm(x), *rest) if self.norm_first else norm(x + block(x, *rest))

    def _sa_block(
        self, x: Tensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False
    ) -> Tensor:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _ff_block(self, x: Tensor) -> Tensor:
        last_dropout = getattr(self, f"dropout{len(self._attention_names) + 1}")
        return last_dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward block."""

    _attention_names = ("self_attn",)
    _derived_fields = ("activation_relu_or_gelu",)

    @property
    def activation_relu_or_gelu(self) -> int:
        """1 for ReLU, 2 for GELU, and otherwise 0."""
        if self.activation is F.relu or isinstance(self.activation, ReLU):
            return 1
        return 2 if self.activation is F.gelu or isinstance(self.activation, GELU) else 0

    def forward(
        self,
        src: Tensor,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> Tensor:
        x = self._residual(
            self.norm1, self._sa_block, src, src_mask, src_key_padding_mask, is_causal
        )
        return self._residual(self.norm2, self._ff_block, x)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to the encoder's `memory`, then a feed-forward block."""

    _attention_names = ("self_attn", "multihead_attn")

    def _mha_block(
        self,
        x: Tensor,
        mem: Tensor,
        attn_mask: Mask,
        key_padding_mask: Mask,
        is_causal: bool = False,
    ) -> Tensor:
        masks = (attn_mask, key_padding_mask, is_causal)
        return self.dropout2(_attend(self.multihead_attn, x, mem, *masks))

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own_masks = (tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        memory_masks = (memory_mask, memory_key_padding_mask, memory_is_causal)
        x = self._residual(self.norm1, self._sa_block, tgt, *own_masks)
        x = self._residual(self.norm2, self._mha_block, x, memory, *memory_masks)
        return self._residual(self.norm3, self._ff_block, x)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.layers = _get_clones(layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def _through_layers(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x

    def _normalized(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)


def _is_standard(layer: Module) -> bool:
    """Whether PyTorch would skip the padding in a stack of this layer."""
    if not isinstance(layer, TransformerEncoderLayer):
        return False
    attention = layer.self_attn
    return bool(
        not layer.norm_first
        and layer.activation_relu_or_gelu
        and attention.batch_first
        and attention._qkv_same_embed_dim
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and layer.norm1.eps == layer.norm2.eps
    )


class TransformerEncoder(_Stack):
    """Copies of an encoder layer. In inference, the last may give zeros for padding."""

    _later_fields = defaults(use_nested_tensor=False, mask_check=True)

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _is_standard(encoder_layer)

    def _clears_padding(self, src: Tensor) -> bool:
        if not (self.use_nested_tensor and src.ndim == 3 and get_fastpath_enabled()):
            return False
        first = self.layers[0]
        is_recorded = is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
        return not (first.training or is_recorded)

    def _cleared(self, x: Tensor, padding: Tensor) -> Tensor:
        if padding.is_floating_point():
            padding = padding.exp() == 0
        if self.mask_check:  # Then all of it must be at the ends of its rows.
            padding = padding & ~(padding[:, :-1] & ~padding[:, 1:]).any()
        return x.masked_fill(padding.unsqueeze(-1), 0)

    def forward(
        self,
        src: Tensor,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        x = self._through_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )
        if mask is None and src_key_padding_mask is not None and self._clears_padding(src):
            x = self._cleared(x, src_key_padding_mask)
        return self._normalized(x)


class TransformerDecoder(_Stack):
    """Copies of a decoder layer."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._through_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )
        return self._normalized(x)


class Transformer(Module):
    """An encoder and a decoder, without embeddings."""

    _later_fields = defaults(batch_first=False)

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = F.relu,
        custom_encoder: Any = None,
        custom_decoder: Any = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        sizes = (d_model, nhead, dim_feedforward)
        options = (dropout, activation, layer_norm_eps, batch_first, norm_first)

        def build(custom: Any, stack: Any, layer: Any, depth: int) -> Any:
            if custom is not None:
                return custom
            norm = LayerNorm(d_model, layer_norm_eps, **common)
            return stack(layer(*sizes, *options, **common), depth, norm)

        self.encoder = build(
            custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = build(
            custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """The causal mask: `-inf` above the diagonal, and zero elsewhere."""
        return aten.full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        batch = 0 if self.batch_first else 1
        batches_differ = src.ndim == 3 and src.size(batch) != tgt.size(batch)
        if batches_differ or not src.size(-1) == tgt.size(-1) == self.d_model:
            raise RuntimeError(
                f"src of {src.shape} and tgt of {tgt.shape} must have the same batch size and "
                f"{self.d_model} features"
            )
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
