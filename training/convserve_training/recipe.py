"""The settings of a run, fixed before its first epoch."""

from pydantic import BaseModel, ConfigDict, Field

from convserve.model.card import DEFAULT_PRECISION
from convserve_export.size import Size
from convserve_training.config import Precision, Preference, Resize


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    arch: str
    pretrained: bool
    size: Size
    epochs: int | None  # None: the clock alone ends the run
    minutes: float | None
    batch_size: int  # over all processes
    learning_rate: float
    flip: bool
    precision: Precision
    seed: int
    mean: list[float]
    std: list[float]
    shift: float  # the largest random shift, as a share of the side
    zoom: float  # the largest random enlargement
    lighting: float  # the largest random change of contrast, as a share
    erase: float  # the side of the square that is blanked at random, as a share of the image's
    # Fine-tuning is skipped or stopped where validation shows no gain. The alias is its name in checkpoints.
    early_stopping: bool = Field(alias="gives_up")
    # The defaults of the next six are what runs of checkpoint format 1 did.
    resize: Resize = "crop"
    depths: bool = False  # the head reads several depths of the backbone
    balance: bool = False  # rare classes count as much as common ones
    prefer: Preference | None = None  # what to choose a model for; None serves exactly `arch`
    target: float = DEFAULT_PRECISION  # of the answers that are accepted
    warm: bool = False  # it goes on from the weights that an earlier run trained
    data_fingerprint: str = ""
    training_s: float | None = None  # what `minutes` leaves for the epochs
