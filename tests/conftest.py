import fcntl
import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from kit import colour_model, convserve

# PyTorch's threads would otherwise spin, which makes it many times slower beside another test process.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("CONVSERVE_SHARED", Path(__file__).parents[2] / "shared"))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """The path of a model that tells red, green and blue apart."""
    return colour_model(tmp_path_factory.mktemp("models") / "colours.onnx")


@pytest.fixture(scope="session")
def real_data():
    """name -> the folder of that real data set. Missing data is a failure, never a skip."""
    target = Path(os.environ.get("CONVSERVE_DATA", Path(__file__).parents[1] / ".work" / "data"))

    def unpack(name):
        target.mkdir(parents=True, exist_ok=True)
        with (target / ".lock").open("w") as lock:  # tests run in several processes
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run([SHARED / "data" / "unpack", target, name], check=True)
        return target / name

    return unpack


@pytest.fixture(scope="session")
def resnet18(tmp_path_factory):
    """The path of timm's pretrained ResNet-18, exported. It needs the model hub."""
    path = tmp_path_factory.mktemp("models") / "resnet18.onnx"
    convserve("export", "timm/resnet18.a1_in1k", "--out", path)
    return path


@pytest.fixture(scope="session")
def webgpu():
    """Lets WebGPU run with no GPU, on the software Vulkan driver that .ci/tools installs."""
    (driver,) = (Path(__file__).parents[1] / ".work/tools/share/vulkan/icd.d").glob("lvp_icd.*.json")
    os.environ.update(VK_ICD_FILENAMES=str(driver), ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1")
