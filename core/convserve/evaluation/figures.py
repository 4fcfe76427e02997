"""The evaluation page's charts and images."""

import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from convserve.datasets import Sample
from convserve.html import Chart, Gallery, Thumbnail
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule

Curve = Sequence[tuple[float, float]]
Band = Sequence[tuple[float, float, float]]  # across, and the ends of a 95% interval there

THUMBNAIL_PX = 128


def line_chart(
    curves: Mapping[str, Curve], across: str, up: str, percent: bool = False, ideal: bool = False, band: Band = ()
) -> Chart:
    """`percent` formats the vertical axis. `ideal` draws the diagonal of a chart whose axes both run from 0 to 1."""
    figure = Figure(figsize=(4.6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=across, ylabel=up)
    axes.grid(alpha=0.3)
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) <= 40 else "", markersize=4, label=name)
    if band:
        places, lows, highs = np.transpose(band)
        axes.fill_between(places, lows, highs, alpha=0.15, label="95% interval")
    if ideal:
        axes.plot((0, 1), (0, 1), "--", color="grey", linewidth=1, label="perfectly calibrated", zorder=1)
    if all(isinstance(x, int) for points in curves.values() for x, _ in points):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return Chart.of(figure, f"{up} against {across}")


def thumbnail(pixels: Pixels) -> bytes:
    """A PNG of uint8 [H, W, 1 or 3]. A small image stays as it is, and the browser enlarges it."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def gallery(rule: ResizeRule, captioned: Iterable[tuple[Sample, str, str]]) -> Gallery:
    """Each sample as the model sees it, over its title, its caption and its file's name."""
    return Gallery(
        [
            Thumbnail(thumbnail(to_pixels(sample.source, rule)), title, caption, str(sample.path))
            for sample, title, caption in captioned
        ]
    )


def filter_image(weights: NDArray[np.float32]) -> bytes:
    """A PNG of one filter, [H, W, C], with 0 as mid-grey. Channels that are not colours are averaged."""
    shown = weights if weights.shape[2] == 3 else weights.mean(axis=2, keepdims=True)
    return thumbnail((127.5 + 127.5 * shown / (np.abs(shown).max() or 1)).astype(np.uint8))
