"""Pretrained timm models, with the preprocessing and labels that they were published with."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]
from timm.layers import to_2tuple  # type: ignore[attr-defined]
from timm.models import resolve_model_input_args
from torch import nn

from convserve.errors import ModelError
from convserve.model.card import ResizeRule
from convserve.model.labels import Labels
from convserve_export.from_torch.calls import parse_call
from convserve_export.from_torch.source import TorchSource
from convserve_export.from_torch.weights import Weights
from convserve_export.size import Size
from convserve_export.spec import ExportSpec

_RESIZE_MODES: dict[str, Any] = {"center": "crop", "squash": "stretch"}


def load_timm(call: str, given: ExportSpec = ExportSpec(), weights: Weights | None = None) -> TorchSource:  # noqa: B008 - frozen
    """`call` is a name as timm or the Hugging Face hub spells it: `resnet18`, `timm/resnet18.a1_in1k`, `owner/model`.
    Arguments for `timm.create_model` may follow, as in `resnet18(global_pool="max")`.

    With `weights`, labels must be `given`, and so must the normalisation unless timm's training script saved them.
    """
    is_folder = Path(call.removeprefix("local-dir:")).is_dir()  # whose name may hold brackets
    name, arguments, options = (call, [], {}) if is_folder else parse_call(call)
    if arguments:
        raise ModelError(f"name each argument of {name}, as in '{name}(global_pool=\"max\")'")
    if weights:
        return _load_trained(name, options, given, weights)
    stated = _stated_by(options)
    network = create_pretrained(name, **_at_size(name, options, given.merge(stated).size))
    config = published_config(network)
    published = stated.merge(
        replace(_preprocessing(config), labels=_classes(network), mean=list(config["mean"]), std=list(config["std"]))
    )
    provenance = {"source": config.get("hf_hub_id") or name, "license": config.get("license")}
    return TorchSource.of(network, given, published, name, provenance)


def _load_trained(name: str, options: dict[str, Any], given: ExportSpec, weights: Weights) -> TorchSource:
    args = weights.training_args(given)
    options = args.timm_options() | options
    stated = _stated_by(options).merge(args.stated())
    spec = given.merge(stated)
    if isinstance(args.model, str) and args.model.removeprefix("hf-hub:timm/").startswith(f"{timm_name(name)}."):
        name = args.model  # its tag, as in resnet18.a1_in1k, chose the preprocessing
    options = _at_size(name, options, spec.size) | {"pretrained": False, "in_chans": spec.channels or 3}

    def build(outputs: int | None) -> nn.Module:
        return _create(name, **{"num_classes": outputs} | options)

    network = weights.build_network(build, len(spec.labels.names)) if spec.labels else build(None)
    config = published_config(network)
    published = replace(_preprocessing(config), channels=spec.channels or 3)
    if args.are_timms:  # its script fills the gaps from the architecture, and averages the colours for grey images
        mean, std = ([fmean(config[key])] if spec.channels == 1 else list(config[key]) for key in ("mean", "std"))
        published = replace(published, mean=mean, std=std)
    source = TorchSource.of(network, given, stated.merge(published), name, {"source": config["architecture"]})
    return weights.load_into(source)


def _stated_by(options: dict[str, Any]) -> ExportSpec:
    """What arguments for `timm.create_model` say about the input."""
    sides = options.get("img_size")
    return ExportSpec(size=to_2tuple(sides)[::-1] if sides else None, channels=options.get("in_chans"))


def _at_size(name: str, options: dict[str, Any], size: Size | None) -> dict[str, Any]:
    """Networks that are built for one size, such as ViTs, take it as an argument. Others refuse that argument."""
    if size is None:
        return options
    with _loading(name):
        defaults = resolve_model_input_args(timm_name(name))
    is_sized = defaults["pretrained_cfg"].get("fixed_input_size") or "img_size" in defaults | options
    return options | {"img_size": size[::-1]} if is_sized else options


def imagenet_labels(subset: str = "imagenet-1k") -> Labels:
    imagenet = ImageNetInfo(subset)
    ids = imagenet.label_names()  # type: ignore[no-untyped-call]
    return Labels([imagenet.label_name_to_description(key).split(",")[0] for key in ids], ids)


def with_imagenet_ids(names: list[str]) -> Labels:
    """`names`, with WordNet ids if they are ImageNet's classes, so that `eval` can read folders named by id."""
    imagenet = imagenet_labels()
    same = sum(
        ours.lower() == theirs.split(",")[0].lower() for ours, theirs in zip(imagenet.names, names, strict=False)
    )
    return Labels(names, imagenet.ids if len(names) == len(imagenet.names) and same >= 0.99 * len(names) else None)


def timm_name(name: str) -> str:
    """The name as `timm.create_model` takes it."""
    repository = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    spelled = repository.removeprefix("timm/")
    is_listed = spelled in timm.list_models(include_tags=True) if "." in spelled else timm.is_model(spelled)
    if spelled.startswith("local-dir:") or is_listed:
        return spelled
    if "/" in spelled:
        return f"hf-hub:{spelled}"
    if "." in spelled or repository != name:  # the hub has more tags than any release of timm
        return f"hf-hub:timm/{spelled}"
    raise ModelError(f"{name} is neither a folder nor a timm model; a timm name looks like timm/resnet18.a1_in1k")


def create_pretrained(name: str, **options: Any) -> nn.Module:
    """The network with its published weights, which are downloaded on first use."""
    return _create(name, pretrained=True, **options)


def _create(name: str, **options: Any) -> nn.Module:
    with _loading(name):
        network: nn.Module = timm.create_model(timm_name(name), **options)
    return network.eval()


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub client, safetensors and timm each raise their own
        raise ModelError(f"cannot load {name}: {' '.join(str(error).split())}") from error


def published_config(network: nn.Module) -> dict[str, Any]:
    config: dict[str, Any] = network.pretrained_cfg  # type: ignore[assignment]
    return config


def resize_rule(name: str, config: dict[str, Any]) -> ResizeRule:
    """The rule of timm's own evaluation transform."""
    return _preprocessing(config).resize_rule(name)


def _preprocessing(config: dict[str, Any]) -> ExportSpec:
    channels, height, width = config["input_size"]
    return ExportSpec(
        size=(width, height),
        channels=channels,
        resize=_RESIZE_MODES.get(config["crop_mode"], config["crop_mode"]),
        crop_fraction=config["crop_pct"],
        filter=config["interpolation"],
    )


def _classes(network: nn.Module) -> Labels | None:
    config = published_config(network)
    if names := config.get("label_names"):
        ids = [str(names[key]) for key in sorted(names, key=int)] if isinstance(names, dict) else list(map(str, names))
        described = config.get("label_descriptions")
        return Labels([described.get(key, key) for key in ids], ids) if isinstance(described, dict) else Labels(ids)
    # timm infers ImageNet from the number of classes alone. That holds for its own models, not for other people's.
    subset = infer_imagenet_subset(network)
    is_timms = config.get("source") not in ("hf-hub", "local-dir") or (config.get("hf_hub_id") or "").startswith(
        "timm/"
    )
    return imagenet_labels(subset) if subset and is_timms else None
