"""The evaluation page's charts and images, as `<img>` elements that need no other file."""

import base64
import html
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from convserve.imaging.decode import Pixels

Curve = Sequence[tuple[float, float]]

THUMBNAIL_PX = 128


def line_chart(curves: Mapping[str, Curve], across: str, up: str, percent: bool = False, ideal: bool = False) -> str:
    """`percent` formats the vertical axis. `ideal` draws the diagonal of a chart whose axes both run from 0 to 1."""
    figure = Figure(figsize=(5.2, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.grid(alpha=0.3)
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) <= 40 else "", markersize=4, label=name)
    if ideal:
        axes.plot((0, 1), (0, 1), "--", color="grey", linewidth=1, label="perfectly calibrated", zorder=1)
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return _element(file, "svg+xml", f"{up} against {across}", "chart")


def thumbnail(pixels: Pixels, description: str) -> str:
    """uint8 [H, W, 1 or 3]. A small image stays as it is, and the browser enlarges it."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    file = io.BytesIO()
    image.save(file, "PNG")
    return _element(file, "png", description, "pixels")


def filter_image(weights: NDArray[np.float32], number: int) -> str:
    """One filter, [H, W, C], with 0 as mid-grey. Channels that are not colours are averaged."""
    shown = weights if weights.shape[2] == 3 else weights.mean(axis=2, keepdims=True)
    return thumbnail((127.5 + 127.5 * shown / (np.abs(shown).max() or 1)).astype(np.uint8), f"filter {number}")


def _element(file: io.BytesIO, kind: str, description: str, style: str) -> str:
    address = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img class="{style}" alt="{html.escape(description)}" src="{address}">'
