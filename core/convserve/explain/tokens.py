"""A transformer's tokens, put back on the grid of patches that they came from."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from convserve.report import Layer

Floats = NDArray[np.float32]


def token_maps(
    values: Floats, layer: Layer, earlier: Sequence[Layer]
) -> tuple[Literal["tokens", "attention"], Floats] | None:
    """The output of `layer` as [maps, rows, columns], or None if it holds no token for each patch.

    Tokens give a map for each channel. Attention gives a map of the keys for each query and, within that, each head.
    Tokens that are no patch, such as the class token, are taken to come first, and have no cell.
    """
    shape = [size for size in layer["output_shape"] or () if size > 1]
    if len(shape) < 2 or values.size != math.prod(shape):  # a rewrite may compute the class token alone
        return None
    for count, grid in reversed(_grids([*earlier, layer]).items()):
        if count in shape:
            is_attention = len(shape) > 2 and shape[-2:] == [count, count]
            tokens = values.reshape(shape)
            tokens = np.moveaxis(tokens, -2, 0) if is_attention else np.moveaxis(tokens, shape.index(count), -1)
            return "attention" if is_attention else "tokens", tokens[..., -math.prod(grid) :].reshape(-1, *grid)
    return None


def _grids(layers: Sequence[Layer]) -> dict[int, list[int]]:
    """For each number of tokens that the layers have made, the grid of its patches. The latest comes last."""
    grids: dict[int, list[int]] = {}
    shapes = {layer["name"]: layer["output_shape"] or [] for layer in layers}
    for layer in layers:
        shape = shapes[layer["name"]]
        if axes := layer.get("spatial_axes"):
            grid = [shape[axis] for axis in axes]
            grids.pop(math.prod(grid), None)
            grids[math.prod(grid)] = grid
        elif layer["op"] == "Concat":  # the patches are joined to a class token
            joined = (pair for name in layer["inputs"] for pair in zip(shapes.get(name, ()), shape, strict=False))
            grids |= {new: grids[old] for old, new in joined if 1 < old < new < 2 * old and old in grids}
    return grids
