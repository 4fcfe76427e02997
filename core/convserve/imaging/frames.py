"""The first frame of a file, opened by the library that suits its format: header read, pixels not yet decoded.

The libraries are imported when first needed, so a server that only sees JPEGs starts sooner and holds less memory.
None of Pillow's or pillow-heif's settings is left changed, as the program around us may rely on them.
"""

import contextlib
import functools
import io
import math
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from convserve.cpus import cpu_budget
from convserve.imaging import colour, containers
from convserve.imaging.cicp import Cicp

# From these sizes on, libvips gains more than it spends on setting up and on each row.
_LARGE_PNG_SIDE, _LARGE_WEBP_PIXELS = 512, 1_000_000
_LONGEST_PNG_SIDE = 1_000_000  # beyond it, libvips would call a file damaged that is only too large
_THREAD_BYTES = 128 << 20  # of address space: glibc maps this much to find a new thread its heap
STRIP_PIXELS = 1 << 17  # small enough to stay in the CPU's cache
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP(VP8|.{0,2}$)",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,8}?avi[fs])",
    "HEIF": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "GIF": rb"GIF8[79]a(?![\t\n\r -~]{7})",  # no width and height are also words
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",  # with the size of its header, as plain text may start with BM
    "TIFF": rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0",
}
_settings_lock = threading.Lock()
_threads = functools.cache(cpu_budget)
_first_process_to_read_large_webp = functools.cache(os.getpid)


class Reduced(NamedTuple):
    pixels: NDArray[np.uint8]  # [H, W, C] in grey, RGB or CMYK
    step: tuple[float, float]  # how many full-size pixels each one spans, across and down


class Frame(NamedTuple):
    width: int
    height: int
    exif: bytes | None
    profile: colour.Profile
    held_bytes: int  # the most that the decoder holds, however far it shrinks
    decode: Callable[[int], Reduced]  # given 1, 2, 4 or 8 to shrink by


def format_of(data: bytes) -> str | None:
    """No library sees bytes that are not in one of these formats, and none is left to guess the format."""
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)


def require_memory(held_bytes: int) -> None:
    """Raise MemoryError unless a decoder could have this much now, beside its threads. No page is touched."""
    np.empty(held_bytes + _THREAD_BYTES, np.uint8)


def open_frame(data: bytes, format: str) -> Frame:
    """Pillow's readers are called directly, as `Image.open` would apply Pillow's size limit in place of ours."""
    match format:
        case "JPEG":
            return _open_jpeg(data)
        case "PNG":
            return _open_png(data)
        case "WebP":
            return _open_webp(data)
        case "AVIF":
            return _open_avif(data)
        case "HEIF":
            return _open_heif(data)
        case "GIF":
            return _open_gif(data)
        case "BMP":
            from PIL.BmpImagePlugin import BmpImageFile

            return from_pillow(BmpImageFile(io.BytesIO(data)), full_size_bytes=5)
    return _open_tiff(data)


def from_pillow(image: Image.Image, full_size_bytes: int = 16) -> Frame:
    """`full_size_bytes` is the most that its reader holds for each pixel."""

    def decode(shrink: int) -> Reduced:
        image.load()
        if colour.is_flat(image) or image.width * image.height <= STRIP_PIXELS:
            return Reduced(_flat_pixels(image, shrink), (shrink, shrink))
        return _in_strips(image.size, shrink, strip)

    def strip(top: int, rows: int) -> Image.Image:  # `crop` would apply Pillow's size limit
        return image.resize((image.width, rows), Image.Resampling.NEAREST, (0, top, image.width, top + rows))

    profile = _profile(image.info) if image.mode != "LAB" else None
    return Frame(*image.size, image.info.get("exif"), profile, image.width * image.height * full_size_bytes, decode)


def _open_jpeg(data: bytes) -> Frame:
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(io.BytesIO(data))

    def decode(shrink: int) -> Reduced:
        image.draft(None, (image.width // shrink, image.height // shrink))
        return Reduced(_flat_pixels(image, 1), (shrink, shrink))

    return from_pillow(image, 9 if "progressive" in image.info else 0)._replace(decode=decode)


def _open_png(data: bytes) -> Frame:
    width, height, _, _, interlaced = struct.unpack_from(">IIHH?", data, 16)
    if min(width, height) >= _LARGE_PNG_SIDE and max(width, height) <= _LONGEST_PNG_SIDE:
        frame = _open_with_vips("png", data, full_size_bytes=9 if interlaced else 0)
    else:
        from PIL.PngImagePlugin import PngImageFile

        image = PngImageFile(io.BytesIO(data))
        colour.rescale_transparent_colour(image)
        frame = from_pillow(image)
    chunks = containers.png_chunks(data)
    if len(codes := chunks.get(b"cICP", b"")) == 4:  # it outranks an ICC profile
        frame = frame._replace(profile=Cicp(codes[0], codes[1], full_range=bool(codes[3])))
    return frame._replace(exif=chunks.get(b"eXIf"))


def _open_webp(data: bytes) -> Frame:
    # Lossless pixels and transparency are held at full size. Only lossy pixels shrink as they are decoded.
    frame = _open_with_vips("webp", data, full_size_bytes=1 if data[12:16] == b"VP8 " else 7)
    is_small = frame.width * frame.height < min(_LARGE_WEBP_PIXELS, Image.MAX_IMAGE_PIXELS or math.inf)
    # For WebP alone libvips starts a thread, and in a forked process it would wait for that thread for ever.
    if is_small or _first_process_to_read_large_webp() != os.getpid():
        from PIL.WebPImagePlugin import WebPImageFile

        return from_pillow(WebPImageFile(io.BytesIO(data)), full_size_bytes=24)

    def decode(shrink: int) -> Reduced:
        require_memory(frame.held_bytes)  # GLib ends the process if it cannot start that thread
        small = _open_with_vips("webp", data, 0, f",scale={1 / shrink},memory=true")  # not in a temporary file
        return Reduced(small.decode(1).pixels, (frame.width / small.width, frame.height / small.height))

    return frame._replace(decode=decode)


def _open_avif(data: bytes) -> Frame:
    from PIL import AvifImagePlugin

    with _setting(AvifImagePlugin, "DEFAULT_MAX_THREADS", _threads()):
        frame = from_pillow(AvifImagePlugin.AvifImageFile(io.BytesIO(data)), full_size_bytes=24)
    return frame._replace(profile=frame.profile or containers.nclx(data))


def _open_heif(data: bytes) -> Frame:
    import pillow_heif

    with _setting(pillow_heif.options, "DECODE_THREADS", _threads()):
        file = pillow_heif.open_heif(data, remove_stride=False)
    image = file[file.primary_index]
    width, height = image.size

    def decode(shrink: int) -> Reduced:
        containers.check_tiles(data)
        image.load()  # which may correct the size
        pixels, _ = _in_strips(image.size, shrink, strip)
        return Reduced(pixels, (shrink * width / image.size[0], shrink * height / image.size[1]))

    def strip(top: int, rows: int) -> Image.Image:
        samples = memoryview(image.data)[top * image.stride :]
        return Image.frombytes(image.mode, (image.size[0], rows), samples, "raw", image.mode, image.stride)

    # No EXIF, since libheif turns the image upright.
    return Frame(width, height, None, _profile(image.info), width * height * 24, decode)


def _open_gif(data: bytes) -> Frame:
    from PIL.GifImagePlugin import GifImageFile

    class FirstFrameOnly(GifImageFile):
        """Making ready for the next frame would take a full-size copy, under Pillow's size limit."""

        disposal_method = property(lambda self: 0, lambda self, method: None)

    return from_pillow(FirstFrameOnly(io.BytesIO(data)), full_size_bytes=2)


def _open_tiff(data: bytes) -> Frame:
    from PIL.TiffImagePlugin import TiffImageFile

    class WithoutSizeLimit(TiffImageFile):
        def load_prepare(self) -> None:
            self.im = Image.new(self.mode, self._tile_size, None).im
            ImageFile.ImageFile.load_prepare(self)

    return from_pillow(WithoutSizeLimit(io.BytesIO(data)))  # it turns itself upright


def _open_with_vips(format: str, data: bytes, full_size_bytes: int, options: str = "") -> Frame:
    from convserve.imaging.vips import LazyImage

    image = LazyImage(format, data, options)
    size = image.width, image.height

    def strip(top: int, rows: int) -> Image.Image:
        samples = image.rows(top, rows)
        return Image.fromarray(samples[..., 0] if image.bands == 1 else samples)

    exif, profile = image.metadata(b"exif-data"), image.metadata(b"icc-profile-data")
    held_bytes = image.width * image.height * full_size_bytes + image.cache_bytes
    return Frame(*size, exif, profile, held_bytes, lambda shrink: _in_strips(size, shrink, strip))


def _in_strips(size: tuple[int, int], shrink: int, strip: Callable[[int, int], Image.Image]) -> Reduced:
    """Flatten and shrink a few rows at a time, so that neither needs a full-size copy."""
    width, height = size
    rows = shrink * max(1, STRIP_PIXELS // (width * shrink))
    for top in range(0, height, rows):
        part = _flat_pixels(strip(top, min(rows, height - top)), shrink)
        if top == 0:  # a list of parts would lie between the freed strips, and keep the heap from reusing them
            pixels = np.empty((-(-height // shrink), *part.shape[1:]), np.uint8)
        pixels[top // shrink :][: len(part)] = part
    return Reduced(pixels, (shrink, shrink))


def _flat_pixels(image: Image.Image, shrink: int) -> NDArray[np.uint8]:
    flat = colour.flatten(image)
    return np.atleast_3d(np.asarray(flat.reduce(shrink) if shrink > 1 else flat))


def _profile(info: dict[Any, Any]) -> colour.Profile:
    if isinstance(icc := info.get("icc_profile"), bytes):
        return icc
    if nclx := info.get("nclx_profile"):
        return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    return None


@contextlib.contextmanager
def _setting(module: ModuleType, name: str, value: int) -> Iterator[None]:
    """The AVIF and HEIF readers take their thread count from a global, which they read only as they open a file."""
    with _settings_lock:
        before = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, before)
