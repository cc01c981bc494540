"""A layer that reorders channels."""

from opweave.nn import functional as F
from opweave.nn.base.layers import REQUIRED, FunctionLayer


class ChannelShuffle(FunctionLayer, function=F.channel_shuffle, groups=REQUIRED):
    """Interleaves the groups of channels."""
