import json
import os
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from kit import serving

CHECKOUT = Path(__file__).parents[1]
NEEDS_AN_EXTRA = {
    "train . --out run": "train",
    "export timm/resnet18.a1_in1k --out m.onnx": "train",
    "export microsoft/resnet-50 --out m.onnx": "hf",
    "serve --port 0 --grpc-port 0": "grpc",
    "serve --port 0 --traces": "otel",
    "serve --port 0 --device webgpu": "webgpu",
}


def test_every_pinned_package_accepts_the_oldest_python_that_we_do():
    needs = {package.name: package.metadata.get("Requires-Python", "") for package in distributions()}
    assert "convserve" in needs
    assert {name: need for name, need in needs.items() if "3.11.0" not in SpecifierSet(need)} == {}


@pytest.mark.parametrize(  # pip builds the same wheel from git, so CI takes only that route
    "route", [pytest.param("wheel", marks=pytest.mark.soak), pytest.param("git", marks=pytest.mark.real_data)]
)
def test_a_plain_install_serves_the_bundled_model_without_torch(route, real_data, tmp_path):
    if route == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, CHECKOUT], check=True)
    package = next(tmp_path.glob("*.whl")) if route == "wheel" else f"git+{CHECKOUT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, command = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/convserve"
    subprocess.run([pip, "install", "--quiet", "--constraint", CHECKOUT / "constraints.txt", package], check=True)
    assert "torch" not in subprocess.check_output([pip, "list"], text=True)
    for arguments, extra in NEEDS_AN_EXTRA.items():
        done = subprocess.run([command, *arguments.split()], cwd=tmp_path, capture_output=True, text=True, timeout=60)
        (line,) = done.stderr.splitlines()
        assert line.endswith(f"pip install '.[{extra}]'")

    files = sorted(real_data("cifar10").glob("test/*/*"))
    with serving(command=[command], cwd=tmp_path) as server, ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(lambda file: server.post("/predict", file.read_bytes()), files))
        assert [server.get(path).status for path in ("/", "/report")] == [200, 200]
    right = sum(
        reply.json["predictions"][0]["label"] == file.parent.name for reply, file in zip(replies, files, strict=True)
    )
    assert len(files) == 10_000
    assert right >= 9_000

    model = next(tmp_path.glob("venv/lib/*/site-packages/convserve/bundled/*.onnx"))
    scored = subprocess.check_output([command, "eval", model, real_data("cifar10"), "--json"], cwd=tmp_path)
    assert json.loads(scored)["top1"] == pytest.approx(right / len(files), abs=2e-4)


@pytest.mark.real_data
def test_an_extra_that_is_installed_after_make_gpu_leaves_the_cuda_build(tmp_path):
    """With stand-ins for the wheels, of which the real CUDA one needs gigabytes."""
    (version,) = re.findall(r"^onnxruntime==(.*)", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE)
    for name, module in (("onnxruntime", "onnxruntime"), ("onnxruntime_gpu", "onnxruntime"), ("extra", "extra")):
        info, needs = f"{name}-{version}.dist-info", "Requires-Dist: onnxruntime\n" * (name == "extra")
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{module}.py", f"print({name!r})")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", f"{module}.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
    venv = tmp_path / "venv"
    offline = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    for command in (
        [sys.executable, "-m", "venv", venv],
        [venv / "bin/pip", "install", "onnxruntime"],
        ["make", "gpu", f"VENV={venv}", f"--old-file={venv}/.serve"],
        [venv / "bin/pip", "install", "extra"],
    ):
        subprocess.run(command, cwd=CHECKOUT, env=offline, check=True)
    assert subprocess.check_output([venv / "bin/python", "-m", "onnxruntime"], text=True) == "onnxruntime_gpu\n"
