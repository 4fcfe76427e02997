import argparse
import collections
import enum
import functools
import gzip
import io
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.serialization import config

from convserve.errors import ModelError
from convserve.model.card import ModelCard, ResizeRule
from convserve_export.from_torch.checkpoint import read_checkpoint
from convserve_export.from_torch.source import TorchSource
from convserve_export.from_torch.weights import Weights

GRID = torch.arange(24.0).reshape(4, 6)
TENSORS = {
    "whole": GRID,
    "view": GRID[1:, 2::2].T,
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
    "parameter": nn.Parameter(GRID + 1),
    **{str(dtype): GRID.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.bool)},
}


class Marked(torch.Tensor):
    """As fastai's TensorBase."""


class Mode(enum.Enum):
    FAST = 1


class Settings(dict):
    """As Lightning's AttributeDict."""


class Items(list):
    pass


class Touches:
    """Unpickling it in the usual way makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def saved(contents, **options):
    torch.save(contents, file := io.BytesIO(), **options)
    return file.getvalue()


def read(content):
    return read_checkpoint(io.BytesIO(content))


FORMATS = {
    **{f"protocol {number}": functools.partial(saved, pickle_protocol=number) for number in (2, 3, 4, 5)},
    "before 1.6": functools.partial(saved, _use_new_zipfile_serialization=False),
    "pickle.dump": pickle.dumps,
}


@pytest.mark.parametrize("form", FORMATS)
def test_tensors_are_pytorchs_own(form):
    found = read(FORMATS[form](collections.OrderedDict(TENSORS, marked=GRID.as_subclass(Marked))))
    torch.testing.assert_close(found, TENSORS | {"marked": GRID}, rtol=0, atol=0)


def test_newer_types_and_files_without_checksums():
    with config.patch("save.compute_crc32", False):
        content = saved(GRID.to(torch.float8_e4m3fn))
    assert read(content).float().equal(GRID.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("form", FORMATS)
def test_objects_beside_the_tensors_are_skipped_and_never_run(form, tmp_path, monkeypatch):
    library = types.ModuleType("gone")
    library.Thing = type("Thing", (), {"__module__": "gone"})
    circle = Settings(data=Path("pets"), mode=Mode.FAST, device=torch.device("cpu"), seen={1}, thing=library.Thing())
    circle["parent"] = circle
    others = [Items([1, 2]), functools.partial(print, 1), collections.defaultdict(list), np.array(["a", None])]
    others += [np.random.default_rng(0), np.zeros(0), np.str_("a"), range(3), b"", collections.deque([1])]
    contents = {"settings": circle, "others": others, "trap": Touches(tmp_path / "ran"), "model": Settings(w=GRID)}
    with monkeypatch.context() as installed:
        installed.setitem(sys.modules, "gone", library)
        content = FORMATS[form](contents)
    assert read(content)["model"]["w"].equal(GRID)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("module", [b"numpy._core.", b"numpy.core."])
def test_numpy_numbers_from_either_major_version(module):
    args = argparse.Namespace(crop=np.float32(0.5), mean=np.array([0.1, 0.2]), sides=np.array([[1, 2], [3, 4]]).T)
    content = saved({"args": args}, _use_new_zipfile_serialization=False).replace(b"numpy._core.", module)
    assert read(content) == {"args": {"crop": 0.5, "mean": [0.1, 0.2], "sides": [[1, 3], [2, 4]]}}


def zipped(**files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


NETWORK = nn.Sequential(nn.Linear(20, 30))
WEIGHTS = saved(NETWORK.state_dict())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (saved({"model": NETWORK, "optimizer": {"step": torch.ones(1)}}), "a whole pickled network"),
        (saved(NETWORK[0]), "a whole pickled network"),
        (zipped(**{"net/data.pkl": "", "net/constants.pkl": ""}), "is TorchScript"),
        (zipped(**{"best.pt": WEIGHTS}), "unpack it"),
        (gzip.compress(WEIGHTS), "unpack it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"", "damaged"),
        (WEIGHTS.replace(NETWORK[0].bias.detach().numpy().tobytes(), bytes(120)), "damaged"),
        (saved(NETWORK.state_dict(), _use_new_zipfile_serialization=False)[:-9], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_holds_no_weights_is_called_by_its_name(tmp_path, content, words):
    (tmp_path / "w.pt").write_bytes(content)
    source = TorchSource(NETWORK, [0], [1], ModelCard(labels=["a"], resize=ResizeRule(height=1, width=1)))
    with pytest.raises(ModelError, match=words):
        Weights(tmp_path / "w.pt").load_into(source)
