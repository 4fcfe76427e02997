"""`python -m benchmarks.serving`, which `make bench` runs."""

import datetime
import json
import platform
import re
import shutil
import subprocess
import time
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.serving.charts import draw, draw_trained
from benchmarks.serving.decoding import race_decoders, widest_photo
from benchmarks.serving.markdown import Results, comparisons, rewrite, tables, trained_models
from benchmarks.serving.model_files import ModelFiles
from benchmarks.serving.rows import DECODE, ROWS, TEST_SPLITS, TRAINED
from benchmarks.serving.runner import RowRunner
from benchmarks.serving.trained import lineup, race_trained
from convserve.cpus import cpu_budget, has_bf16
from convserve.terminal import note

ROOT = Path(__file__).parents[3]
WORK = ROOT / ".work"
DATA_SETS = ("imagenet-full", "imagenet-val", "photos", "cifar10", *TEST_SPLITS)
PARTS = (TRAINED, *ROWS, DECODE)


def main(
    peers: Annotated[Path, typer.Option(help="The peers' virtual environment.")],
    rows: Annotated[list[str] | None, typer.Argument(help=f"Any of: {', '.join(PARTS)}. Default: all.")] = None,
    data: Annotated[Path, typer.Option(help=f"The folder that holds {', '.join(DATA_SETS)}.")] = WORK / "data",
    rounds: Annotated[int, typer.Option(min=3, help="Turns for each server.")] = 3,
    seconds: Annotated[int, typer.Option(min=1, max=600, help="Length of a turn.")] = 5,
    build_only: Annotated[bool, typer.Option(help="Make the model files, and stop.")] = False,
    sweep_only: Annotated[bool, typer.Option(help="Tune the peers, and stop.")] = False,
    tables_only: Annotated[bool, typer.Option(help="Rewrite the tables and the chart from stored results.")] = False,
) -> None:
    """Race convserve against its peers, store the raw results, and rewrite the tables in the docs."""
    if unknown := set(rows or ()) - set(PARTS):
        raise typer.BadParameter(f"there is no row {', '.join(unknown)}; the rows are {', '.join(PARTS)}")
    chosen, hardware, started = rows or PARTS, _hardware(), time.monotonic()
    results = Path(__file__).parent / "results" / re.sub(r"\W+", "-", hardware.lower())

    def say(text: str) -> None:
        note(f"[{datetime.timedelta(seconds=round(time.monotonic() - started))}] {text}")

    def store(name: str, **found: object) -> None:
        record = {"hardware": hardware, "date": str(datetime.date.today()), **_versions(), **found}
        (results / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")

    if not tables_only:
        _check_machine(data)
        models = ModelFiles(WORK / "bench", data.resolve())
        runners = [RowRunner(name, models, peers, say) for name in chosen if name in ROWS]
        for runner in runners:
            say(f"{runner.name}: model files")
            runner.build()
        lineups = {name: lineup(name, models, peers) for name in TEST_SPLITS if TRAINED in chosen}
        if build_only:
            return
        results.mkdir(parents=True, exist_ok=True)
        if lineups and not sweep_only:
            tests = {name: data / name / split for name, split in TEST_SPLITS.items()}
            store(TRAINED, data={name: race_trained(lineups[name], tests[name], peers, rounds, say) for name in tests})
        for number, runner in enumerate(runners, 1):
            say(f"Row {number} of {len(runners)}: {runner.row.title}")
            winners = runner.tune(results / "sweeps.json")
            if not sweep_only:
                store(runner.name, seconds=seconds, entrants=runner.race(winners, rounds, seconds))
        if DECODE in chosen and not sweep_only:
            say("Decoding")
            store(DECODE, formats=race_decoders(widest_photo(data)))
        say("Done")
    if stored := _stored(results):
        texts = tables(stored)
        print(*texts.values(), sep="\n\n")
        draw(comparisons(stored), ROOT / "docs" / "performance.svg")
        if TRAINED in stored:
            draw_trained(trained_models(stored), ROOT / "docs" / "trained.svg")
        (results / "entrants.md").write_text(f"{texts['conditions']}\n\n{texts.pop('details')}\n")
        others = [tables(_stored(folder)) for folder in sorted(results.parent.iterdir()) if folder != results]
        texts["others"] = "\n\n".join(f"{each['conditions']}\n\n{each['summary']}" for each in others)
        rewrite(ROOT / "docs" / "performance.md", texts)
        rewrite(ROOT / "README.md", {"summary": texts["summary"]})


def _stored(results: Path) -> Results:
    return {name: json.loads(path.read_text()) for name in PARTS if (path := results / f"{name}.json").exists()}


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
    return ", ".join(
        [name[1] if name else platform.machine(), *best, *(["bf16"] if has_bf16() else []), f"{cpu_budget()} cores"]
    )


def _versions() -> dict[str, object]:
    peers = (Path(__file__).parent / "peers" / "requirements.txt").read_text().split()
    ours = {name: version(name) for name in ("convserve", "onnxruntime", "openvino")}
    return {"versions": {"python": platform.python_version(), **ours}, "peers": peers}


typer.run(main)
