"""From stored samples to the colours that a person sees: 8 bits, on white, in sRGB."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngImageFile

from convserve.errors import UnsupportedImageError
from convserve.imaging.cicp import Cicp

Profile = bytes | Cicp | None  # an ICC profile, code points, or nothing, which means sRGB

MODES = {1: "L", 3: "RGB", 4: "CMYK"}


def rescale_transparent_colour(image: Image.Image) -> None:
    """Pillow scales a PNG's samples to 8 bits, but not the one colour that stands for transparent. Call before load."""
    if isinstance(image, PngImageFile) and image.tile and (key := image.info.get("transparency")) is not None:
        match image.tile[0].args:
            case "L;2":
                image.info["transparency"] = key * 85
            case "L;4":
                image.info["transparency"] = key * 17
            case "RGB;16B":
                image.info["transparency"] = tuple(sample >> 8 for sample in key)


def is_flat(image: Image.Image) -> bool:
    """Whether `flatten` has nothing to do."""
    return image.mode in MODES.values() and not image.has_transparency_data


def flatten(image: Image.Image) -> Image.Image:
    """The image with 8 bits a sample and no transparency, in its own colour space: mode L, RGB or CMYK."""
    if image.mode in ("I", "F"):
        raise UnsupportedImageError(
            "the image holds signed, 32-bit or floating-point samples, which have no fixed black and white; "
            "save it with 8 or 16 unsigned bits"
        )
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these instead of scaling
        samples = np.asarray(image)
        grey = (samples >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[samples == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image if image.mode in ("LA", "RGBA") else image.convert(mode + "A")
        image = Image.new(mode, image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == mode else image.convert(mode)


def to_srgb(pixels: NDArray[np.uint8], profile: Profile, channels: int) -> NDArray[np.uint8]:
    """[H, W, C] pixels of a flattened image, under its profile, as sRGB (`channels` 3) or grey (1)."""
    if isinstance(profile, Cicp):
        pixels, profile = pixels if profile.is_srgb else profile.to_srgb(pixels), None
    height, width, stored = pixels.shape
    transform = _transform(profile, MODES[stored]) if profile else None
    if transform is None and stored == channels:
        return pixels
    image = Image.frombytes(MODES[stored], (width, height), pixels.tobytes())
    if transform is not None:
        image = transform.apply(image)
    return np.atleast_3d(np.asarray(image.convert(MODES[channels])))


@functools.lru_cache(maxsize=16)  # building one costs more than applying it, and cameras repeat theirs
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do: the profile is sRGB, or is broken or for another mode, as viewers do."""
    try:
        # NOCACHE: lcms' one-pixel cache would be shared between the threads that use this transform.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":  # sRGB goes by many names and files, so try the profile on a lattice of colours
        lattice = np.mgrid[0:256:17, 0:256:17, 0:256:17].T.reshape(64, 64, 3)
        if np.abs(transform.apply(Image.fromarray(lattice.astype(np.uint8))) - lattice).max() <= 1:
            return None
    return transform
