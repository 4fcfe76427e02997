"""The outside programs that check deploy/. `.ci/tools` installs them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import yaml

from kit import wait_for

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "deploy"


def program(name):
    folders = [str(CHECKOUT / ".work/tools/bin"), os.environ["PATH"], "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, f"{name} is not installed; .ci/tools installs it"
    return found


def run(name, *arguments, status=0, **options):
    """What a program prints, stdout first, once its exit status is checked."""
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + (done.stderr if status else "")


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as output:
            super().__init__(command, stdout=output, stderr=output, **options)

    def wait_until(self, condition, seconds=60):
        """Fails with the program's last words if it ends first."""
        wait_for(lambda: self.poll() is not None or condition(), seconds)
        assert self.poll() is None, self.log.read_text()[-3000:]


@contextlib.contextmanager
def running(name, *arguments, log, stop=signal.SIGKILL, **options):
    """A program in the background, with its output in the file `log`."""
    with Process([program(name), *map(str, arguments)], log, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def read_yaml(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def environment(container):
    """The variables of a Kubernetes container, but for those that the kubelet looks up."""
    return {variable["name"]: variable["value"] for variable in container["env"] if "value" in variable}
