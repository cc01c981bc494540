import opweave as torch
from opweave import nn


def test_shuffles_move_elements_between_channels_and_positions():
    channels = torch.arange(4).view(1, 4, 1, 1)
    image = nn.PixelShuffle(2)(channels)
    assert image.tolist() == [[[[0, 1], [2, 3]]]]
    assert torch.equal(nn.PixelUnshuffle(2)(image), channels)
    assert nn.ChannelShuffle(2)(channels).flatten().tolist() == [0, 2, 1, 3]
