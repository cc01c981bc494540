"""Layers that move elements between channels and positions."""

from opweave.nn import functional as F
from opweave.nn.base.layers import REQUIRED, FunctionLayer

# The pickles of opweave 0.1 look for it here.
from opweave.nn.modules.channelshuffle import ChannelShuffle as ChannelShuffle


class PixelShuffle(FunctionLayer, function=F.pixel_shuffle, upscale_factor=REQUIRED):
    """Trades channels for height and width."""


class PixelUnshuffle(FunctionLayer, function=F.pixel_unshuffle, downscale_factor=REQUIRED):
    """Trades height and width for channels."""
