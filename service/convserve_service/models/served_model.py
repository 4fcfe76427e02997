"""One version of one model, as the server holds it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from convserve.errors import ModelError, UnavailableViewError
from convserve.report import LayerReport, layer_report
from convserve.runtime.classifier import Classifier
from convserve_service.errors import RequestError
from convserve_service.telemetry.model_metrics import ModelMetrics

if TYPE_CHECKING:  # it brings in onnx, which a server loads only when asked
    from convserve.explain.inspector import Inspector


class ServedModel:
    """Only the store and requests under way refer to it, so its memory is freed when both have let go."""

    def __init__(
        self, name: str, version: str, classifier: Classifier, metrics: ModelMetrics, sha256: str = ""
    ) -> None:
        self.name, self.version, self.classifier, self.metrics = name, version, classifier, metrics
        self.sha256 = sha256
        self.span_attributes = {
            "convserve.model": name,
            "convserve.version": version,
            "convserve.device": classifier.device,
        }
        self.known_report: LayerReport | None = None  # at the model's own input size, once it has been asked for
        self._inspector: Inspector | None = None
        self._inspecting = threading.Lock()

    def layer_report(self, input_shape: str | None) -> LayerReport:
        """Blocks while it reads the file."""
        self._check_file()
        if input_shape is None:
            self.known_report = layer_report(self.classifier.path)
            return self.known_report
        try:
            return layer_report(self.classifier.path, input_shape)
        except UnavailableViewError:
            raise
        except ModelError as error:
            raise RequestError("bad_request", str(error)) from None

    @contextlib.contextmanager
    def inspecting(self) -> Iterator["Inspector"]:
        """The model's inspector, for this thread alone. It is opened on first use."""
        from convserve.explain.inspector import Inspector

        with self._inspecting:
            inspector = self._inspector
            if inspector is None:
                self._check_file()
                inspector = self._inspector = Inspector(self.classifier)
            yield inspector

    def close_inspector(self) -> None:
        self._inspector = None

    def _check_file(self) -> None:
        if not self.classifier.file_is_unchanged():
            raise RequestError(
                "model_file_changed",
                f"the file of model {self.name!r} is no longer the one that is being served, so its layers cannot be "
                "read; a file in a model folder is reloaded shortly, and any other when the server restarts",
            )
