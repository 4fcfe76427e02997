"""The row from images to answers: what `convserve train` leaves, against plain timm fine-tunes on mosec."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.serving.markdown import TrainedModel
from benchmarks.serving.measures import closed_loop, top_answers
from benchmarks.serving.model_files import ModelFiles, card_of
from benchmarks.serving.rows import PLAIN_INSTALL, RIVALS, Settings
from benchmarks.serving.servers import Entrant, running, wait_until_idle
from convserve.cpus import cpu_budget, has_bf16
from convserve.datasets import image_files

CONNECTIONS, SECONDS = 16, 3


class Contender(NamedTuple):
    model: str
    variant: str
    entrant: Entrant
    labels: list[str]


def lineup(data_set: str, models: ModelFiles, peers_venv: Path) -> list[Contender]:
    """This makes the model files that are missing."""
    ours = models.trained(data_set)
    contenders = [
        Contender("convserve", variant, Entrant("convserve", ours, settings), card_of(ours).labels)
        for variant, settings in (("", Settings()), ("plain install", PLAIN_INSTALL))
    ]
    folders = sorted(path.name for path in (models.data / data_set / "train").iterdir() if path.is_dir())
    # What the other rows' sweeps find for these networks.
    tuned: Settings = {"ENGINE": "openvino", "WORKERS": cpu_budget(), "THREADS": 1, "BATCH": 4}
    for network, rival in RIVALS.items():
        files = {
            "bf16" if has_bf16() else "fp32": models.fine_tuned(data_set, network),
            "int8": models.fine_tuned_int8(data_set, network, peers_venv),
        }
        for precision, file in files.items():
            entrant = Entrant("mosec", file, models.preprocessing(network) | tuned)
            contenders.append(Contender(rival.title, precision, entrant, folders))
    return contenders


def race_trained(
    contenders: list[Contender], test_split: Path, peers_venv: Path, rounds: int, say: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Each server classifies the test split, which also warms it. All stay up, and take turns under those images."""
    files = sorted(image_files(test_split))
    random.Random(0).shuffle(files)  # a cascade's speed depends on the class
    images = [file.read_bytes() for file in files]
    with contextlib.ExitStack() as stack:
        turns = []
        for model, variant, entrant, labels in contenders:
            server = stack.enter_context(running(entrant, peers_venv, images[0]))
            answers = top_answers(server, images, CONNECTIONS)
            right = sum(answer == labels.index(file.parent.name) for answer, file in zip(answers, files, strict=True))
            engine = server.engine() if entrant.server == "convserve" else f"openvino {variant}"
            turns.append((server, result := TrainedModel(model, variant, engine, right, len(files), [], 0)))
            say(f"{test_split.parent.name}: {result.title} gets {right} of {len(files)} right")
            wait_until_idle(server)
        for _ in range(rounds):
            for server, result in turns:
                load = closed_loop(server, images, CONNECTIONS, SECONDS)
                result.rates.append(round(load.good_per_s, 1))
                result.errors += load.errors
                wait_until_idle(server)
    return [asdict(result) for _, result in turns]
