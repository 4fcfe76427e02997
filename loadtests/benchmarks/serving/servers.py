"""Starting, watching and stopping one entrant, always on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin

from benchmarks.serving.rows import Settings
from convserve_loadtests.protocols import Protocol, encode

START = Path(__file__).parent / "peers" / "start"
ROUTES = {"mosec": "/inference", "triton": "/v2/models/peer/infer"}
START_TIMEOUT_S = 90
# In /proc/PID/smaps: a mapping's offset and path, its resident kB, and how many of those are the process's own copies.
_MAPPED_FILE = re.compile(
    r"^\S+ \S+ (\w+) \S+ \d+ +(/.*)\n(?:.*\n)*?Rss: +(\d+)(?:.*\n)*?Anonymous: +(\d+)", re.MULTILINE
)


@dataclass
class Entrant:
    server: str
    model: Path
    settings: Settings


@dataclass
class Running:
    url: str
    protocol: Protocol
    group: int  # the process group
    ready_s: float = 0

    def ask(self, image: bytes) -> bytes:
        return fetch(self.url, *encode(self.protocol, image))

    def engine(self) -> str:
        """What convserve runs its one model on, and at which precision."""
        (model,) = json.loads(fetch(urljoin(self.url, "/models")))["models"]
        return f"{model['engine']} {model['precision']}"

    def memory_mb(self) -> float:
        """Resident in all its processes, where a page that they share counts once.

        Plain PSS would charge convserve only half for the libraries that this process has loaded too.
        """
        kilobytes, files = 0, Counter[tuple[str, str]]()
        for pid in _members(self.group):
            rollup = _read(Path(f"/proc/{pid}/smaps_rollup"))
            kilobytes += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
            for offset, path, resident, copied in _MAPPED_FILE.findall(_read(Path(f"/proc/{pid}/smaps"))):
                if not path.startswith(("/dev/", "/memfd:")):  # shared memory, which is counted above
                    files[path, offset] = max(files[path, offset], int(resident) - int(copied))
        return (kilobytes + files.total()) * 1024 / 1e6


def fetch(url: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, body, headers or {}), timeout=60) as response:
        answer: bytes = response.read()
        return answer


@contextlib.contextmanager
def running(entrant: Entrant, peers_venv: Path, image: bytes) -> Iterator[Running]:
    """The server, once it has classified `image`. That is the one meaning of ready that all of them share."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CONVSERVE_")}
    if entrant.server == "convserve":
        command = [sys.executable, "-m", "convserve", "serve", str(entrant.model.resolve()), "--port", str(port)]
        command += [f"--{name}={value}" for name, value in entrant.settings.items()]
    else:
        command = [str(START), entrant.server, str(peers_venv.resolve())]
        settings = entrant.settings | {"MODEL": str(entrant.model.resolve()), "PORT": port}
        environment |= {name: str(value) for name, value in settings.items()}

    with tempfile.TemporaryDirectory() as scratch, (Path(scratch) / "log").open("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, env=environment | {"TMPDIR": scratch}, cwd=scratch, stdout=log, stderr=log, start_new_session=True
        )
        url = f"http://127.0.0.1:{port}{ROUTES.get(entrant.server, '/predict')}"
        server = Running(url, "v2" if entrant.server == "triton" else "raw", process.pid)
        try:
            while not _answers(server, image):
                if process.poll() is not None or time.perf_counter() - started > START_TIMEOUT_S:
                    raise RuntimeError(f"{entrant.server} did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            server.ready_s = time.perf_counter() - started
            wait_until_idle(server)
            yield server
        finally:
            _stop(process)


def wait_until_idle(server: Running) -> None:
    """Until its last worker has loaded and its queue has drained: under a third of a core in use, or 15 s."""
    deadline, before = time.monotonic() + 15, _cpu_seconds(server.group)
    while time.monotonic() < deadline:
        time.sleep(0.15)
        before, earlier = _cpu_seconds(server.group), before
        if before - earlier < 0.05:
            return


def _answers(server: Running, image: bytes) -> bool:
    try:
        server.ask(image)
    except OSError:
        return False
    return True


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kill the whole group: some peers leave children behind, and none has anything to save."""
    shared_memory = {
        Path(line.split()[5])
        for pid in _members(process.pid)
        for line in _read(Path(f"/proc/{pid}/maps")).splitlines()
        if "/dev/shm/" in line
    }
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for path in shared_memory:  # Triton's would outlive it
        path.unlink(missing_ok=True)


def _members(group: int) -> dict[int, list[str]]:
    """Each process of the group, with the fields of its /proc/PID/stat that follow its name."""
    every = {
        int(path.parent.name): _read(path).rpartition(")")[2].split() for path in Path("/proc").glob("[0-9]*/stat")
    }
    return {pid: fields for pid, fields in every.items() if fields and int(fields[2]) == group}


def _cpu_seconds(group: int) -> float:
    return sum(int(fields[11]) + int(fields[12]) for fields in _members(group).values()) / os.sysconf("SC_CLK_TCK")


def _read(path: Path) -> str:
    """Empty if the process has just ended."""
    try:
        return path.read_text()
    except OSError:
        return ""
