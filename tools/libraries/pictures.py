"""A picture for the cases, with both gradients and noise."""

import numpy as np
from PIL import Image


def picture(height: int = 60, width: int = 80) -> Image.Image:
    y, x = np.mgrid[:height, :width]
    smooth = np.stack([np.sin(x / 9), np.cos(y / 7), np.sin((x + y) / 13)], -1) * 100 + 120
    noise = np.random.default_rng(0).integers(0, 30, smooth.shape)
    return Image.fromarray((smooth + noise).astype(np.uint8))
