"""Start-up of `convserve serve`: its sockets, the choice of one process or a supervisor, and the first lines."""

import contextlib
import shlex
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from convserve.cpus import cpu_budget
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve.runtime.memory import keep_freed_memory
from convserve.terminal import printable
from convserve_service.models.store import Catalog
from convserve_service.server.uvicorn_protocol import BACKLOG, HttpServer
from convserve_service.service import single_process
from convserve_service.settings import Settings, SettingsError
from convserve_service.telemetry.json_logs import log_as_json

SAMPLE_IMAGE = BUNDLED_MODEL.with_name("sample.jpg")


def serve(paths: Sequence[Path], settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. Whatever would stop it from starting raises a ConvserveError."""
    log_as_json()
    keep_freed_memory()
    cores, can_fork = settings.cores or cpu_budget(), sys.platform == "linux"
    if (settings.workers or 1) > 1 and not can_fork:
        raise SettingsError(f"--workers is {settings.workers}, but more than 1 needs Linux")
    with _binding(settings.host, settings.port, "--port") as family:  # first, so that a taken port is reported at once
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
    with listener:
        if can_fork and (settings.workers or cores) > 1:
            _serve_supervised(paths, settings, cores, listener)
        else:
            _serve_alone(paths, settings, listener)


def _serve_alone(paths: Sequence[Path], settings: Settings, listener: socket.socket) -> None:
    def announce() -> None:
        _announce(settings, listener, server.grpc.port if server.grpc else None, watcher.catalog, [service.lanes])

    service, watcher = single_process(paths, settings)
    with contextlib.closing(watcher):
        server = HttpServer(service, announce)
        server.run([listener])


def _serve_supervised(paths: Sequence[Path], settings: Settings, cores: int, listener: socket.socket) -> None:
    from convserve_service.server.supervisor import Supervisor  # it cannot be imported where there is no fork

    with socket.socket(listener.family) as reserved:
        if settings.grpc_port is not None:  # the workers share it, so one of them could not tell that it is taken
            with _binding(settings.host, settings.grpc_port, "--grpc-port"):
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                reserved.bind((settings.host, settings.grpc_port))
            settings = settings.model_copy(update={"grpc_port": reserved.getsockname()[1]})
        supervisor = Supervisor(paths, settings, cores, listener)
        supervisor.run(lambda catalog, lanes: _announce(settings, listener, settings.grpc_port, catalog, lanes))


@contextlib.contextmanager
def _binding(host: str, port: int, flag: str) -> Iterator[socket.AddressFamily]:
    try:
        yield socket.AF_INET6 if ":" in host else socket.AF_INET
    except (OSError, TypeError) as error:  # TypeError: a host that cannot be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(f"cannot listen on {host}:{port}: {cause}; choose another {flag} or --host") from None


def _announce(
    settings: Settings, listener: socket.socket, grpc_port: int | None, catalog: Catalog, lanes: list[int]
) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    url = f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"
    models = ", ".join(
        f"{entry.file.name} {entry.file.version} ({entry.device}, {entry.engine}, {entry.precision})"
        for entry in catalog.entries
    )
    key = ' -H "Authorization: Bearer $CONVSERVE_API_KEY"' if settings.api_key else ""
    notes = dict.fromkeys(note for entry in catalog.entries for note in entry.notes)
    print(
        f"Ready at {url}{f', and for gRPC at {host}:{grpc_port}' if grpc_port else ''}",
        f"  Models: {models}. Processes: {len(lanes)}. Lanes in each: {' or '.join(map(str, sorted(set(lanes))))}.",
        f"  Try: curl{key} --data-binary {shlex.quote(f'@{SAMPLE_IMAGE}')} {url}/predict",
        *(f"  Note: {printable(note)}" for note in notes),
        sep="\n",
        flush=True,
    )
