"""`convserve optimize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convserve.cli.options import DeviceOption, EngineOption, IncludeTrainingOption

if TYPE_CHECKING:
    from convserve.model.card import Optimization


def command(
    model: Annotated[Path, typer.Argument(help="A model file, or a run folder.")],
    data: Annotated[Path, typer.Option(help="Images to score on: whatever `eval` takes, or unlabelled ones.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The model file to write.")],
    keep: Annotated[float, typer.Option(help="The share of the original's top-1 (multi-label: mAP) to keep.")] = 0.99,
    calibrate: Annotated[
        Path | None, typer.Option(help="Images to calibrate on. Default: the train split, or a part of --data.")
    ] = None,
    agree: Annotated[float, typer.Option(help="Without labels: the share of answers that must stay the same.")] = 0.93,
    force: Annotated[bool, typer.Option("--force", help="Decide even on fewer than 300 scoring images.")] = False,
    cascade: Annotated[
        str,
        typer.Option(
            metavar="SMALL.onnx|PIXELS|auto|none",
            help="A cheap first stage that answers when it is sure. auto tries the model itself at lower resolutions.",
        ),
    ] = "auto",
    include_training: IncludeTrainingOption = False,
    device: DeviceOption = "auto",
    engine: EngineOption = "auto",
) -> None:
    """Write the fastest variant of a model that keeps its accuracy.

    Variants are timed on this machine's device, and scored on images that played no part in making them: on the CPU
    exact rewrites, int8 and cascades, on each engine; on a GPU fp16. If none is both faster and accurate enough, the
    output is the fp32 model.
    """
    # numpy and onnx take a while to import; --help should not.
    from convserve_export.optimize.pipeline import optimize

    record = optimize(
        model,
        data,
        out,
        calibrate=calibrate,
        keep=keep,
        agree=agree,
        force=force,
        include_training=include_training,
        cascade=cascade,
        device=device,
        engine=engine,
    )
    _show(record, out)


def _show(record: "Optimization", out: Path) -> None:
    from rich.table import Column, Table

    from convserve.terminal import console, printable

    labelled = record.criterion == "kept"
    figure = "top-1" if record.trials[0].map is None else "mAP"
    headings = ["images", "ms", "speed", "KL", "agree", *([figure, "kept"] if labelled else []), "95% interval"]
    table = Table(
        "variant",
        "engine",
        *(Column(each, justify="right", no_wrap=True) for each in headings),
        box=None,
        padding=(0, 0, 0, 2),
        pad_edge=False,
    )
    for trial in record.trials:
        table.add_row(
            trial.name + " *" * ((trial.name, trial.engine) == (record.chosen, record.engine)),
            trial.engine,
            str(record.images),
            f"{trial.ms_per_image:.3g}",
            f"{record.trials[0].ms_per_image / trial.ms_per_image:.2f}x",
            f"{trial.divergence:.4f}",
            *(f"{share:.1%}" for share in (trial.agreement, trial.map or trial.top1, trial.kept) if share is not None),
            "{:.1%}-{:.1%}".format(*trial.interval),
        )
    console().print(table)
    print()
    for name, recipe in {trial.name: trial.recipe for trial in record.trials if trial.recipe}.items():
        print(printable(f"{name}: {'; '.join(recipe)}"))
    print(f"\n{record.reason}")
    print(printable(f"Wrote {out} ({record.chosen} for {record.device}, {out.stat().st_size / 1e6:.1f} MB)."))
