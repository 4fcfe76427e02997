"""`convserve export`."""

from pathlib import Path
from typing import Annotated

import typer

from convserve.errors import ModelError


def command(
    source: Annotated[str, typer.Argument(help="A run folder, or a timm name such as timm/resnet18.a1_in1k.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The model file to write.")],
) -> None:
    """Turn a training run or a pretrained timm model into one model file.

    The file is checked against PyTorch at several batch sizes, and is not written if they differ.
    """
    if Path(source).is_file():
        raise ModelError(f"{source} is a file; give the run folder that `convserve train` made, or a timm name")

    # PyTorch takes seconds to import; --help should not.
    from convserve_export.exporter import CHECKED_BATCH_SIZES, export
    from convserve_export.timm_models import load_timm
    from convserve_training.checkpoint import Checkpoint

    loaded = Checkpoint.load(Path(source)).source() if Path(source).is_dir() else load_timm(source)
    difference = export(loaded, out)
    print(
        f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB, {len(loaded.card.labels)} classes). It matches PyTorch at "
        f"batch sizes {', '.join(map(str, CHECKED_BATCH_SIZES))}: log probabilities differ by at most {difference:.1e}."
    )
