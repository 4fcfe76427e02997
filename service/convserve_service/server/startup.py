"""Start-up of `convserve serve`: its sockets, the choice of one process or a supervisor, and the first lines."""

import contextlib
import functools
import shlex
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from convserve.cpus import cpu_budget
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve.runtime.memory import keep_freed_memory, limit_heaps
from convserve.terminal import printable
from convserve_service.models.store import Catalog
from convserve_service.server.http_server import GRPC, HttpServer
from convserve_service.service import single_process
from convserve_service.settings import Settings, SettingsError
from convserve_service.telemetry.json_logs import log_as_json

BACKLOG = 4096
MB_FOR_EACH_HEAP = 2000
SAMPLE_IMAGE = BUNDLED_MODEL.with_name("sample.jpg")


def serve(paths: Sequence[Path], settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. Whatever would stop it from starting raises a ConvserveError."""
    log_as_json()
    keep_freed_memory()
    if settings.memory_mb:
        limit_heaps(max(1, int(settings.memory_mb / MB_FOR_EACH_HEAP)))
    cores, can_fork = settings.cores or cpu_budget(), sys.platform == "linux"
    if (settings.workers or 1) > 1 and not can_fork:
        raise SettingsError(f"--workers is {settings.workers}, but more than 1 needs Linux")
    with contextlib.ExitStack() as sockets:  # first, so that a taken port is reported at once
        ports = {"--port": settings.port, "--grpc-port": settings.grpc_port}
        listeners = [
            sockets.enter_context(_listen(settings.host, port, flag))
            for flag, port in ports.items()
            if port is not None
        ]
        announce = functools.partial(_announce, settings, listeners)
        if can_fork and (settings.workers or cores) > 1:
            from convserve_service.server.supervisor import Supervisor  # it cannot be imported where there is no fork

            Supervisor(paths, settings, cores, listeners).run(announce)
            return
        service, watcher, notes = single_process(paths, settings)
        with contextlib.closing(watcher):
            HttpServer(service, lambda: announce(watcher.catalog, [service.lanes], notes)).run(listeners)


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = flag == "--grpc-port" and host == "::"  # gRPC's custom
        return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, TypeError) as error:  # TypeError: a host that cannot be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(f"cannot listen on {host}:{port}: {cause}; choose another {flag} or --host") from None


def _announce(
    settings: Settings, listeners: list[socket.socket], catalog: Catalog, lanes: list[int], memory_notes: Sequence[str]
) -> None:
    host, port = listeners[0].getsockname()[:2]
    grpc_port = listeners[GRPC].getsockname()[1] if len(listeners) > GRPC else None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    url = f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"
    models = ", ".join(
        f"{entry.file.name} {entry.file.version} ({entry.device}, {entry.engine}, {entry.precision}"
        f"{'' if entry.block in catalog.live else ', staged'})"
        for entry in catalog.entries
    )
    key = ' -H "Authorization: Bearer $CONVSERVE_API_KEY"' if settings.api_key else ""
    notes = dict.fromkeys([*(note for entry in catalog.entries for note in entry.notes), *memory_notes])
    print(
        f"Ready at {url}{f', and for gRPC at {host}:{grpc_port}' if grpc_port else ''}",
        f"  Models: {models}. Processes: {len(lanes)}. Lanes in each: {' or '.join(map(str, sorted(set(lanes))))}.",
        f"  Try: curl{key} --data-binary {shlex.quote(f'@{SAMPLE_IMAGE}')} {url}/predict",
        *(f"  Note: {printable(note)}" for note in notes),
        sep="\n",
        flush=True,
    )
