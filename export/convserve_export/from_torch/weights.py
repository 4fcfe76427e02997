"""A user's weights, out of a state dict, a training checkpoint or a safetensors file. No code in the file is run."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from convserve.errors import ModelError
from convserve_export.from_torch.checkpoint import Pickled, read_checkpoint
from convserve_export.from_torch.source import TorchSource
from convserve_export.from_torch.training_args import TrainingArgs
from convserve_export.spec import ExportSpec

# What thop, torchstat and SWA's averaging leave among the weights, and batch norm's count, which old files lack.
_BOOKKEEPING = {
    *("total_ops", "total_params", "n_averaged", "num_batches_tracked"),
    *("input_shape", "output_shape", "parameter_quantity", "inference_memory", "MAdd", "duration", "Flops", "Memory"),
}
# torch.compile adds "_orig_mod." at any depth. DenseNet's published files have "norm.1" for today's "norm1".
_OTHER_SPELLINGS = re.compile(r"_orig_mod\.|(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")
_SAVE_ALONE = "save the weights alone, with torch.save(model.state_dict(), 'weights.pt')"


@dataclass(frozen=True)
class Weights:
    path: Path
    key: str | None = None  # which part of a checkpoint that holds several networks

    def load_into(self, source: TorchSource, unused: tuple[str, ...] = ()) -> TorchSource:
        """Every tensor must fit, and none may be left over, except those whose names start with one of `unused`."""
        found, faults = self._match(source.network, unused)
        if faults:
            raise ModelError(
                f"{self.path} does not fit the network: it {faults}. Check the architecture, its --size and the number "
                "of labels; for a network with layers of your own, give the code that builds it, as in model.py:Net"
            )
        source.network.load_state_dict(found, strict=False)
        source.card.provenance["weights"] = self.path.name
        return source

    def build_network(self, build: Callable[[int], nn.Module], classes: int, unused: tuple[str, ...] = ()) -> nn.Module:
        """`build` takes the number of outputs. Two classes may have been trained with one logit."""
        network = build(classes)
        if classes == 2 and self._match(network, unused)[1] and not self._match(binary := build(1), unused)[1]:
            return binary
        return network

    def training_args(self, given: ExportSpec) -> TrainingArgs:
        args = self._contents.get("args") if isinstance(self._contents, dict) else None
        return TrainingArgs.of(args if isinstance(args, dict) else {}, given, self.path)

    @cached_property
    def _contents(self) -> object:
        if not self.path.is_file():
            raise ModelError(f"--weights {self.path} is not a file")
        with self.path.open("rb") as file:
            start = file.read(512)
            file.seek(0)
            try:
                return safetensors.torch.load_file(self.path) if start[8:9] == b"{" else read_checkpoint(file)
            except ModelError as error:
                raise ModelError(f"{self.path} {error}") from None
            except Exception as error:  # a damaged zip, pickle or safetensors file can raise almost anything
                raise ModelError(f"{self.path} {_diagnose(start)}") from error

    def _match(self, network: nn.Module, unused: tuple[str, ...]) -> tuple[dict[str, Tensor], str]:
        """The stored tensors under the network's names, and what is wrong with them."""
        values = dict(_flatten(self._contents))
        stored = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        wanted = network.state_dict()
        needed = {name for name in wanted if not _is_bookkeeping(name)}
        has_network = any(isinstance(value, Pickled) and value.is_module for value in values.values())
        if has_network and not any(name.endswith(tuple(needed)) for name in stored):
            raise ModelError(
                f"{self.path} holds a whole pickled network, and loading that could run code; {_SAVE_ALONE}"
            )
        prefix = self._prefix(stored, needed)
        computed = dict(network.named_buffers()).keys() - wanted.keys()  # older versions of the network may save these
        found = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
        found = {
            name: tensor
            for name, tensor in found.items()
            if name in wanted or not (name.startswith(unused) or name in computed or _is_bookkeeping(name))
        }
        faults = {
            "lacks": [name for name in wanted if name in needed and name not in found],
            "also has": [name for name in found if name not in wanted],
            "has": [
                f"{name} as {list(tensor.shape)}, not {list(wanted[name].shape)}"
                for name, tensor in found.items()
                if name in wanted and not nn.parameter.is_lazy(wanted[name]) and tensor.shape != wanted[name].shape
            ],
        }
        return found, "; it ".join(f"{verb} {_some(names)}" for verb, names in faults.items() if names)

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


def _flatten(contents: object, name: str = "") -> Iterator[tuple[str, object]]:
    """The values in nested dictionaries and lists, under dotted names."""
    if not isinstance(contents, dict | list | tuple):
        yield _OTHER_SPELLINGS.sub(r"\1", name[:-1]), contents
        return
    for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
        if not isinstance(value, int | float | str):
            yield from _flatten(value, f"{name}{key}.")


def _is_bookkeeping(name: str) -> bool:
    return name.rpartition(".")[2] in _BOOKKEEPING


def _diagnose(start: bytes) -> str:
    """Why a file that begins with these bytes could not be read."""
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights; fetch them with git lfs pull"
    if start.lstrip().startswith(b"<"):
        return "is a web page, not the weights; download them again"
    if start.startswith(b"\x1f\x8b") or start[257:262] == b"ustar":
        return (
            "is a gzip or tar archive; unpack it, or if an early PyTorch wrote it, load it with torch.load and "
            f"{_SAVE_ALONE}"
        )
    return f"is damaged, or is not a state dict; {_SAVE_ALONE}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
