"""A run's folder: who may write to it, and its scratch space."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock

from convserve.errors import DataError
from convserve.model.paths import RUN_FLOAT_MODEL, RUN_MODEL
from convserve_training import checkpoint

MODEL, FLOAT_MODEL = RUN_MODEL, RUN_FLOAT_MODEL
PAGE, REPORT, SUSPECTS = "report.html", "report.json", "suspect-labels.csv"
MEMO = "features.pt"
SCRATCH = ".convserve-cache"  # hidden, so that a run inside its own data is not taken for a class

IfExists = Literal["refuse", "resume", "overwrite"]


@contextlib.contextmanager
def claim(run: Path, if_exists: IfExists) -> Iterator[bool]:
    """Hold `run` against other runs, and yield whether there is a checkpoint to go on from.

    The scratch folder outlives only a failure that can be resumed, which then need not decode again.
    """
    existed, scratch, saved = run.exists(), run / SCRATCH, run / checkpoint.FILE_NAME
    resuming = if_exists == "resume" and saved.exists()
    files = (checkpoint.FILE_NAME, MODEL, FLOAT_MODEL, MEMO, PAGE, REPORT, SUSPECTS)
    if not resuming and if_exists != "overwrite" and (found := [name for name in files if (run / name).exists()]):
        resume = "--resume to go on with it, " if saved.exists() else ""
        raise DataError(f"{run} already holds a run ({found[0]}); add {resume}--overwrite, or choose another --out")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(scratch / "lock").acquire(blocking=False)  # the system frees it after a kill
    except filelock.Timeout:
        raise DataError(f"another `convserve train` is writing to {run}; choose another --out") from None
    keep_scratch = False
    try:
        with lock:
            for draft in (*run.glob(f".{checkpoint.FILE_NAME}.*.partial"), *scratch.glob(".*.partial")):
                draft.unlink()
            yield resuming
    except BaseException:
        keep_scratch = saved.exists() and not (run / MODEL).exists()
        raise
    finally:
        if not keep_scratch:
            shutil.rmtree(scratch, ignore_errors=True)
            if not existed and not any(run.iterdir()):
                run.rmdir()
