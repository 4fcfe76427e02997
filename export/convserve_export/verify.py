"""A model file is written only once it has given its source's answers, alone and in batches."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from convserve.errors import ModelError, one_line
from convserve.features.embedding import add_embedding
from convserve.files import replacing
from convserve.imaging.decode import Pixels
from convserve.model.card import ModelCard
from convserve.model.file import save_model
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import EVERYTHING

CHECKED_BATCH_SIZES = (1, 3, 8)  # none is the size that is traced
# On log probabilities, as a confident model hides a wrong logit behind probabilities of 0 and 1.
# Float32 rounding alone gives about 1e-5.
TOLERANCE = 5e-3


@dataclass(frozen=True)
class Reference:
    """The source's probabilities for `pixels`, taken one image at a time, so that batch-mates cannot matter."""

    name: str
    pixels: Pixels
    probabilities: NDArray[np.float64]
    tolerance: float = TOLERANCE
    floor: float = 1e-30  # added before the logarithm: the source cannot tell smaller probabilities apart


@dataclass(frozen=True)
class Exported:
    path: Path
    card: ModelCard
    difference: float  # the largest, from the source, in any log probability
    notes: list[str]  # for the user: the preprocessing, where it came from, and what was added to the graph
    embedding_size: int | None


def write_checked(
    model: onnx.ModelProto, card: ModelCard, reference: Reference, out: Path, notes: list[str]
) -> Exported:
    """Give `model` an embedding if it has features, and write it as a model file."""
    with replacing(out) as draft:
        try:
            _add_embedding(model)
            save_model(model, card, draft)
            exported = Classifier(draft, "cpu", engine="onnxruntime")  # other engines may round to 16 bits
            return Exported(out, card, _compare(exported, reference), notes, exported.embedding_size)
        except ModelError as error:
            cause = str(error).replace(str(draft), draft.name).replace(draft.name, "the ONNX model")
            raise ModelError(f"{out} was not written: {cause}") from None


def probe_images(shape: tuple[int, int, int]) -> Pixels:
    """Distinct images with detail at several scales: plain noise looks all alike to a deep network."""
    height, width, channels = shape
    random, count = np.random.default_rng(0), max(CHECKED_BATCH_SIZES)
    images = np.zeros((count, *shape))
    for cells in (2, 8, 32, max(height, width)):
        grid = random.random((count, cells, cells, channels))
        images += grid[:, np.arange(height) * cells // height][:, :, np.arange(width) * cells // width]
    contrast = np.linspace(60, 130, count).reshape(-1, 1, 1, 1)  # unequal, or statistics of a batch would not show
    return np.asarray(np.clip(128 + contrast * (images - 2), 0, 255), np.uint8)


def _add_embedding(model: onnx.ModelProto) -> None:
    try:
        add_embedding(model)
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(f"the ONNX model fails to run: {one_line(error)}") from None


def _compare(exported: Classifier, reference: Reference) -> float:
    """The largest difference in any log probability. The last image must also keep the embedding that it has alone."""
    largest, alone = 0.0, None
    for size in CHECKED_BATCH_SIZES:
        found = exported.infer(reference.pixels[-size:], EVERYTHING)
        logs = [np.log(each + reference.floor) for each in (found.probabilities, reference.probabilities[-size:])]
        difference = float(np.abs(logs[0] - logs[1]).max())
        if not difference <= reference.tolerance:
            raise ModelError(
                f"at batch size {size}, ONNX and {reference.name} differ by {difference:.3g} in a log probability; "
                f"the limit is {reference.tolerance:.3g}"
            )
        if found.embedding is not None:
            alone = found.embedding[-1] if alone is None else alone
            if not np.abs(found.embedding[-1] - alone).max() <= reference.tolerance:
                raise ModelError(f"at batch size {size}, an image's embedding depends on the others in its batch")
        largest = max(largest, difference)
    return largest
