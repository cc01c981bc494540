import io
import struct
import zlib

import numpy as np
import pytest

import opweave
from opweave.library.ports import images

Image = pytest.importorskip("PIL.Image")
ORANGE = (200, 40, 10)


def encoded(mode, colour, kind, size=(8, 8)):
    Image.new(mode, size, colour).save(file := io.BytesIO(), kind, quality=100)
    return file.getvalue()


def with_chunk(name, content, is_sound=True, colour=ORANGE):
    plain, checksum = encoded("RGB", colour, "PNG"), zlib.crc32(name + content) * is_sound
    chunk = struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum)
    return plain[:33] + chunk + plain[33:]


def pixel(content, mode=0):
    data = opweave.from_numpy(np.frombuffer(bytearray(content), np.uint8))
    return tuple(images._decode(("PNG", "JPEG", "WEBP", "GIF"), data, mode)[:, 0, 0].tolist())


def test_cmyk_is_read_as_it_is_stored_or_converted():
    content = encoded("CMYK", (255, 0, 0, 0), "JPEG")
    assert (pixel(content), pixel(content, 3)) == ((0, 255, 255, 255), (0, 255, 255))


@pytest.mark.parametrize("name", [b"zTXt", b"iCCP", b"tEXt", b"gAMA", b"pHYs", b"acTL"])
@pytest.mark.parametrize("is_sound", [True, False])
def test_optional_chunks_may_be_long_or_damaged(name, is_sound):
    long = b"note\0\0" + zlib.compress(bytes(2_000_000))
    assert pixel(with_chunk(name, long, is_sound)) == pixel(with_chunk(name, b"")) == ORANGE


def test_damaged_pixels_are_refused():
    content = bytearray(encoded("RGB", ORANGE, "PNG"))
    content[-14] ^= 1
    with pytest.raises(RuntimeError, match=r"IDAT.* is damaged"):
        pixel(content)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_pillows_limit_on_pixels_does_not_apply(monkeypatch, kind):
    content = encoded("RGB", (0, 0, 0), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    assert pixel(content, 3) == (0, 0, 0)


@pytest.mark.parametrize(
    ("name", "content", "colour", "expected"),
    [
        (b"tEXt", b"a\0b", ORANGE, 84),
        (b"gAMA", struct.pack(">I", 100000), ORANGE, 84),
        (b"gAMA", struct.pack(">I", 45455), ORANGE, 118),
        (b"sRGB", b"\0", ORANGE, 118),
        (b"sRGB", b"\0", (9, 9, 9), 9),
    ],
)
def test_grey_is_mixed_in_linear_light(name, content, colour, expected):
    file = with_chunk(name, content, colour=colour)
    assert (pixel(file, 1), pixel(file, 2)) == ((expected,), (expected, 255))
