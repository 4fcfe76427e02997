"""The models that a server offers, by name."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from convserve.classifier import BUNDLED_MODEL, Classifier
from convserve.errors import ModelError, UnavailableViewError
from convserve.report import LayerReport, layer_report
from convserve.terminal import printable
from convserve_service.errors import RequestError
from convserve_service.settings import Settings

if TYPE_CHECKING:  # it brings in onnx, which a server loads only when asked
    from convserve.inside.inspector import Inspector


class Model:
    def __init__(self, name: str, classifier: Classifier) -> None:
        self.name, self.version, self.classifier = name, "1", classifier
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
        from convserve.inside.inspector import Inspector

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
                "model_file_changed", f"the file of model {self.name!r} changed after it was loaded; restart the server"
            )


class Store:
    """Loads and checks every model at once, so a bad file stops start-up."""

    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self.models: dict[str, Model] = {}
        for file in [file for path in paths or [BUNDLED_MODEL] for file in _model_files(path)]:
            name = printable(file.stem)
            if name in self.models:
                other = self.models[name].classifier.path
                raise ModelError(f"{other} and {file} would both be served as {name!r}; rename one")
            self.models[name] = Model(name, Classifier(file, settings.device, settings.cores))
        self.default = next(iter(self.models.values()))

    def get(self, name: str | None) -> Model:
        """The default model if `name` is None."""
        if name is None:
            return self.default
        if name not in self.models:
            raise RequestError(
                "model_not_found", f"there is no model called {name[:100]!r}; the models are: {', '.join(self.models)}"
            )
        return self.models[name]


def _model_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.glob("*.onnx") if not file.name.startswith(".")):
        return files
    raise ModelError(f"{path} has no .onnx file")
