"""`predict --out` on one flat folder of hard links: peak memory and rate, across a kill and a resume. Linux only."""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from convserve.datasets import image_files

MOST_LINKS = 60_000  # to one file; ext4 allows 65,000


def fill(folder: Path, images: list[bytes], count: int) -> None:
    folder.mkdir()
    originals = [folder / f"{number:08}.jpg" for number in range(min(count, max(len(images), count // MOST_LINKS + 1)))]
    for path, image in zip(originals, itertools.cycle(images)):
        path.write_bytes(image)
    for number, path in zip(range(len(originals), count), itertools.cycle(originals)):
        os.link(path, f"{folder}/{number:08}.jpg")


def run(name: str, arguments: list[str], out: Path, should_kill: Callable[[], bool] = lambda: False) -> None:
    before, start = len(paths_in(out)), time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "convserve", "predict", *arguments, "--out", out]) as process:
        peak_kb = 0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()  # getrusage would count this process's pages too
            peak_kb = max([peak_kb, *(int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line)])
            if should_kill():
                process.kill()
            time.sleep(0.05)
    seconds, paths = time.perf_counter() - start, paths_in(out)
    rate = (len(paths) - before) / seconds
    print(
        f"{name}: {len(paths):,} rows of {len(set(paths)):,} files, {rate:,.0f} a second, peak {peak_kb / 1024:.0f} MB"
    )


def paths_in(table: Path) -> list[bytes]:
    if not table.exists():
        return []
    with table.open("rb") as lines:
        return [line.partition(b",")[0] for line in lines if line.endswith(b"\n")][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path, help="A folder of images, which are repeated.")
    parser.add_argument("--files", type=int, default=1_000_000)
    options = parser.parse_args()
    images = [file.read_bytes() for file in itertools.islice(image_files(options.images), 1000)]
    with tempfile.TemporaryDirectory() as scratch:
        few, many = Path(scratch, "few"), Path(scratch, "many")
        fill(few, images, options.files // 100)
        fill(many, images, options.files)
        run("a hundredth", [options.model, str(few)], small := few.with_suffix(".csv"))
        out, half = many.with_suffix(".csv"), 50 * small.stat().st_size
        run("killed half-way", [options.model, str(many)], out, lambda: out.exists() and out.stat().st_size > half)
        run("resumed", [options.model, str(many), "--resume"], out)


if __name__ == "__main__":
    main()
