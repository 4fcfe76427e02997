"""The models that a server offers, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from convserve.classifier import BUNDLED_MODEL, Classifier
from convserve.errors import ModelError
from convserve.report import LayerReport, layer_report
from convserve.terminal import printable
from convserve_service.errors import RequestError
from convserve_service.settings import Settings


@dataclass(eq=False)
class Model:
    name: str
    classifier: Classifier
    version: str = "1"
    _report: LayerReport | None = None

    def layer_report(self, input_shape: str | None) -> LayerReport:
        """Blocks while it reads the file. The report at the model's own input size is kept."""
        if input_shape is None and self._report:
            return self._report
        if not self.classifier.file_is_unchanged():
            raise RequestError(
                "model_file_changed", f"the file of model {self.name!r} changed after it was loaded; restart the server"
            )
        if input_shape is None:
            self._report = layer_report(self.classifier.path)
            return self._report
        try:
            return layer_report(self.classifier.path, input_shape)
        except ModelError as error:
            raise RequestError("bad_request", str(error)) from None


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
