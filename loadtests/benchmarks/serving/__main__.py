"""`python -m benchmarks.serving`, which `make bench` runs."""

import datetime
import json
import platform
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.serving.charts import draw
from benchmarks.serving.markdown import comparisons, rewrite, tables
from benchmarks.serving.model_files import ModelFiles
from benchmarks.serving.rows import ROWS
from benchmarks.serving.runner import RowRunner
from convserve.cpus import cpu_budget

ROOT = Path(__file__).parents[3]
WORK = ROOT / ".work"
DATA_SETS = ("imagenet-full", "imagenet-val", "photos", "cifar10")


def main(
    peers: Annotated[Path, typer.Option(help="The peers' virtual environment.")],
    rows: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(ROWS)}. Default: all.")] = None,
    data: Annotated[Path, typer.Option(help=f"The folder that holds {', '.join(DATA_SETS)}.")] = WORK / "data",
    rounds: Annotated[int, typer.Option(min=3, help="Turns for each server.")] = 3,
    seconds: Annotated[int, typer.Option(min=1, max=600, help="Length of a turn, or of a trial in the slo row.")] = 6,
    sweep_only: Annotated[bool, typer.Option(help="Tune the peers, and stop.")] = False,
    tables_only: Annotated[bool, typer.Option(help="Rewrite the tables and the chart from stored results.")] = False,
) -> None:
    """Race convserve against its peers, store the raw results, and rewrite the tables in docs/performance.md."""
    if unknown := set(rows or ()) - set(ROWS):
        raise typer.BadParameter(f"there is no row {', '.join(unknown)}; the rows are {', '.join(ROWS)}")
    hardware = _hardware()
    results = Path(__file__).parent / "results" / re.sub(r"\W+", "-", hardware.lower())
    results.mkdir(parents=True, exist_ok=True)
    if not tables_only:
        _check_machine(data)
        models = ModelFiles(WORK / "bench", data.resolve())
        for name in rows or ROWS:
            runner = RowRunner(name, data.resolve(), models, peers)
            winners = runner.tune(results / "sweeps.json")
            if not sweep_only:
                conditions = {"hardware": hardware, "date": str(datetime.date.today()), "seconds": seconds}
                record = conditions | {"versions": _versions(), "entrants": runner.race(winners, rounds, seconds)}
                (results / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    if stored := {name: json.loads(path.read_text()) for name in ROWS if (path := results / f"{name}.json").exists()}:
        text = tables(stored)
        rewrite(ROOT / "docs" / "performance.md", text)
        draw(comparisons(stored), ROOT / "docs" / "performance.svg")
        print(*text.values(), sep="\n\n")


def _check_machine(data: Path) -> None:
    if not shutil.which("wrk"):
        raise typer.BadParameter("wrk is not installed; on Debian and Ubuntu: apt-get install wrk")
    if (unpack := ROOT.parent / "shared" / "data" / "unpack").exists():
        subprocess.run([unpack, data, *DATA_SETS], check=True)
    if missing := [name for name in DATA_SETS if not (data / name).is_dir()]:
        raise typer.BadParameter(f"{data} lacks {', '.join(missing)}; docs/performance.md says what they hold")


def _hardware() -> str:
    """Cloud machines of several generations share one name, so the instructions that matter here are part of it."""
    about = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", about)
    best = [flag for flag in ("amx_int8", "avx512_vnni", "avx_vnni", "avx2", "asimddp") if flag in about.split()][:1]
    return ", ".join([name[1] if name else platform.machine(), *best, f"{cpu_budget()} cores"])


def _versions() -> dict[str, object]:
    peers = (Path(__file__).parent / "peers" / "requirements.txt").read_text().split()
    ours = {name: version(name) for name in ("convserve", "onnxruntime")}
    return {"python": platform.python_version(), **ours, "peers": peers}


typer.run(main)
