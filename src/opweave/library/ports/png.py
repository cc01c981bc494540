"""Where libpng, which torchvision uses, reads a PNG file otherwise than Pillow does."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from opweave.core.storage import Array
from opweave.library.ports.defining import require

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_USEFUL = (b"tRNS", b"eXIf", b"gAMA", b"sRGB")
_SRGB_GAMMA = 0.45455
# Red, green and blue in a grey, of 2 ** 15.
_WEIGHTS = np.array([9794, 19234, 3740], np.int32)


def _chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    view, start = memoryview(content), len(SIGNATURE)
    while start + 8 <= len(content):
        end = start + 12 + int.from_bytes(view[start : start + 4])
        yield (name := content[start + 4 : start + 8]), view[start:end]
        start = len(content) if name == b"IEND" else end


def essentials(content: bytes) -> bytes:
    """The file without the optional chunks that are damaged or say nothing of the pixels."""
    kept: list[bytes | memoryview] = [SIGNATURE]
    for name, chunk in _chunks(content):
        is_sound = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if is_needed := name[:1].isupper():
            require(is_sound or name == b"IEND", f"can't decode the image: {name!r} is damaged")
        length = {b"gAMA": 16, b"sRGB": 13}.get(name, len(chunk))
        if is_needed or (name in _USEFUL and is_sound and len(chunk) == length):
            kept.append(chunk)
    return b"".join(kept)


def grey(colours: Array, details: dict[str, float]) -> Array:
    """The grey of RGB pixels. If the file's `details` give a gamma, it mixes linear light."""
    gamma = _SRGB_GAMMA if "srgb" in details else details.get("gamma") or 1

    def mixed(table: Array) -> Array:
        red, green, blue = (table * weight for weight in _WEIGHTS)
        return red[colours[..., 0]] + green[colours[..., 1]] + blue[colours[..., 2]]

    def power(exponent: float) -> Array:
        return np.floor(255 * (np.arange(256) / 255) ** exponent + 0.5).astype(np.int32)

    if abs(gamma - 1) <= 0.05:
        return (mixed(power(1)) >> 15).astype(np.uint8)
    result = power(gamma).astype(np.uint8)[(mixed(power(1 / gamma)) + 2**14) >> 15]
    return np.where((colours == colours[..., :1]).all(-1), colours[..., 0], result)
