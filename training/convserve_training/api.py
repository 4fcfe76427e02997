"""`convserve.train`. PyTorch takes seconds to import, so that waits for the call."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from convserve.errors import ConvserveError
from convserve.model.card import Accuracy, Thresholds
from convserve_export.size import Size
from convserve_training.config import Precision, Preference, Resize, TorchDevice, TrainOptions

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TrainResult:
    """It stands for its model file wherever a path is taken."""

    model: Path
    report: Path
    labels: list[str]
    accuracy: Accuracy | None
    thresholds: Thresholds | None
    seconds: float

    def __fspath__(self) -> str:
        return str(self.model)


def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    from_run: PathLike | None = None,
    class_depth: int | None = None,
    multi_label: bool | None = None,
    arch: str | None = None,
    prefer: Preference | None = None,
    pretrained: bool | None = None,
    size: int | Size | None = None,
    resize: Resize | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    flip: bool | None = None,
    precision: Precision | None = None,
    target: float | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: TorchDevice = "auto",
) -> TrainResult | None:
    """Train a classifier into the folder `out`, as `convserve train` does. `size` is a side, or (width, height).

    `data` may be a list of sources, and `from_run` is `--from`. Under torchrun, only the first process gets a result.
    """
    started = time.monotonic()
    if resume and overwrite:
        raise ConvserveError("choose one of --resume and --overwrite")
    if target is not None and not 0 < target < 1:
        raise ConvserveError(f"--target is {target:g}, which is not between 0 and 1; for 99%, give 0.99")
    if not (sources := [Path(each) for each in ([data] if isinstance(data, str | os.PathLike) else data)]):
        raise ConvserveError("there is no data; give at least one source")
    earlier = None if from_run is None else Path(from_run)
    if earlier and earlier.is_file():  # such as a TrainResult, which stands for its model file
        earlier = earlier.parent
    options = TrainOptions(
        arch=arch,
        pretrained=pretrained,
        epochs=epochs,
        minutes=minutes,
        batch_size=batch_size,
        learning_rate=learning_rate,
        flip=flip,
        precision=precision,
        seed=seed,
        size=(size, size) if isinstance(size, int) else size,
        resize=resize,
        prefer=prefer,
        target=target,
    )
    # OpenMP's threads spin while they wait for each other, which beside one busy process makes training four times
    # slower. It reads this when PyTorch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from convserve.model.file import read_card, read_model
    from convserve_training import run
    from convserve_training.run_folder import PAGE, IfExists

    if_exists: IfExists = "resume" if resume else "overwrite" if overwrite else "refuse"
    model = run.train(sources, Path(out), options, if_exists, device, started, class_depth, multi_label, earlier)
    if not model or not (card := read_card(read_model(model))):
        return None
    return TrainResult(model, Path(out, PAGE), card.labels, card.accuracy, card.thresholds, time.monotonic() - started)
