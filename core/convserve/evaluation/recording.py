"""Writing what labelled images showed into the model file that they were scored with."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from convserve.errors import DataError
from convserve.files import replacing
from convserve.model.card import Accuracy, ModelCard
from convserve.runtime.classifier import Classifier

if TYPE_CHECKING:
    import onnx


def record(classifier: Classifier, accuracy: Accuracy) -> None:
    """Write `accuracy` into the card of the file that `classifier` was loaded from."""
    import onnx  # slow to import, and plain scoring does without

    model = onnx.load_model_from_string(classifier.path.read_bytes())
    rewrite(classifier, model, classifier.card.model_copy(update={"accuracy": accuracy}), classifier.path)


def rewrite(classifier: Classifier, model: "onnx.ModelProto", card: ModelCard, out: Path) -> None:
    """Save an edit of the file that `classifier` was loaded from, unless that file has changed since."""
    from convserve.model.file import save_model

    if not classifier.file_is_unchanged():
        raise DataError(f"{classifier.path} changed while it was being scored, so nothing was recorded; run this again")
    with replacing(out.resolve()) as draft:  # a link stays a link
        save_model(model, card, draft)
        shutil.copymode(classifier.path, draft)
