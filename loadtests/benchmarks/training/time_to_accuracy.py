"""How much sooner `convserve train` reaches the test accuracy of a plain torchvision script, whole command for each.

Usage: python loadtests/benchmarks/training/time_to_accuracy.py CIFAR10_FOLDERS [--epochs 3]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

LADDER = [("small", 1), ("small", 2), ("small", 4), ("medium", 4), ("medium", 8), ("medium", 16), ("medium", 36)]


def main(data: Path, epochs: int = 3) -> None:
    """Run the plain script for EPOCHS on DATA/train and DATA/test, then ever longer runs until one is as accurate."""
    printed, plain_s = _timed(Path(__file__).with_name("plain_resnet18.py"), data, epochs)
    print(f"plain ResNet-18, {epochs} epochs: top-1 {float(printed):.2%} in {plain_s:.1f} s", flush=True)
    for arch, rounds in LADDER:
        with tempfile.TemporaryDirectory() as run:
            _, seconds = _timed("-m", "convserve", "train", data, "--out", run, "--arch", arch, "--epochs", rounds)
            top1 = json.loads(Path(run, "report.json").read_text())["top1"]
        print(f"convserve train --arch {arch} --epochs {rounds}: top-1 {top1:.2%} in {seconds:.1f} s", flush=True)
        if top1 >= float(printed):
            print(f"{plain_s / seconds:.1f} times sooner")
            return
    sys.exit("No run reached the plain script's accuracy.")


def _timed(*arguments: object) -> tuple[str, float]:
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *map(str, arguments)], text=True)
    return printed, time.perf_counter() - started


if __name__ == "__main__":
    typer.run(main)
