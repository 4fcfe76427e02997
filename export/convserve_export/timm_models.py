"""Pretrained timm models, with the preprocessing and labels that they were published with."""

from typing import Any

import timm
from pydantic import ValidationError
from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]
from torch import nn

from convserve.card import ModelCard, ResizeRule, explain
from convserve.errors import ModelError
from convserve_export.source import Source

_RESIZE_MODES = {"center": "crop", "squash": "stretch"}


def load_timm(name: str) -> Source:
    """`name` is as timm or the Hugging Face hub spells it: `resnet18`, `timm/resnet18.a1_in1k`, `owner/model`."""
    network = create_pretrained(name)
    config = published_config(network)
    labels, class_ids = _classes(name, network)
    provenance = {"source": config.get("hf_hub_id") or name, "license": config.get("license")}
    card = ModelCard(labels=labels, class_ids=class_ids, resize=resize_rule(name, config), provenance=provenance)
    return Source(network, list(config["mean"]), list(config["std"]), card)


def timm_name(name: str) -> str:
    """The name as `timm.create_model` takes it."""
    spelled = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    if spelled.startswith("local-dir:") or timm.is_model(spelled):
        return spelled
    if "/" in spelled:
        return f"hf-hub:{spelled}"
    raise ModelError(f"{name} is neither a folder nor a timm model; a timm name looks like timm/resnet18.a1_in1k")


def create_pretrained(name: str, **options: Any) -> nn.Module:
    """The network with its published weights, which are downloaded on first use."""
    spelled = timm_name(name)
    try:
        network: nn.Module = timm.create_model(spelled, pretrained=True, **options)
    except Exception as error:  # the hub client, safetensors and timm each raise their own
        raise ModelError(f"cannot load {name}: {' '.join(str(error).split())}") from error
    return network.eval()


def published_config(network: nn.Module) -> dict[str, Any]:
    config: dict[str, Any] = network.pretrained_cfg  # type: ignore[assignment]
    return config


def resize_rule(name: str, config: dict[str, Any]) -> ResizeRule:
    """The rule of timm's own evaluation transform."""
    channels, height, width = config["input_size"]
    try:
        return ResizeRule(
            height=height,
            width=width,
            channels=channels,
            mode=_RESIZE_MODES.get(config["crop_mode"], config["crop_mode"]),
            crop_fraction=config["crop_pct"],
            filter=config["interpolation"],
        )
    except ValidationError as error:
        raise ModelError(f"convserve cannot reproduce the preprocessing of {name}: {explain(error)}") from None


def _classes(name: str, network: nn.Module) -> tuple[list[str], list[str] | None]:
    """Labels, and class ids where there are any."""
    config = published_config(network)
    if names := config.get("label_names"):
        ids = [str(names[key]) for key in sorted(names, key=int)] if isinstance(names, dict) else list(map(str, names))
        described = config.get("label_descriptions")
        return ([described.get(key, key) for key in ids], ids) if isinstance(described, dict) else (ids, None)
    # timm infers ImageNet from the number of classes alone. That holds for its own models, not for other people's.
    subset = infer_imagenet_subset(network)
    if subset and config.get("source") not in ("hf-hub", "local-dir"):
        imagenet = ImageNetInfo(subset)
        ids = imagenet.label_names()  # type: ignore[no-untyped-call]
        return [imagenet.label_name_to_description(key).split(",")[0] for key in ids], ids
    raise ModelError(
        f"{name} does not say what its classes are called; add label_names to its config.json, "
        f"or fit it to your own classes with `convserve train --arch {name}`"
    )
