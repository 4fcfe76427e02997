"""What is raced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Settings = dict[str, int | str]  # of a peer, the variables that peers/common.py reads; of convserve, its options

ENGINES = ("openvino", "onnxruntime")
PLAIN_INSTALL: Settings = {"engine": "onnxruntime"}
WEB, SCORING = "imagenet-full", "imagenet-val"
DECODE = "decode"  # it is chosen like a row, but races no servers
TRAINED = "trained"  # the row from images to answers, where each side brings a model of its own
TEST_SPLITS = {"waste": "test", "flowers": "val"}  # its data sets; both sides learn from `train` alone


class Rival(NamedTuple):
    """A plain fine-tune, with as many epochs as a few minutes of one core allow."""

    title: str
    epochs: int
    learning_rate: float


RIVALS = {
    "resnet18": Rival("ResNet-18", 5, 1e-3),
    "efficientnet": Rival("EfficientNet-B0", 4, 1e-3),
    "vit": Rival("ViT-S", 3, 1e-4),
}


@dataclass(frozen=True)
class Row:
    title: str
    network: str
    optimised: bool = False  # each side runs what its own optimiser makes of the network
    images: str = WEB  # sent as load
    scoring_images: str | None = SCORING  # class folders for top-1; None where another row scores the same files
    connections: int = 16
    measure: Literal["throughput", "latency"] = "throughput"
    peers: tuple[str, ...] = ("mosec", "triton")
    sources: tuple[Literal["file", "folder"], ...] = ("file",)  # what `convserve serve` is given

    def speed(self, value: float) -> float:
        """A measured value on a scale where more is better. Without a good answer, a value is 0 in either measure."""
        return 1 / value if value and self.measure == "latency" else value


# A network's own name is the row of its plain export, which the top-1 of the other rows is compared with.
ROWS = {
    "resnet18": Row("Web JPEGs, ResNet-18", "resnet18"),
    "vit": Row("Web JPEGs, ViT-S", "vit"),
    "mobilenetv3": Row("Web JPEGs, MobileNetV3", "mobilenetv3"),
    "efficientnet": Row("Web JPEGs, EfficientNet-B0", "efficientnet"),
    "resnet18-optimised": Row("Web JPEGs, optimised ResNet-18", "resnet18", optimised=True),
    "vit-optimised": Row("Web JPEGs, optimised ViT-S", "vit", optimised=True),
    "photo": Row("Camera photos, ResNet-18", "resnet18", images="photos", scoring_images=None, connections=8),
    "alone": Row(
        "One request at a time, optimised ResNet-18",
        "resnet18",
        optimised=True,
        connections=1,
        measure="latency",
        peers=("fastapi", "mosec", "triton"),
    ),
    "tiny": Row(
        "32x32 JPEGs, a tiny CNN",
        "tiny",
        images="cifar10/test",
        scoring_images="cifar10/test",
        connections=64,
        sources=("file", "folder"),
    ),
}


def sweep(row: Row, cores: int) -> list[Settings]:
    """What a peer is tried with on each engine, the likeliest winner first."""
    narrow: Settings = {"WORKERS": cores, "THREADS": 1}
    if row.measure == "latency":
        return [{"WORKERS": 1, "THREADS": cores}, {"WORKERS": 1, "THREADS": 1}]
    if row.network == "tiny":
        return [narrow | {"BATCH": size, "WAIT_MS": wait} for size, wait in ((16, 1), (32, 3), (8, 1))]
    if row.images == "photos":  # decoding is most of the work, and batches do nothing for it
        return [narrow, narrow | {"WORKERS": cores + 1}]
    return [narrow, narrow | {"BATCH": 4}, narrow | {"BATCH": 8}]


def spelled(values: Mapping[str, object]) -> str:
    return " ".join(f"{name.lower()}={value}" for name, value in values.items())
