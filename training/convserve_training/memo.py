"""What a run has computed with its fixed backbones. A run that starts `--from` it need not compute that again."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from convserve.terminal import note
from convserve_training.data.cache import CachedImages
from convserve_training.recipe import Recipe

VERSION = 1  # a file of another version is ignored, which costs only time
TRAINED = "trained"  # stands for the key of a backbone that epochs have changed

Rows = dict[str, Tensor]  # by the digest of the pixels


def backbone_key(network: nn.Sequential, recipe: Recipe) -> str:
    """Changes with anything, other than the pixels, that changes what the head reads."""
    settings = recipe.arch, recipe.depths, recipe.size, recipe.mean, recipe.std, recipe.precision
    key = hashlib.sha256(repr(settings).encode())
    for weight in network[:-1].state_dict().values():
        key.update(weight.cpu().contiguous().numpy())
    return key.hexdigest()[:16]


@dataclass
class Memo:
    """Each name is a backbone's key, or that and more after a slash. Only what this run has asked for is saved."""

    earlier_rows: dict[str, Rows] = field(default_factory=dict)
    earlier_graphs: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    graphs: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def of(self, name: str, images: CachedImages, compute: Callable[[CachedImages], Tensor]) -> Tensor:
        """[N, width] for one image or more. `compute` gets only those that are not known yet."""
        known, earlier = self.rows.setdefault(name, {}), self.earlier_rows.get(name, {})
        known.update((digest, earlier[digest]) for digest in images.digests if digest in earlier)
        if missing := {digest: at for at, digest in enumerate(images.digests) if digest not in known}:
            known.update(zip(missing, compute(images.subset([*missing.values()])), strict=True))
        return torch.stack([known[digest] for digest in images.digests])

    def forget(self, start: str) -> None:
        """Drop the rows whose name starts so."""
        for table in (self.rows, self.earlier_rows):
            for name in [name for name in table if name.startswith(start)]:
                del table[name]

    def forget_trained(self) -> None:
        """After epochs. All that this run has computed is of weights that are gone; a second network's rows stay."""
        self.rows.clear()
        self.forget(TRAINED)

    def save(self, path: Path) -> None:
        rows = {name: (list(known), torch.stack([*known.values()])) for name, known in self.rows.items()}
        with path.open("wb") as file:  # through a file object, a full disk is an OSError that names its cause
            torch.save({"version": VERSION, "rows": rows, "graphs": self.graphs}, file)

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True)
            if contents["version"] == VERSION:
                rows = {name: dict(zip(*pair, strict=True)) for name, pair in contents["rows"].items()}
                return cls(rows, contents["graphs"])
        except Exception:  # zip, pickle and lookup errors
            note(f"{path} is damaged, so every image is computed again.")
        return cls()
