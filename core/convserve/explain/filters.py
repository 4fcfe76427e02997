"""The first layer's filters in the shape that the source gave them."""

import numpy as np
from numpy.typing import NDArray

from convserve.report import Layer


def as_images(weights: NDArray[np.float32], layer: Layer) -> NDArray[np.float32]:
    """[filters, height, width, channels], from the stored weights of the convolution `layer`.

    `optimize` may have made it read blocks of pixels, ordered row, column, channel, or made it a matrix product.
    """
    planes = weights if weights.ndim == 4 else weights.T[:, :, None, None]
    count, depth, rows, columns = planes.shape
    (down, across), (height, width) = layer["stride"], layer["kernel"]
    channels = (layer["input_shape"] or [depth])[0]
    if depth != down * across * channels:
        return planes.transpose(0, 2, 3, 1)
    blocks = planes.reshape(count, down, across, channels, rows, columns).transpose(0, 4, 1, 5, 2, 3)
    top, left = -layer["padding"][0][0] % down, -layer["padding"][1][0] % across  # zeros that fill the first block
    return blocks.reshape(count, rows * down, columns * across, channels)[:, top : top + height, left : left + width]
