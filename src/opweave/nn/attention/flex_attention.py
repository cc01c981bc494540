"""FlexAttention's names, which libraries import unconditionally. None of it is supported."""

from opweave.core.unsupported import unsupported

_DEFAULT_SPARSE_BLOCK_SIZE = 128
AuxRequest = unsupported("nn.attention.flex_attention.AuxRequest")
BlockMask = unsupported("nn.attention.flex_attention.BlockMask")
create_block_mask = unsupported("nn.attention.flex_attention.create_block_mask")
flex_attention = unsupported("nn.attention.flex_attention.flex_attention")
