"""Finding the model file that a user means."""

import os
from pathlib import Path

from convserve.errors import ModelError

RUN_MODEL = "model.onnx"
RUN_FLOAT_MODEL = "fp32.onnx"  # `train` keeps it beside the model that it optimised


def is_run(folder: Path) -> bool:
    """Whether `train` wrote this folder. A copy for serving may lack the checkpoint."""
    return (folder / "checkpoint.pt").is_file() or (folder / "report.json").is_file()


def model_file(path: str | os.PathLike[str]) -> Path:
    """A run folder stands for the model that `train` left in it. Anything but a folder is returned as it is."""
    path = Path(path)
    if not path.is_dir():
        return path
    if (path / RUN_MODEL).is_file():
        return path / RUN_MODEL
    if (path / "checkpoint.pt").is_file():
        raise ModelError(f"the run in {path} has no {RUN_MODEL} yet; let it finish, or give it to `convserve export`")
    raise ModelError(f"{path} is a folder with no {RUN_MODEL}; give a model file, or the folder of a training run")
