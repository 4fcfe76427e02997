"""What other tools write about a model's input and classes in ONNX metadata.

The `Image.` keys are ONNX's own (docs/MetadataProps.md), where case counts in neither keys nor values. Azure Custom
Vision writes them and adds its own. Ultralytics writes `names` and `imgsz`.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Literal

from convserve.errors import ModelError
from convserve.model.labels import Labels, parse_labels
from convserve_export.size import Size, parse_size
from convserve_export.spec import ExportSpec

_CUSTOM_VISION = "customvision.preprocess."
_PIXEL_RANGES = {  # the mean and deviation that make each from pixels on a 0 to 1 scale
    "nominalrange_0_255": ([0.0], [1 / 255]),
    "normalized_0_1": ([0.0], [1.0]),
    "normalized_1_1": ([0.5], [0.5]),
    "nominalrange_16_235": ([-16 / 219], [1 / 219]),
}


def stated_in(metadata: Mapping[str, str]) -> ExportSpec:
    """What cannot be understood counts as not stated, so that the option for it is asked for."""
    stated = {key.lower(): value.strip().lower() for key, value in metadata.items()}
    pixel_format = stated.get("image.bitmappixelformat", "")
    mean, std = _PIXEL_RANGES.get(stated.get("image.nominalpixelrange", ""), (None, None))
    if stated.get("image.colorspacegamma") == "linear" or _normalises_further(stated):
        mean = std = None
    return ExportSpec(
        labels=_labels(metadata.get("names", "")),
        size=_size(stated),
        channels=1 if pixel_format == "gray8" else 3 if pixel_format in ("rgb8", "bgr8") else None,
        resize=_resize(stated.get(f"{_CUSTOM_VISION}resizemethod", "")),
        mean=mean,
        std=std,
        bgr={"bgr8": True, "rgb8": False}.get(pixel_format),
    )


def still_true(metadata: Mapping[str, str]) -> dict[str, str]:
    """Without the keys about the source's input and classes. In a model file, the card states those."""
    outdated = rf"image\..*|{re.escape(_CUSTOM_VISION)}.*|names|imgsz|batch"
    return {key: value for key, value in metadata.items() if not re.fullmatch(outdated, key.lower())}


def _labels(text: str) -> Labels | None:
    with contextlib.suppress(ValueError):
        return parse_labels(text)
    return None


def _size(stated: dict[str, str]) -> Size | None:
    sides = [stated.get(f"{_CUSTOM_VISION}target{side}", "") for side in ("width", "height")]
    with contextlib.suppress(ModelError):
        return parse_size(stated["imgsz"].strip("[]()"))[::-1] if "imgsz" in stated else parse_size("x".join(sides))
    return None


def _resize(method: str) -> Literal["crop", "stretch"] | None:
    return "stretch" if method == "stretch" else "crop" if method.startswith("byshorterside") else None


def _normalises_further(stated: dict[str, str]) -> bool:
    """Custom Vision does not say on which scale, or in which order of channels, its own mean and deviation are."""
    return any(
        float(number) != neutral
        for name, neutral in (("mean", 0), ("std", 1))
        for number in re.findall(r"\d+\.?\d*", stated.get(f"{_CUSTOM_VISION}normalize{name}", ""))
    )
