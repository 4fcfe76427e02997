"""From stored samples to the colours that a person sees: 8 bits, on white, in sRGB."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from convserve.errors import UnsupportedImageError

_MODES = {1: "L", 3: "RGB", 4: "CMYK"}


def flatten(image: Image.Image) -> NDArray[np.uint8]:
    """Opaque uint8 [H, W, C] in the image's own colour space: grey (C = 1), RGB (3) or CMYK (4)."""
    if image.mode in ("I", "F"):
        raise UnsupportedImageError(
            "the image holds signed, 32-bit or floating-point samples, which have no fixed black and white; "
            "save it with 8 or 16 unsigned bits"
        )
    if image.mode.startswith("I;16"):
        samples = np.asarray(image)
        grey = (samples >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[samples == image.info["transparency"]] = 255
        return grey[..., None]
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        layer = image if image.mode in ("LA", "RGBA") else image.convert(mode + "A")
        image = Image.new(mode, image.size, "white")
        image.paste(layer, mask=layer)
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def to_srgb(pixels: NDArray[np.uint8], profile: bytes | None, channels: int) -> NDArray[np.uint8]:
    """What `flatten` gave, under its ICC profile, as sRGB (`channels` 3) or grey (1)."""
    height, width, stored = pixels.shape
    transform = _transform(profile, _MODES[stored]) if profile else None
    if transform is None and stored == channels:
        return pixels
    image = Image.frombytes(_MODES[stored], (width, height), pixels.tobytes())
    if transform is not None:
        image = transform.apply(image)
    return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))


@functools.lru_cache(maxsize=8)  # building one costs more than applying it, and cameras repeat theirs
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is broken or is for another mode: viewers then ignore it too."""
    try:
        # NOCACHE: lcms' one-pixel cache would be shared between the threads that use this transform.
        return ImageCms.buildTransform(
            io.BytesIO(profile),  # type: ignore[arg-type]
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except ImageCms.PyCMSError:
        return None
