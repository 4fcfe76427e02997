"""What is raced."""

from dataclasses import dataclass
from typing import Literal

PEERS = ("fastapi", "mosec", "litserve", "triton")
PLAIN = "plain"  # stands for the network's plain float32 export, where a model file's name is expected
SLO = "p99=200ms"


@dataclass(frozen=True)
class Row:
    title: str
    network: str
    files: tuple[str, ...]  # convserve's model files; any but the network's own name is an optimised one
    images: str  # sent as load
    scoring_images: str | None  # class folders for top-1; None where another row scores the same files
    connections: int = 16
    measure: Literal["throughput", "latency", "slo"] = "throughput"
    tuned_as: str | None = None  # the row whose sweep winners this one uses

    def entrants(self) -> list[tuple[str, str]]:
        """Server and model file. The peers run the plain export, and each optimised file too."""
        peer_files = [PLAIN, *(file for file in self.files if file != self.network)]
        return [("convserve", file) for file in self.files] + [(peer, file) for file in peer_files for peer in PEERS]


WEB, SCORING = "imagenet-full", "imagenet-val"
ROWS = {
    "web": Row("web", "resnet18", ("resnet18", "resnet18-int8", "resnet18-fast"), WEB, SCORING),
    "photo": Row("photo", "resnet18", ("resnet18",), "photos", None, connections=8),
    "tiny": Row("tiny", "tiny", ("tiny",), "cifar10/test", "cifar10/test", connections=64),
    "alone": Row("alone", "resnet18", ("resnet18-fast",), WEB, None, connections=1, measure="latency"),
    "resnet50": Row("web", "resnet50", ("resnet50-fast",), WEB, SCORING),
    "mobilenetv3": Row("web", "mobilenetv3", ("mobilenetv3",), WEB, SCORING),
    "slo": Row(f"web, {SLO}", "resnet18", ("resnet18",), WEB, None, measure="slo", tuned_as="web"),
}


def sweep(row: Row, peer: str, cores: int) -> list[dict[str, int]]:
    """The settings that a peer is tried with; peers/common.py reads them."""
    narrow, wide = {"WORKERS": cores, "THREADS": 1}, {"WORKERS": 1, "THREADS": cores}
    if row.measure == "latency":
        return [narrow, wide, wide | {"SPIN": 0}]
    if peer == "fastapi":  # it cannot batch
        return [narrow, wide, narrow | {"WORKERS": 2 * cores}]
    if row.network != "tiny":
        return [narrow, narrow | {"WORKERS": cores + 1}, narrow | {"BATCH": 4}, wide | {"BATCH": 4}]
    batching = [narrow | {"BATCH": size, "WAIT_MS": wait} for size, wait in ((16, 1), (32, 3))]
    fast_queue = [batching[0] | {"FAST_QUEUE": 1, "API_SERVERS": cores}] if peer == "litserve" else []
    return [narrow, *batching, batching[1] | {"WORKERS": 1}, *fast_queue]
