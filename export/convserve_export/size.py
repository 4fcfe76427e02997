"""`--size`, which is width by height wherever it is read or shown."""

import re

from convserve.errors import ModelError

Size = tuple[int, int]  # width, height

_LARGEST_SIDE = 4096


def parse_size(text: str) -> Size:
    """`224`, or `320x240`."""
    match = re.fullmatch(r"\s*(\d{1,9})(?:\s*[x,*\u00d7]\s*(\d{1,9}))?\s*", text.lower())
    size = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(0 < side <= _LARGEST_SIDE for side in size):
        raise ModelError(f"--size is {text!r}; give 224, or width and height as in 320x240, up to {_LARGEST_SIDE}")
    return size


def format_size(size: Size) -> str:
    return "{}x{}".format(*size)


def swap_advice(size: Size) -> str:
    """For a size that fits only the other way round."""
    return f"--size is width by height, so give --size {format_size(size[::-1])}"
