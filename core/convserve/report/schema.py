"""The report's JSON. Shapes and costs are for one image; null means unknown, or that the key does not apply."""

from typing import NotRequired

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12


class Layer(TypedDict):
    """One operator that works on the image. `macs` counts convolutions and matrix products, without bias."""

    name: str
    module: str | None
    op: str
    input_shape: list[int] | None
    output_shape: list[int] | None
    parameters: int
    macs: int | None
    flops: int | None
    elementwise: int | None
    weight_bytes: int
    activation_bytes: int | None
    receptive_field: list[int] | None
    cumulative_stride: list[int | float] | None
    # Where the output is still a grid over the image: the axes of `output_shape` that the image's axes became, and
    # the pixel (negative in the padding) at which the first position's receptive field starts.
    spatial_axes: NotRequired[list[int]]
    receptive_field_start: NotRequired[list[int]]
    inputs: list[str]
    notes: list[str]
    # Convolutions and pooling.
    kernel: NotRequired[list[int]]
    stride: NotRequired[list[int]]
    padding: NotRequired[list[list[int]]]
    dilation: NotRequired[list[int]]
    formula: NotRequired[list[str]]
    # Convolutions.
    groups: NotRequired[int]
    dense_parameters: NotRequired[int]
    unshared_parameters: NotRequired[int]
    # Cascades.
    stage: NotRequired[str]
    # Profiles.
    time_ms: NotRequired[float | None]
    gflops_per_s: NotRequired[float | None]


class Totals(TypedDict):
    """Sums over the layers. They are lower bounds where the report's `unknown` is not empty."""

    parameters: int
    source_parameters: int | None
    macs: int
    flops: int
    elementwise: int
    weight_bytes: int
    activation_bytes: int
    peak_activation_bytes: int


class StageSummary(TypedDict):
    """One model of a cascade. `share` is the expected fraction of images that run it."""

    name: str
    share: float
    input_shape: list[int]
    totals: Totals


class Profile(TypedDict):
    """Medians of `runs` runs on one core. `other_ms` is time in kernels that belong to no layer."""

    runs: int
    time_ms: float
    other_ms: float
    slowest: list[str]


class LayerReport(TypedDict):
    """Each layer's shapes and costs for one image. `unknown` names the layers whose cost could not be counted."""

    input_shape: list[int]
    totals: Totals
    layers: list[Layer]
    unknown: list[str]
    notes: list[str]
    stages: NotRequired[list[StageSummary]]
    expected_macs: NotRequired[int]
    expected_flops: NotRequired[int]
    profile: NotRequired[Profile]
