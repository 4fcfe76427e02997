"""The `convserve` command. Each part owns its commands; a command's module is imported only when it is called."""

import importlib
import io
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from convserve.errors import ConvserveError
from convserve.files import full_disk

# Name -> (module with a function called `command`, summary).
COMMANDS = {
    "train": ("convserve_training.command", "Train a classifier on class folders, a CSV or a named data set."),
    "export": (
        "convserve_export.command",
        "Turn a run, or a PyTorch, hub or ONNX model, into one model file.",
    ),
    "optimize": ("convserve_export.optimize.command", "Make a model faster on this machine, at a checked accuracy."),
    "eval": ("convserve.cli.evaluate", "Measure a model's accuracy on class folders, a CSV or a named data set."),
    "compare": ("convserve.cli.compare", "Compare two models on the same images, with or without labels."),
    "calibrate": ("convserve.cli.calibrate", "Fit the cuts that make each answer accept, review or unknown."),
    "predict": ("convserve.cli.predict", "Classify image files, folders and archives."),
    "report": ("convserve.cli.report", "Show each layer's shape, parameters, MACs and FLOPs."),
    "serve": ("convserve_service.command", "Serve models over HTTP."),
    "load": ("convserve_loadtests.command", "Load-test a running server."),
}
# Module -> the extra that installs it.
EXTRAS = {
    **dict.fromkeys(("torch", "torchvision", "timm", "onnxscript", "safetensors"), "train"),
    **dict.fromkeys(("transformers", "huggingface_hub"), "hf"),
    "grpc": "grpc",
    "openvino": "openvino",
    "opentelemetry": "otel",
    "onnxruntime_ep_webgpu": "webgpu",
}


def main() -> None:
    """Run the command line. An error that the user can mend ends as one line on stderr and exit code 1."""
    for name in ("SIGTERM", "SIGHUP"):  # unwind as Ctrl-C does, which removes half-written files
        if (stop := getattr(signal, name, None)) and signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # spell out what its encoding lacks, as stderr does
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            _app(called=sys.argv[1] if sys.argv[1:] else None)(prog_name="convserve")
        finally:
            _flush_results()
    except ConvserveError as error:
        _fail(str(error))
    except (OSError, RuntimeError) as error:  # PyTorch calls a full disk a RuntimeError
        if not isinstance(cause := full_disk(error) or error, OSError):
            raise
        _fail(f"{os.fsdecode(cause.filename)}: {cause.strerror}" if cause.filename else cause.strerror or str(cause))
    except MemoryError:
        _fail("out of memory; free some, or raise this process's limit")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if (extra := EXTRAS.get(package)) is None:
            raise
        _fail(f"this needs {package}, from the '{extra}' extra. In a convserve checkout, run: pip install '.[{extra}]'")


def _flush_results() -> None:
    """Left to Python's exit, a failure to write them would show as a traceback."""
    try:
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would try again
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has all that it wants
            raise


def _app(called: str | None) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name, (module, summary) in COMMANDS.items():
        function = importlib.import_module(module).command if name == called else lambda: None
        app.command(name, short_help=summary)(function)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"convserve {version('convserve')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """From a folder of images to a monitored HTTP classifier."""


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(1)
