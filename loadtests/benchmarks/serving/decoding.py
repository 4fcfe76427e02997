"""Large files of each format: convserve's way to a model's input against the usual Pillow recipe, on one core."""

import io
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convserve.datasets import image_files
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule

FORMATS: dict[str, dict[str, Any]] = {
    "JPEG": {"format": "JPEG", "quality": 90},
    "progressive JPEG": {"format": "JPEG", "quality": 90, "progressive": True},
    "PNG": {"format": "PNG", "compress_level": 1},
    "WebP": {"format": "WEBP", "method": 0},
}
RULE = ResizeRule(height=224, width=224, mode="crop", crop_fraction=0.95, filter="bicubic")  # ResNet-18's
TURNS = 9


def widest_photo(data: Path) -> Image.Image:
    photos = [Image.open(io.BytesIO(file.read_bytes())) for file in image_files(data / "photos")]
    return max(photos, key=lambda photo: photo.width).convert("RGB")


def saved(image: Image.Image, options: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    image.save(file, **options)
    return file.getvalue()


def race_decoders(photo: Image.Image) -> list[dict[str, Any]]:
    """Raw results by format. The process that decodes is pinned to a core before any library counts the cores."""
    pinned = (0, {min(os.sched_getaffinity(0))})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.sched_setaffinity, pinned) as one_core:
        return [
            {"format": name, "size": photo.size, **one_core.submit(_compare, saved(photo, options)).result()}
            for name, options in FORMATS.items()
        ]


def _compare(file: bytes) -> dict[str, float]:
    ways = {"pillow_ms": partial(_usual_recipe, file), "convserve_ms": partial(to_pixels, file, RULE)}
    theirs, ours = (way().astype(float) for way in ways.values())
    times: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * TURNS:
        started = time.perf_counter()
        ways[name]()
        times[name].append(1000 * (time.perf_counter() - started))
    figures = {name: statistics.median(values) for name, values in times.items()}
    figures |= {"file_mb": len(file) / 1e6, "grey_levels_apart": float(np.abs(ours - theirs).mean())}
    return {name: round(value, 2) for name, value in figures.items()}


def _usual_recipe(file: bytes) -> Pixels:
    """As the peers do it, for a landscape image."""
    image, size = Image.open(io.BytesIO(file)).convert("RGB"), RULE.height
    height = int(size / RULE.crop_fraction)
    width = int(height * image.width / image.height)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.asarray(
        image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))
    )
