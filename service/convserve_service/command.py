"""`convserve serve`. Its options are made from the fields of Settings, so each is described once."""

import inspect
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from convserve_service.settings import ENV_PREFIX, Settings, flag

Models = Annotated[
    list[Path] | None,
    typer.Argument(
        envvar=f"{ENV_PREFIX}MODELS",
        help="Model files, or folders to watch. /predict uses the first. Default: the bundled CIFAR-10 model.",
    ),
]


def command(models: Models = None, **options: Any) -> None:
    """Serve models over HTTP.

    Every option is also an environment variable: --max-body-mb is CONVSERVE_MAX_BODY_MB. The bearer key is only
    a variable, CONVSERVE_API_KEY, because other users can read a command line.
    """
    settings = Settings.checked(**{name: value for name, value in options.items() if value is not None})

    # As PID 1 of a container, a process with no handler would ignore SIGTERM while it loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from convserve_service.server.startup import serve  # --help should not wait for FastAPI and onnxruntime

    serve(models or [], settings)


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """An option that is None unless it is given, which leaves the environment and the default to Settings."""
    default = "" if field.default is None or field.default is False else f" Default: {field.default}."
    option = typer.Option(flag(name), help=f"{field.description}{default}")
    kind: Any = field.annotation
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


_PARAMETERS = [
    inspect.signature(command).parameters["models"],
    *(_option(name, field) for name, field in Settings.model_fields.items() if name != "api_key"),
]
command.__signature__ = inspect.Signature(_PARAMETERS)  # type: ignore[attr-defined]
command.__annotations__ = {parameter.name: parameter.annotation for parameter in _PARAMETERS}
