"""One training run, from choosing a recipe to a scored model file."""

import dataclasses
import json
from pathlib import Path

import onnx
import torch

from convserve.card import Accuracy, ModelCard, ResizeRule
from convserve.classifier import Classifier
from convserve.cpus import cpu_budget
from convserve.datasets import class_indices
from convserve.errors import DataError, DeviceError
from convserve.evaluation import evaluate
from convserve.files import replacing
from convserve.session import Device
from convserve.terminal import note
from convserve_export.exporter import export
from convserve.model_file import save_model
from convserve_export.timm_models import create_pretrained, published_config, resize_rule
from convserve_training import checkpoint, data
from convserve_training.architectures import DEFAULT_BACKBONE, SMALL, small_cnn
from convserve_training.checkpoint import Checkpoint, Recipe
from convserve_training.head import fit_head
from convserve_training.loop import fit

MODEL_NAME, REPORT_NAME = "model.onnx", "report.json"
SMALL_PICTURE_PX = 64
MIN_SIDE_PX = 16  # the small CNN halves its input three times


@dataclasses.dataclass
class Choices:
    """What the user asked for. None leaves it to the data or, on resuming, to the checkpoint."""

    arch: str | None = None
    epochs: int | None = None
    flip: bool | None = None
    seed: int | None = None


def train(folder: Path, run: Path, choices: Choices, resume: bool = False, device: Device = "auto") -> Path:
    """Train on `folder`, fill the folder `run`, and return the model file's path."""
    target = _torch_device(device)
    torch.set_num_threads(cpu_budget())
    resuming = resume and (run / checkpoint.FILE_NAME).exists()
    if not resuming and any((run / name).exists() for name in (checkpoint.FILE_NAME, MODEL_NAME, REPORT_NAME)):
        remedy = "choose another --out" if resume else "add --resume to go on with it, or choose another --out"
        raise DataError(f"{run} already holds a run; {remedy}")
    state, splits = _resume(folder, run, choices) if resuming else _begin(folder, choices)
    class_indices(splits.val + splits.test, state.card)  # an unknown class should stop the run now, not at its end

    recipe, rule = state.recipe, state.card.resize
    note(
        f"{recipe.arch} at {rule.width}x{rule.height} on {target.type}: {len(state.card.labels)} classes, "
        f"{len(splits.train)} pictures to train on, {len(splits.val)} to validate on, {recipe.epochs} epochs"
    )
    run.mkdir(parents=True, exist_ok=True)
    training = data.load(splits.train, state.card, run)
    if not resuming:
        if recipe.arch != SMALL:
            fit_head(state, training, target)
        state.save(run)
    if len(state.history) < recipe.epochs:
        fit(state, training, data.load(splits.val, state.card, run), target, run)
    return _finish(state, splits, run)


def _begin(folder: Path, choices: Choices) -> tuple[Checkpoint, data.Splits]:
    seed = choices.seed or 0
    torch.manual_seed(seed)
    splits = data.find_splits(folder, seed)
    width, height = data.typical_size(splits.train)
    arch = choices.arch or (SMALL if max(width, height) <= SMALL_PICTURE_PX else DEFAULT_BACKBONE)
    if arch == SMALL:
        if choices.epochs == 0:
            raise DataError("--epochs is 0, but the small network starts untrained and needs at least 1")
        network = small_cnn(len(splits.labels))
        shrink = max(1, max(width, height) / SMALL_PICTURE_PX)
        width, height = (max(MIN_SIDE_PX, round(side / shrink)) for side in (width, height))
        rule, mean, std = ResizeRule(height=height, width=width), [0.5] * 3, [0.25] * 3
        batch_size = min(128, max(8, len(splits.train) // 16))
        epochs = min(60, max(10, 500 * batch_size // len(splits.train)))  # little data still needs some 500 steps
    else:
        network = create_pretrained(arch, num_classes=len(splits.labels))
        config = published_config(network)
        rule, mean, std = resize_rule(arch, config), config["mean"], config["std"]
        batch_size, epochs = 32, 0
    recipe = Recipe(
        arch=arch,
        epochs=epochs if choices.epochs is None else choices.epochs,
        batch_size=batch_size,
        flip=choices.flip is not False,
        seed=seed,
        mean=mean,
        std=std,
        data_fingerprint=splits.fingerprint(),
    )
    provenance = {
        "source": "convserve train",
        "data": folder.resolve().name,
        "training_images": len(splits.train),
        **recipe.model_dump(include={"arch", "batch_size", "flip", "seed"}),
    }
    return Checkpoint(recipe, ModelCard(labels=splits.labels, resize=rule, provenance=provenance), network), splits


def _resume(folder: Path, run: Path, choices: Choices) -> tuple[Checkpoint, data.Splits]:
    state = Checkpoint.load(run)
    for name, asked in dataclasses.asdict(choices).items():
        if asked is not None and asked != (stored := getattr(state.recipe, name)):
            raise DataError(f"--{name} is {asked}, but {run} was started with {stored}; leave it out to resume")
    splits = data.find_splits(folder, state.recipe.seed)
    if splits.fingerprint() != state.recipe.data_fingerprint:
        raise DataError(f"the training pictures in {folder} are not those that {run} began with; start a new run")
    return state, splits


def _finish(state: Checkpoint, splits: data.Splits, run: Path) -> Path:
    """Export, score the exported file, and record that score in its card, the checkpoint and the report."""
    model = run / MODEL_NAME
    export(state.source(), model)
    classifier = Classifier(model, "cpu")
    split, samples = ("test", splits.test) if splits.test else ("validation", splits.val)
    score = evaluate(classifier, samples)
    for path, cause in score.unreadable.items():
        note(f"Left out {path}: {cause}")
    accuracy = Accuracy(top1=score.top1, images=score.images, data=f"{state.card.provenance['data']}, {split} split")
    state.card.accuracy = classifier.card.accuracy = accuracy
    state.save(run)
    with replacing(model) as draft:
        save_model(onnx.load(model), classifier.card, draft)
    report = {"recipe": state.recipe.model_dump(), "epochs": state.history, split: dataclasses.asdict(score)}
    with replacing(run / REPORT_NAME) as draft:
        draft.write_text(json.dumps(report, indent=2) + "\n")
    note(f"Top-1 {score.top1:.1%} on {score.images} {split} pictures")
    return model


def _torch_device(device: Device) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError("device cuda was asked for, but PyTorch finds no usable GPU; use --device cpu")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")
