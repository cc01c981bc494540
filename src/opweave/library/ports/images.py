"""torchvision's image codecs, through Pillow, which torchvision requires."""

from __future__ import annotations

import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opweave.core import dtypes
from opweave.core.storage import Array
from opweave.core.tensor import Tensor
from opweave.library.ports import png
from opweave.library.ports.defining import port, port_as_unsupported, require
from opweave.operators.numpy_exchange import from_numpy

# Pillow's modes, by the number of channels, which is also torchvision's `ImageReadMode`.
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_READERS = {
    "JPEG": (b"\xff\xd8\xff", "Jpeg"),
    "PNG": (png.SIGNATURE, "Png"),
    "WEBP": (b"RIFF", "WebP"),
    "GIF": (b"GIF8", "Gif"),
}
_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # places in the file

port_as_unsupported("image::decode_jpegs_cuda(Tensor[] data, int mode, Device device) -> Tensor[]")
port_as_unsupported("image::encode_jpegs_cuda(Tensor[] images, int quality) -> Tensor[]")


def _pillow(module: str = "Image") -> Any:
    return importlib.import_module(f"PIL.{module}")


def _bytes_of(data: Tensor) -> bytes:
    require(
        data.dtype is dtypes.uint8 and data.ndim == 1,
        f"expected a row of torch.uint8, not {data.shape} of {data.dtype}",
    )
    return data.numpy().tobytes()


@port("image::read_file(str filename) -> Tensor")
def read_file(filename: str) -> Tensor:
    try:
        content = bytearray(Path(filename).read_bytes())
    except OSError as error:
        raise RuntimeError(str(error)) from error
    require(content, f"Expected a non empty file: {filename}")
    return from_numpy(np.frombuffer(content, np.uint8))


@port("image::write_file(str filename, Tensor data) -> ()")
def write_file(filename: str, data: Tensor) -> None:
    try:
        Path(filename).write_bytes(_bytes_of(data))
    except OSError as error:
        raise RuntimeError(str(error)) from error


def _open(content: bytes, formats: tuple[str, ...]) -> Any:
    """`Image.open` would refuse a large image, and its limit belongs to the whole process."""
    for name in formats:
        signature, reader = _READERS[name]
        if content.startswith(signature):
            file = io.BytesIO(png.essentials(content) if name == "PNG" else content)
            return getattr(_pillow(f"{reader}ImagePlugin"), f"{reader}ImageFile")(file)
    raise RuntimeError(f"the data is not an image in {' or '.join(formats)}")


@contextmanager
def _opened(content: bytes, formats: tuple[str, ...]) -> Iterator[Any]:
    try:
        with _open(content, formats) as image:
            yield image
    except (OSError, EOFError, SyntaxError, ValueError, _pillow().DecompressionBombError) as error:
        raise RuntimeError(f"can't decode the image: {error}") from error


def _frames(image: Any) -> Tensor:
    frames = np.stack([each.convert("RGB") for each in _pillow("ImageSequence").Iterator(image)])
    return from_numpy(frames).permute(0, 3, 1, 2).squeeze(0)


def _pixels(image: Any, mode: int, is_png: bool) -> Array:
    if is_png and mode in (1, 2) and image.mode in ("P", "RGB", "RGBA"):
        colours = np.asarray(image.convert("RGBA"))
        return np.dstack([png.grey(colours[..., :3], image.info), colours[..., 3]][:mode])
    if mode == 0 and image.mode == "CMYK":
        return ~np.asarray(image)  # Pillow inverts what the file stores.
    if mode == 0:
        return np.array(image.convert("L") if image.mode == "1" else image)
    return np.array(image.convert(_MODES[mode]))


def _decode(formats: tuple[str, ...], data: Tensor, mode: int = 0, upright: bool = False) -> Tensor:
    require(mode == 0 or mode in _MODES, f"{mode} is not an ImageReadMode")
    with _opened(content := _bytes_of(data), formats) as image:
        if image.format == "GIF":
            return _frames(image)
        is_png = image.format == "PNG"
        is_deep = is_png and content[_PNG_DEPTH] == 16
        if is_deep and (content[_PNG_COLOUR_TYPE] or mode not in (0, 1, 3)):
            raise NotImplementedError("opweave decodes 16-bit PNG images only if they are grey")
        if image.format == "JPEG":
            require(mode in (0, 1, 3), "The provided mode is not supported for JPEG files")
            if mode == 1:
                image.draft("L", None)  # The file's own luminance, not a second conversion.
        elif image.format == "WEBP" and mode in (1, 2):
            mode = 0  # as in torchvision
        if upright:
            image = _pillow("ImageOps").exif_transpose(image)
        if is_deep:
            return from_numpy(np.stack([np.array(image, np.uint16)] * max(mode, 1)))
        return from_numpy(np.atleast_3d(_pixels(image, mode, is_png))).permute(2, 0, 1)


_READING = "Tensor data, int mode, bool apply_exif_orientation=False"
port(f"image::decode_png({_READING}) -> Tensor")(partial(_decode, ("PNG",)))
port(f"image::decode_jpeg({_READING}) -> Tensor")(partial(_decode, ("JPEG",)))
port(f"image::decode_image({_READING}) -> Tensor")(partial(_decode, ("JPEG", "PNG", "WEBP", "GIF")))
port("image::decode_webp(Tensor encoded_data, int mode) -> Tensor")(partial(_decode, ("WEBP",)))
port("image::decode_gif(Tensor encoded_data) -> Tensor")(partial(_decode, ("GIF",)))


def _encode(data: Tensor, kind: str, **options: int) -> Tensor:
    require(
        data.dtype is dtypes.uint8 and data.ndim == 3 and len(data) in (1, 3) and data.numel(),
        f"expected an image of torch.uint8 with 1 or 3 channels, not {data.shape} of {data.dtype}",
    )
    file = io.BytesIO()
    _pillow().fromarray(data.permute(1, 2, 0).squeeze(2).numpy()).save(file, kind, **options)
    return from_numpy(np.frombuffer(bytearray(file.getvalue()), np.uint8))


@port("image::encode_png(Tensor data, int compression_level) -> Tensor")
def encode_png(data: Tensor, compression_level: int) -> Tensor:
    require(0 <= compression_level <= 9, "Compression level should be between 0 and 9")
    return _encode(data, "PNG", compress_level=compression_level)


@port("image::encode_jpeg(Tensor data, int quality) -> Tensor")
def encode_jpeg(data: Tensor, quality: int) -> Tensor:
    return _encode(data, "JPEG", quality=quality)
