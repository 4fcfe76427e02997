"""What must be known about a network besides its weights: its classes, and the pixels that it expects."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import JsonValue, ValidationError

from convserve.errors import ModelError
from convserve.model.card import ModelCard, ResizeRule
from convserve.model.labels import Labels
from convserve_export.size import Size, format_size

_RULE_OPTIONS = {
    **{"width": "--size", "height": "--size", "channels": "the number of channels"},
    **{"mode": "--resize", "crop_fraction": "--crop-fraction", "filter": "--filter"},
}


@dataclass(frozen=True)
class ExportSpec:
    """As a source publishes them, or as the user gives them. None is not known."""

    labels: Labels | None = None
    size: Size | None = None
    channels: Literal[1, 3] | None = None
    resize: Literal["crop", "stretch", "pad"] | None = None
    crop_fraction: float | None = None
    filter: Literal["bilinear", "bicubic", "lanczos"] | None = None
    mean: list[float] | None = None  # red, green and blue, or one for all; on a 0 to 1 scale
    std: list[float] | None = None
    bgr: bool | None = None
    multi_label: bool | None = None

    @classmethod
    def of(cls, rule: ResizeRule) -> Self:
        return cls(None, (rule.width, rule.height), rule.channels, rule.mode, rule.crop_fraction, rule.filter)

    def merge(self, published: Self) -> Self:
        """This, with its gaps filled from `published`."""
        if self.resize not in (None, published.resize):  # the fraction belonged to the other mode
            published = replace(published, crop_fraction=None)
        return replace(published, **{key: value for key, value in vars(self).items() if value is not None})

    def taken_from(self, published: Self) -> set[str]:
        """The fields that `merge` fills."""
        merged = vars(self.merge(published))
        return {key for key, value in vars(self).items() if value is None and merged[key] is not None}

    def resolve(self, name: str, provenance: dict[str, JsonValue]) -> tuple[ModelCard, list[float], list[float]]:
        """The card, and a mean and a deviation for each channel. Labels, size and normalisation are never guessed."""
        if not (self.labels and self.size and self.mean and self.std):
            raise ModelError(self._missing(name))
        rule = self.resize_rule(name)
        if rule.channels == 1 and (self.bgr or len(set(self.mean)) > 1 or len(set(self.std)) > 1):
            raise ModelError(f"{name} takes grey images; give one number each for --mean and --std, and no --bgr")
        card = ModelCard(
            labels=self.labels.names,
            class_ids=self.labels.ids,
            resize=rule,
            multi_label=bool(self.multi_label),
            provenance=provenance,
        )
        return card, (self.mean * 3)[: rule.channels], (self.std * 3)[: rule.channels]

    def resize_rule(self, name: str) -> ResizeRule:
        """Only now are the fields checked, so that an option can replace a value that convserve would refuse."""
        assert self.size
        try:
            return ResizeRule(
                width=self.size[0],
                height=self.size[1],
                channels=self.channels or 3,
                mode=self.resize or "crop",
                crop_fraction=1 if self.crop_fraction is None else self.crop_fraction,
                filter=self.filter or "bilinear",
            )
        except ValidationError as error:
            faults = [
                f"{_RULE_OPTIONS[str(fault['loc'][0])]} is {fault['input']!r} ({fault['msg'].lower()})"
                for fault in error.errors()
            ]
            raise ModelError(
                f"convserve cannot reproduce the preprocessing of {name}: {' and '.join(faults)}; give another value"
            ) from None

    def _missing(self, name: str) -> str:
        normalised = self.mean and self.std
        gaps = {
            "what its classes are called": None if self.labels else "--labels FILE",
            "what size of image it takes": None if self.size else "--size WxH",
            "how its pixels are normalised": None if normalised else "--mean R,G,B --std R,G,B",
        }
        missing = {gap: option for gap, option in gaps.items() if option}
        message = f"{name} does not say {' or '.join(missing)}; add {' '.join(missing.values())}"
        if not normalised:
            message += (
                ". Pixels from 0 to 1 are --mean 0 --std 1; from -1 to 1, --mean 0.5 --std 0.5; from 0 to 255, "
                "--mean 0 --std 1/255; ImageNet's are --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
            )
        return message


def crop_fraction(kept: int, scaled: int) -> float:
    """Rounded down, so that the resize rule's `kept / fraction` comes to `scaled`, and not to a hair less."""
    fraction = 10_000 * kept // scaled / 10_000
    return fraction if kept / fraction >= scaled else fraction - 1e-5


def describe_view(rule: ResizeRule, typical: Size | None = None) -> str:
    """One sentence on what the model sees of an image. `typical` is the size of the data's images, if known."""
    width, height = typical or (4, 3)
    mismatch = max(width * rule.height, height * rule.width) / min(width * rule.height, height * rule.width)
    kept = rule.crop_fraction
    share = {"crop": kept**2 / mismatch, "stretch": kept**2, "pad": kept * min(1, kept * mismatch)}[rule.mode]
    done = {"crop": "cropped", "stretch": "stretched", "pad": "padded with grey"}[rule.mode]
    size = format_size((rule.width, rule.height))
    if rule.mode != "crop" and kept == 1:
        return f"The model sees the whole of each image, {done} to {size}."
    example = f"a {format_size(typical)} image" if typical else "a 4:3 photo"
    return f"The model sees the middle of each image, {done} to {size}: {share:.0%} of {example}."


def describe_input(
    rule: ResizeRule, mean: Sequence[float], std: Sequence[float], bgr: bool, taken: Collection[str]
) -> list[str]:
    """The preprocessing as options, and which of them the source stated. `taken` names fields of ExportSpec."""

    def numbers(values: Sequence[float]) -> str:
        return ",".join(f"{value:.4g}".replace("0.003922", "1/255") for value in values)

    options = {
        "size": f"--size {format_size((rule.width, rule.height))}",
        "resize": f"--resize {rule.mode}",
        "crop_fraction": f"--crop-fraction {rule.crop_fraction:.4g}",
        "filter": f"--filter {rule.filter}",
        "mean": f"--mean {numbers(mean)}",
        "std": f"--std {numbers(std)}",
        **({"channels": "--grey"} if rule.channels == 1 else {"bgr": "--bgr" if bgr else "--rgb"}),
    }
    stated = [text for field, text in ({"labels": "the labels"} | options).items() if field in taken]
    return [
        describe_view(rule),
        f"Images: {' '.join(options.values())}",
        f"Taken from the source: {', '.join(stated) or 'nothing'}",
    ]


def parse_channel_values(option: Literal["--mean", "--std"], text: str) -> list[float]:
    """One or three numbers on a 0 to 1 scale, each of which may be a fraction: "0.5", "[104/255, 117/255, 0.48]"."""
    try:
        parts = [part.partition("/") for part in re.split(r"\s*[,;]\s*|\s+", text.strip("[]() ,"))]
        values = [float(above) / float(below if slash else 1) for above, slash, below in parts]
    except (ValueError, ZeroDivisionError):
        values = []
    if len(values) not in (1, 3):
        raise ModelError(f"{option} is {text!r}; give one number, or three as in 0.485,0.456,0.406")
    for value in values:
        if option == "--std" and not value > 0:
            raise ModelError(f"--std has {value:g}, but pixels are divided by it; it must be above 0")
        if not abs(value) <= 2:
            raise ModelError(f"{option} has {value:g}, but is on a 0 to 1 scale; for grey levels write {value:g}/255")
    return values
