"""The model card: what a model file says about itself, as JSON under the metadata key `convserve`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, computed_field, model_validator

from convserve.errors import ModelError, UnavailableViewError

METADATA_KEY = "convserve"
FORMAT_VERSIONS = (1, 2)  # those that this reader knows
INPUT_NAME = "image"  # uint8 [N, height, width, channels]
OUTPUT_NAME = "probabilities"  # float32 [N, classes]
EMBEDDING_NAME = "embedding"  # optional, float32 [N, features]: the pooled features, scaled to length 1
DISTANCE_NAME = "distance"  # optional, float32 [N]: how far the embedding is from those of the training images
DEFAULT_PRECISION = 0.99
_BASE64 = r"^([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


class ResizeRule(BaseModel):
    """How an image of any size becomes the model's input.

    The image is scaled to `size / crop_fraction`, and the middle `size` is kept. `crop` keeps the aspect ratio
    and covers that box; `stretch` fills it exactly; `pad` keeps the aspect ratio and fits inside it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    height: int = Field(gt=0)
    width: int = Field(gt=0)
    channels: Literal[1, 3] = 3
    mode: Literal["crop", "stretch", "pad"] = "crop"
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    filter: Literal["bilinear", "bicubic", "lanczos"] = "bicubic"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels


class Accuracy(BaseModel):
    """What new images will score (0 to 1), measured on `images` held-out images of `data`."""

    top1: float = Field(description="For a multi-label model, how often the likeliest label is one of the image's.")
    images: int
    data: str
    confidence: float | None = Field(default=None, description="Mean probability of the top class; drift's reference.")
    interval: tuple[float, float] | None = Field(default=None, description="95% interval of `top1`.")
    balanced: float | None = Field(default=None, description="Mean recall of the classes.")
    map: float | None = Field(default=None, description="Mean average precision, for a multi-label model.")


@dataclass
class OperatingPoint:
    """What held-out images give if the answers from this confidence up are accepted."""

    confidence: float
    coverage: float  # the share of the images that are accepted
    precision: float  # the share of the accepted answers that are right
    images: int  # how many are accepted
    interval: tuple[float, float]  # 95%, of `precision`


class Thresholds(BaseModel):
    """The cuts that turn a model's outputs into a decision, fitted on `images` held-out images."""

    accept: float | None = Field(default=None, description="Least confidence to accept; absent if none meets `target`.")
    target: float = Field(default=DEFAULT_PRECISION, gt=0, lt=1, description="The precision that was asked for.")
    shown: float | None = Field(default=None, description="Precision less a margin for chance, at `accept` or at best.")
    images: int = 0
    curve: list[OperatingPoint] = Field(default_factory=list, description="From the strictest cut to the loosest.")
    unknown: float | None = Field(default=None, description="An image at a greater `distance` is unknown.")
    unknown_share: float | None = Field(default=None, description="Of the held-out images; drift's reference.")
    labels: list[float] | None = Field(default=None, description="Multi-label: the least probability of each label.")


class VariantResult(BaseModel):
    """One variant that `optimize` built, and how it did on one engine on the scoring images."""

    name: str
    recipe: list[str] = Field(description="What was done to the original.")
    engine: str = Field(default="onnxruntime", description="What ran it.")
    ms_per_image: float = Field(description="Mean, on one core or on the GPU.")
    divergence: float = Field(description="Mean Kullback-Leibler divergence from the original's output, in nats.")
    agreement: float = Field(description="Share of images with the original's top-1 answer.")
    confidence: float | None = Field(default=None, description="Mean probability of the top class.")
    top1: float | None = None
    map: float | None = Field(default=None, description="Multi-label: mean average precision, which `kept` compares.")
    kept: float | None = Field(default=None, description="Its top-1 over the original's.")
    interval: tuple[float, float] = Field(description="Paired 95% interval of `kept`; without labels, of `agreement`.")

    @property
    def share(self) -> float:
        """What the accuracy rule is applied to."""
        return self.agreement if self.kept is None else self.kept


class Optimization(BaseModel):
    """What `optimize` tried, and what it chose. The first trial is the original."""

    source: str = Field(description="The name of the original file.")
    chosen: str
    reason: str
    criterion: Literal["kept", "agreement"]
    required: float
    data: str
    images: int
    calibration_data: str
    calibration_images: int
    machine: str
    device: str = Field(default="cpu", description="Where the variants were timed and scored.")
    engine: str = Field(default="onnxruntime", description="On which the chosen variant was fastest.")
    trials: list[VariantResult]

    def fell_short_on(self, engine: str) -> bool:
        return any(
            (each.name, each.engine) == (self.chosen, engine) and each.share < self.required for each in self.trials
        )


class Stage(BaseModel):
    """A network inside a rewritten graph, as it was before the rewrite."""

    name: str
    share: float = Field(ge=0, le=1, description="Expected fraction of images that run it; 1 for the first.")
    report: dict[str, JsonValue] = Field(description="The layer report of its source.")
    graph: str | None = Field(default=None, repr=False, description="Its source without weights, deflated, in base64.")


class ModelCard(BaseModel):
    labels: list[str] = Field(min_length=1, description="One for each output, in order.")
    class_ids: list[str] | None = Field(default=None, description="Such as n01443537, where the source has them.")
    resize: ResizeRule
    multi_label: bool = Field(default=False, description="Each output is a probability of its own; they need no sum.")
    thresholds: Thresholds | None = None
    provenance: dict[str, JsonValue] = Field(default_factory=dict, description="Where the weights came from.")
    accuracy: Accuracy | None = None
    optimization: Optimization | None = None
    stages: list[Stage] | None = Field(default=None, description="Present where the structure was changed.")
    trained_on: list[Annotated[str, Field(pattern=_BASE64)]] | None = Field(
        default=None, repr=False, description="Fingerprints of the training images, as `fingerprints.pack` gives them."
    )

    @model_validator(mode="after")
    def _one_for_each_label(self) -> Self:
        lists = {"class ids": self.class_ids, "thresholds": self.thresholds and self.thresholds.labels}
        for name, values in lists.items():
            if isinstance(values, list) and len(values) != len(self.labels):
                raise ValueError(f"{len(values)} {name} for {len(self.labels)} labels")
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def format_version(self) -> int:
        """The lowest that is safe. A reader of version 1 skips fields and outputs that it does not know."""
        return 2 if self.multi_label or self.resize.mode == "pad" else 1

    @property
    def class_names(self) -> list[str]:
        """All that data may call the classes."""
        return [*self.labels, *(self.class_ids or ())]

    @property
    def is_cascade(self) -> bool:
        return len(self.stages or ()) > 1

    def need_source_graph(self, purpose: str) -> None:
        if self.stages:
            source = self.stages[-1].name  # an earlier stage of a cascade may be no file, as in "M.onnx at 160 px"
            raise UnavailableViewError(f"{purpose} needs the graph before it was rewritten; use the source, {source!r}")

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str], source: object) -> Self:
        """Read the card out of an ONNX file's metadata, which must have the key. `source` names the file in errors."""
        try:
            fields = json.loads(metadata[METADATA_KEY])
            if isinstance(fields, dict) and (found := fields.get("format_version")) not in FORMAT_VERSIONS:
                raise ModelError(
                    f"{source} has format version {found}, and this convserve reads up to version "
                    f"{FORMAT_VERSIONS[-1]}; upgrade convserve"
                )
            return cls.model_validate(fields)
        except ValidationError as error:
            raise ModelError(f"{source} has a broken model card: {explain(error)}") from None
        except ValueError as error:
            raise ModelError(f"{source} has a model card that is not JSON: {error}") from None


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    return "; ".join(f"{'.'.join(map(str, fault['loc'])) or 'value'}: {fault['msg']}" for fault in error.errors())
