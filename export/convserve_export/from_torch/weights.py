"""A user's weights, out of a state dict, a training checkpoint or a safetensors file. No code in the file is run."""

import argparse
import pickle
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from convserve.errors import ModelError
from convserve.model.card import explain
from convserve_export.from_torch.source import TorchSource
from convserve_export.from_torch.training_args import TrainingArgs

# Training scripts save their options and their best score beside the weights.
_PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, np.ndarray, np.dtype, np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]),
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)),
]
# torch.compile adds "_orig_mod." at any depth. DenseNet's published files have "norm.1" for today's "norm1".
_OTHER_SPELLINGS = re.compile(r"_orig_mod\.|(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")
_SAVE_ALONE = "save the weights alone, with torch.save(model.state_dict(), 'weights.pt')"


@dataclass(frozen=True)
class Weights:
    path: Path
    key: str | None = None  # which part of a checkpoint that holds several networks

    def load_into(self, source: TorchSource, unused: tuple[str, ...] = ()) -> TorchSource:
        """Every tensor must fit, and none may be left over, except those whose names start with one of `unused`."""
        stored = dict(_tensors(self._contents))
        wanted = source.network.state_dict()
        needed = {name for name in wanted if not name.endswith("num_batches_tracked")}  # old files have none
        prefix = self._prefix(stored, needed)
        found = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
        found = {name: tensor for name, tensor in found.items() if not name.startswith(unused)}
        faults = {
            "lacks": [name for name in wanted if name in needed and name not in found],
            "also has": [name for name in found if name not in wanted],
            "has": [
                f"{name} as {list(tensor.shape)}, not {list(wanted[name].shape)}"
                for name, tensor in found.items()
                if name in wanted
                and not torch.nn.parameter.is_lazy(wanted[name])
                and tensor.shape != wanted[name].shape
            ],
        }
        if any(faults.values()):
            listed = "; it ".join(f"{verb} {_some(names)}" for verb, names in faults.items() if names)
            raise ModelError(
                f"{self.path} does not fit the network: it {listed}. Check the architecture and the number of labels; "
                "for a network with layers of your own, give the code that builds it, as in model.py:Net"
            )
        source.network.load_state_dict(found, strict=False)
        source.card.provenance["weights"] = self.path.name
        return source

    @cached_property
    def training_args(self) -> TrainingArgs:
        args = self._contents.get("args") if isinstance(self._contents, Mapping) else None
        args = vars(args) if isinstance(args, argparse.Namespace) else args
        try:
            return TrainingArgs.model_validate(args if isinstance(args, Mapping) else {})
        except ValidationError as error:
            raise ModelError(f"cannot use the args in {self.path} ({explain(error)}); {_SAVE_ALONE}") from None

    @cached_property
    def _contents(self) -> object:
        if not self.path.is_file():
            raise ModelError(f"--weights {self.path} is not a file")
        try:
            if self.path.suffix.lower() == ".safetensors":
                return safetensors.torch.load_file(self.path)
            with torch.serialization.safe_globals(_PLAIN_DATA):
                return torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:  # zip, pickle and safetensors errors
            has_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
            fault = "holds Python objects, which could run code" if has_code else "is damaged, or is not a state dict"
            raise ModelError(f"{self.path} {fault}; {_SAVE_ALONE}") from error

    def _prefix(self, stored: Collection[str], needed: set[str]) -> str:
        """What stands before the network's own names, such as "state_dict.module."."""
        start = f"{self.key}." if self.key else ""
        names = [name for name in stored if name.startswith(start)]
        if not names:
            raise ModelError(f"{self.path} holds no tensors" + (f" under {self.key!r}" if self.key else ""))
        prefixes = {name[: at + 1] for name in names for at, letter in enumerate(name) if letter == "."} | {""}
        fits = {each: sum(each + name in stored for name in needed) for each in prefixes if each.startswith(start)}
        most = max(fits.values())
        best = sorted(each for each, count in fits.items() if count == most)
        if len(best) > 1 and most == len(needed):
            choices = " or ".join(f"--weights-key {each.removesuffix('.')}" for each in best)
            raise ModelError(f"{self.path} holds {len(best)} sets of weights for this network; choose {choices}")
        return best[0]


def _tensors(contents: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dictionaries, under dotted names."""
    if isinstance(contents, Mapping):
        for key, value in contents.items():
            if isinstance(value, Tensor):
                yield _OTHER_SPELLINGS.sub(r"\1", f"{prefix}{key}"), value
            yield from _tensors(value, f"{prefix}{key}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
