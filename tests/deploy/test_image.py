"""deploy/Dockerfile, built by buildah on a Debian base that is made here, and run with no container engine."""

import contextlib
import json
import os
import platform
import re
import shutil
import signal
import sys
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from convserve import Classifier
from convserve_service.server.startup import SAMPLE_IMAGE
from deploy.programs import CHECKOUT, DEPLOY, free_ports, run, running
from kit import Server, colour_folders, colour_model, encode, multipart, plain, scene, serving, wait_for


def first_process(sandbox):
    """The id, as seen from outside, of the container's PID 1."""
    return int(Path(f"/proc/{sandbox.pid}/task/{sandbox.pid}/children").read_text())


@dataclass
class Image:
    root: Path
    config: dict

    def command(self, *arguments, env=None, mounts=()):
        """Run `arguments` as an engine would: as PID 1 and the image's user, unprivileged, on a read-only root."""
        variables = dict(pair.split("=", 1) for pair in self.config["Env"]) | {"HOME": "/tmp"} | (env or {})
        user, group = self.config["User"].split(":")
        return [
            *("bwrap", "--ro-bind", self.root, "/", "--dev", "/dev", "--proc", "/proc", *mounts, "--chdir", "/"),
            *("--unshare-pid", "--as-pid-1", "--clearenv"),
            *(word for name, value in variables.items() for word in ("--setenv", name, str(value))),
            *("setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--no-new-privs"),
            *arguments,
        ]

    def health(self, port, status):
        kind, *check = self.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return run(*self.command(*check, env={"CONVSERVE_PORT": port}), status=status)

    @contextlib.contextmanager
    def serving(self, log, env=None, mounts=()):
        """The image's own command, on loopback. Yields a Server."""
        (port,) = free_ports(1)
        env = {"CONVSERVE_HOST": "127.0.0.1", "CONVSERVE_PORT": port} | (env or {})
        command = self.command(*self.config["Entrypoint"], *self.config["Cmd"], env=env, mounts=mounts)
        with running(*command, log=log) as process:
            try:
                process.wait_until(lambda: "Ready at" in log.read_text())
                yield Server(process, port)
            finally:
                if process.poll() is None:  # bubblewrap passes no signal on
                    os.kill(first_process(process), signal.SIGKILL)

    def packages(self):
        found = distributions(path=[str(*self.root.glob("opt/convserve/lib/*/site-packages"))])
        return {canonicalize_name(package.name): package.version for package in found}

    def megabytes(self):
        return int(run("du", "--summarize", "--bytes", self.root).split()[0]) / 1e6


class Builder:
    def __init__(self, folder):
        self.folder = folder
        release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        run("mmdebstrap", "--variant=apt", "--include=python3-venv", release, folder / "base.tar")
        container = self.buildah("from", "scratch")
        self.buildah("add", container, folder / "base.tar", "/")
        self.buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self.buildah("commit", "--rm", container, "base")

        # What a clone holds, with a model such as users leave there: a space in its path, and for its owner only.
        self.context = folder / "context"
        for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split(
            "\0"
        ):
            if (CHECKOUT / name).is_file():
                (self.context / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CHECKOUT / name, self.context / name)
        (self.context / "runs/my run").mkdir(parents=True)
        colour_model(self.context / "runs/my run/colours.onnx").chmod(0o600)

    def buildah(self, *arguments):
        storage = ["--root", self.folder / "images", "--runroot", self.folder / "run", "--storage-driver", "overlay"]
        return run("buildah", *storage, *arguments).strip()

    def build(self, **arguments):
        options = [f"--build-arg={name}={value}" for name, value in {"BASE": "base", **arguments}.items()]
        options += ["--isolation=chroot", "--pull-never", "--layers", "--volume=/etc/ssl/certs:/etc/ssl/certs:ro"]
        # The OCI format has no place for a health check.
        self.buildah("build", *options, "--format=docker", "--tag=built", "-f", "deploy/Dockerfile", self.context)
        return self.open("built")

    def open(self, name):
        config = json.loads(self.buildah("inspect", "--type", "image", name))["Docker"]["config"]
        return Image(Path(self.buildah("mount", self.buildah("from", "--pull-never", name))), config)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    builder = Builder(tmp_path_factory.mktemp("build"))
    yield builder
    builder.buildah("rm", "--all")
    builder.buildah("rmi", "--all", "--force")


@pytest.fixture(scope="module")
def image(builder):
    return builder.build()


@pytest.mark.real_data
def test_the_image_is_pinned_and_has_no_torch(image):
    installed = image.packages()
    pins = re.findall(r"^([\w.-]+)==(\S+)", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE)
    pinned = {(canonicalize_name(name), version) for name, version in pins}
    assert {"onnxruntime", "grpcio", "opentelemetry-sdk"} <= installed.keys()
    assert "torch" not in installed
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image.config["Env"]  # where GKE puts the driver
    assert {name for name, _ in installed.items() - pinned} == {"convserve"}


@pytest.mark.real_data
def test_the_image_adds_at_most_300_mb_to_its_base(image, builder):
    added = image.megabytes() - builder.open("base").megabytes()
    print(f"{added:.0f} MB over the base")
    assert added <= 300


@pytest.mark.real_data
def test_the_image_classifies_as_a_plain_user_and_drains_on_sigterm(image, real_data, tmp_path):
    ships = sorted(real_data("cifar10").glob("test/ship/*"))[:20]
    photo = max(real_data("photos").glob("*.jp*g"), key=lambda file: file.stat().st_size)
    with image.serving(tmp_path / "log", {"CONVSERVE_DRAIN_DELAY_S": 3}) as server:
        answers = [server.post("/predict", file.read_bytes()).json["predictions"][0]["label"] for file in ships]
        assert answers == [ranking[0].label for ranking in Classifier().predict(ships)]
        # Nothing may need a temporary file: not a large form, and not what is imported on first use.
        assert server.post("/predict", *multipart(photo.read_bytes())).status == 200
        assert [server.get(path).status for path in ("/", "/report", "/docs", "/metrics")] == [200] * 4
        image.health(server.port, status=0)

        pid = first_process(server.process)
        status = Path(f"/proc/{pid}/status").read_text()
        assert "\nUid:\t10001\t10001\t" in status
        assert f"\nNSpid:\t{pid}\t1\n" in status
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: server.get("/readyz").status == 503)
        assert server.post("/predict", ships[0].read_bytes()).status == 200
        assert "HTTP 503" in image.health(server.port, status=1)
        assert server.process.wait(30) == 0
    assert "no answer" in image.health(server.port, status=1)


@pytest.mark.real_data
def test_a_mounted_model_is_served_on_the_cores_of_the_quota(image, tmp_path):
    for folder in ("models", "cgroup"):
        (tmp_path / folder).mkdir()
    colour_model(tmp_path / "models/mounted.onnx")
    mounts = ["--ro-bind", tmp_path / "models", "/models"]
    mounts += ["--tmpfs", "/sys", "--perms", "0755", "--dir", "/sys/fs"]
    mounts += ["--ro-bind", tmp_path / "cgroup", "/sys/fs/cgroup"]
    for quota, lanes in (("100000", 1), ("max", len(os.sched_getaffinity(0)))):
        (tmp_path / "cgroup/cpu.max").write_text(f"{quota} 100000\n")  # what --cpus=1, and no limit, put there
        with image.serving(tmp_path / "log", mounts=mounts) as server:
            assert server.post("/models/mounted/predict", plain("green")).json["predictions"][0]["label"] == "green"
            assert server.metric("convserve_lanes") == lanes


@pytest.mark.real_data
def test_slimming_left_the_extras_and_the_other_commands_whole(image, tmp_path):
    with image.serving(
        tmp_path / "log", {"CONVSERVE_GRPC_PORT": 0, "CONVSERVE_TRACES": 1, "OTEL_SDK_DISABLED": "true"}
    ) as server:
        assert server.post("/predict", encode(scene(), "AVIF")).status == 200
        colour_model(colour_folders(tmp_path / "work/images").parent / "m.onnx")
        (tmp_path / "work").chmod(0o777)
        for command in (
            "optimize /tmp/m.onnx --data /tmp/images --out /tmp/fast.onnx",
            f"load {server.url} --images /tmp/images --duration 1 --html /tmp/load.html",
        ):
            run(*image.command("convserve", *command.split(), mounts=["--bind", tmp_path / "work", "/tmp"]))
    assert (tmp_path / "work/fast.onnx").is_file()
    assert "<svg" in (tmp_path / "work/load.html").read_text()


@pytest.mark.real_data
def test_a_model_is_baked_in_by_one_argument(builder, tmp_path):
    with builder.build(MODEL="runs/my run/colours.onnx").serving(tmp_path / "log") as server:
        assert [model["name"] for model in server.get("/models").json["models"]] == ["colours"]
        assert server.post("/predict", plain("blue")).json["predictions"][0]["label"] == "blue"


@pytest.mark.soak
def test_one_argument_adds_openvino_and_slimming_leaves_it_whole(builder, tmp_path):
    image = builder.build(OPENVINO="yes")
    print(f"{image.megabytes() - builder.open('base').megabytes():.0f} MB over the base")
    with image.serving(tmp_path / "log", {"CONVSERVE_ENGINE": "openvino", "CONVSERVE_GRPC_PORT": 0}) as server:
        assert server.get("/models/cifar10").json["engine"] == "openvino"
        assert server.post("/predict", SAMPLE_IMAGE.read_bytes()).json["predictions"][0]["label"] == "ship"


@pytest.mark.soak
def test_the_cuda_image_has_one_runtime_and_never_falls_back_to_the_cpu(builder, tmp_path):
    image = builder.build(DEVICE="cuda")
    print(f"{image.megabytes() - builder.open('base').megabytes():.0f} MB over the base")
    assert [name for name in image.packages() if "onnxruntime" in name] == ["onnxruntime-gpu"]
    # No GPU is passed in. Everything but the driver's own library must be there.
    load = "import convserve.runtime.session as s; s.onnxruntime.preload_dlls(); "
    load += "print(open('/proc/self/maps').read())"
    assert {"libcudnn", "libcublas", "libcudart"} <= set(
        re.findall(r"libcu\w+", run(*image.command("python", "-c", load)))
    )
    env = {"CONVSERVE_HOST": "127.0.0.1", "CONVSERVE_PORT": 0}
    assert "cuda" in run(*image.command("convserve", "serve", env=env), status=1, timeout=120)
    with image.serving(tmp_path / "log", {"CONVSERVE_DEVICE": "cpu"}) as server:
        assert server.post("/predict", plain("red")).status == 200


@pytest.mark.soak
def test_the_training_image_trains(builder, tmp_path):
    image = builder.build(EXTRAS="train")
    print(f"{image.megabytes() - builder.open('base').megabytes():.0f} MB over the base")
    scratch = tmp_path / "scratch"
    colour_folders(scratch / "images", each=12)
    scratch.chmod(0o777)
    torchrun = ["torchrun", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", "--module", "convserve"]
    train = ["train", "/tmp/images", "--out", "/tmp/run", "--epochs", "1"]
    mounts = ["--bind", scratch, "/tmp", "--perms", "1777", "--tmpfs", "/dev/shm"]
    run(*image.command(*torchrun, *train, mounts=mounts), timeout=300)
    assert (scratch / "run/model.onnx").is_file()


@pytest.mark.real_data
def test_the_health_check_speaks_tls_when_the_server_does(colours, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    run("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=x", "-out", cert, "-keyout", key)
    env = os.environ | {"CONVSERVE_TLS_CERT": str(cert), "CONVSERVE_TLS_KEY": str(key), "CONVSERVE_API_KEY": "key"}
    with serving(colours, env=env) as server:
        env |= {"CONVSERVE_HOST": "0.0.0.0", "CONVSERVE_PORT": str(server.port)}
        run(sys.executable, "-S", DEPLOY / "healthcheck.py", env=env)
