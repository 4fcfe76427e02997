"""Networks that the user trained: one that their own code builds, or a torchvision architecture."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch
import torchvision  # type: ignore[import-untyped]
from torch import nn

from convserve.errors import ModelError
from convserve_export.from_torch.calls import parse_call
from convserve_export.from_torch.source import TorchSource
from convserve_export.from_torch.timm import with_imagenet_ids
from convserve_export.from_torch.weights import Weights
from convserve_export.spec import ExportSpec, crop_fraction

# These two have extra heads that only training uses, and may rescale their input in a way that weights do not show.
_INCEPTIONS = {"googlenet": ("aux1.", "aux2."), "inception_v3": ("AuxLogits.",)}


def load_own(place: str, call: str, given: ExportSpec, weights: Weights | None) -> TorchSource:
    """`place` is a Python file or a module's name. `call` is a class, function or network in it: `Net(width=2)`."""
    name, arguments, options = parse_call(call)
    title = f"{Path(place).name}:{name}"
    given.resolve(title, {})  # a missing option should show before anyone's code runs

    def build(seed: int) -> nn.Module:
        with _users_code(title, place), torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            module = _import(place)
            if not hasattr(module, name):
                raise ModelError(f"{place} has nothing called {name}")
            found = getattr(module, name)
            network = found if isinstance(found, nn.Module) else found(*arguments, **options)
        if not isinstance(network, nn.Module):
            raise ModelError(f"{title} gives a {type(network).__name__}, not a torch.nn.Module")
        return _unwrapped(network)

    source = TorchSource.of(build(seed=0), given, ExportSpec(), title, {"source": title})
    if weights:
        return weights.load_into(source)
    if not all(map(torch.equal, source.network.parameters(), build(seed=1).parameters())):
        raise ModelError(f"{title} has random weights; give the trained ones with --weights FILE")
    return source


def load_live(network: object, given: ExportSpec) -> TorchSource:
    """A network in the caller's hands. It says nothing about its classes or the pixels that it was trained on."""
    if not isinstance(network, nn.Module):
        raise ModelError(f"the source is a {type(network).__name__}; give a torch.nn.Module, a path or a model's name")
    title = type(network := _unwrapped(network)).__name__
    return TorchSource.of(network, given, ExportSpec(), title, {"source": title})


def load_torchvision(call: str, given: ExportSpec, weights: Weights | None) -> TorchSource:
    """`call` is `resnet18`, or `resnet18(...)` with arguments. Without `weights`, torchvision's own are downloaded."""
    name, arguments, options = parse_call(call)
    title = f"torchvision/{name}"
    if name not in torchvision.models.list_models(torchvision.models) or arguments:
        raise ModelError(f"{call} is not a torchvision classifier; those look like torchvision/resnet18")
    editions = torchvision.models.get_model_weights(name).__members__
    if not (pretrained := editions.get(options.pop("weights", None) or "DEFAULT")):
        raise ModelError(f"{title} has the weights {', '.join(editions)}; for a file of your own, use --weights")
    recipe = pretrained.transforms()
    (crop,), (scaled,) = recipe.crop_size, recipe.resize_size
    published = ExportSpec(
        size=(crop, crop), resize="crop", crop_fraction=crop_fraction(crop, scaled), filter=recipe.interpolation.value
    )
    if not weights:
        labels = with_imagenet_ids(pretrained.meta["categories"])
        published = replace(published, labels=labels, mean=recipe.mean, std=recipe.std)
        with _users_code(title):
            network = torchvision.models.get_model(name, weights=pretrained, **options)
        return TorchSource.of(network, given, published, title, {"source": f"{title}, {pretrained.name}"})

    published = weights.training_args(given).stated().merge(published)
    classes, unused = len(given.merge(published).resolve(title, {})[0].labels), _INCEPTIONS.get(name, ())
    if name in _INCEPTIONS:
        if "transform_input" not in options:
            raise ModelError(
                f"write '{title}(transform_input=True)' if training began from torchvision's weights, "
                "and False if it began from scratch; the weights do not show which"
            )
        options = {"aux_logits": False, "init_weights": False} | options

    def build(outputs: int) -> nn.Module:
        with _users_code(title):
            network: nn.Module = torchvision.models.get_model(name, **{"num_classes": outputs} | options)
        return network

    source = TorchSource.of(weights.build_network(build, classes, unused), given, published, title, {"source": title})
    return weights.load_into(source, unused)


def _unwrapped(network: nn.Module) -> nn.Module:
    """Without what spreads it over devices, and without torch.compile."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(network.module)
    return _unwrapped(inner) if (inner := getattr(network, "_orig_mod", None)) is not None else network


def _import(place: str) -> ModuleType:
    """A fresh copy each time, so that a network made at the top level is made again."""
    spec = (
        importlib.util.spec_from_file_location("_exported_model", place)
        if place.endswith(".py")
        else importlib.util.find_spec(place)
    )
    if spec is None or spec.loader is None or not Path(spec.origin or "").is_file():
        raise ModelError(f"{place} is neither a Python file nor a module")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _users_code(title: str, place: str = "") -> Iterator[None]:
    """Imports work as they do under `python FILE` or `python -m MODULE`, and a failure is one line."""
    before = sys.path, sys.argv
    sys.path, sys.argv = [str(Path(place).resolve().parent), str(Path.cwd()), *sys.path] if place else sys.path, [place]
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"cannot build {title}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    finally:
        sys.path, sys.argv = before
