"""Hugging Face `transformers` image classifiers, with the labels and preprocessing that they were published with.

Image processors differ in what their settings mean, so the preprocessing is found by watching the processor work.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from PIL import Image

from convserve.errors import ModelError, one_line
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve_export.from_torch.source import TorchSource
from convserve_export.from_torch.timm import with_imagenet_ids
from convserve_export.graph_edits import Floats
from convserve_export.spec import ExportSpec, crop_fraction

Process = Callable[[Image.Image], Floats]  # to normalised [H, W, C]

_FILTERS: dict[int, Literal["bilinear", "bicubic", "lanczos"]] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's
_MOST_GREY_LEVELS = 5  # of mean difference. A crop that rounds the other way gives about 3, and a wrong one over 10


def load_transformers(name: str, given: ExportSpec) -> TorchSource:
    """`name` is a hub name such as `microsoft/resnet-50`, or a folder that `save_pretrained` wrote."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub client, safetensors and transformers each raise their own
        cause = str(error).strip().splitlines()[0]
        raise ModelError(f"cannot load {name} as an image classifier: {cause}") from error
    if missing := sorted(loading["missing_keys"]):
        raise ModelError(f"{name} is not a trained classifier: it has no weights for {', '.join(missing[:3])}")
    config = network.config
    if config.problem_type == "regression" and config.num_labels > 1 and not given.multi_label:
        raise ModelError(f"{name} is a regression model by its problem_type, so its outputs are not class scores")

    names = [config.id2label[index] for index in range(config.num_labels)]
    labels = None if names[0] == "LABEL_0" else with_imagenet_ids(names)  # a placeholder
    channels = given.channels or getattr(config, "num_channels", 3)
    complete = given.size and given.resize and given.mean and given.std
    published = ExportSpec(channels=channels) if complete else _preprocessing(name, channels, given)
    title = Path(name).resolve().name if Path(name).is_dir() else name
    published = replace(published, labels=labels, multi_label=config.problem_type == "multi_label_classification")
    return TorchSource.of(network, given, published, name, {"source": title})


def _preprocessing(name: str, channels: Literal[1, 3], given: ExportSpec) -> ExportSpec:
    try:
        processor: Any = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

        def process(image: Image.Image) -> Floats:
            batch = processor(image.convert("L" if channels == 1 else "RGB"), return_tensors="pt")["pixel_values"]
            return np.asarray(batch[0].permute(1, 2, 0), np.float32)

        resample = getattr(processor, "resample", None)
        if not (resize_filter := given.filter or _FILTERS.get(resample or 0)):
            raise ValueError("it resizes with a filter that convserve lacks; --filter bilinear comes closest")
        return _imitate(process, channels, resize_filter)
    except Exception as error:
        raise ModelError(
            f"convserve cannot reproduce the preprocessing of {name} ({one_line(error)[:200]}); "
            "give it with --size, --resize, --mean and --std"
        ) from error


def _imitate(
    process: Process, channels: Literal[1, 3], resize_filter: Literal["bilinear", "bicubic", "lanczos"]
) -> ExportSpec:
    """Normalisation and channel order from plain colours, and the resize rule that comes closest on a wide image."""
    black, white, red = (process(Image.new("RGB", (512, 512), colour)) for colour in ("black", "white", "red"))
    height, width, _ = black.shape
    low, span = black[height // 2, width // 2].astype(float), (white - black)[height // 2, width // 2].astype(float)
    bgr = channels == 3 and bool(((red[height // 2, width // 2] - low) / span).argmax() == 2)
    order = slice(None, None, -1 if bgr else 1)

    patches = np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)
    image = Image.fromarray(patches).resize((2 * height, height), Image.Resampling.BICUBIC)
    seen = (255 * (process(image) - low) / span)[..., order]
    if seen.shape != black.shape:
        raise ValueError("its output size depends on the image")
    rules = [
        ResizeRule(height=height, width=width, channels=channels, mode=mode, crop_fraction=share, filter=resize_filter)
        for mode in ("crop", "stretch")
        for share in (crop_fraction(height, scaled) for scaled in range(height, 3 * height // 2 + 1))
    ]
    errors = [float(np.abs(to_pixels(image, rule) - seen).mean()) for rule in rules]
    if not min(errors) <= _MOST_GREY_LEVELS:
        raise ValueError(f"the closest crop or stretch is {min(errors):.0f} grey levels off")
    mean, std = (values[order].round(6).tolist() for values in (-low / span, 1 / span))
    return replace(ExportSpec.of(rules[errors.index(min(errors))]), mean=mean, std=std, bgr=bgr)
