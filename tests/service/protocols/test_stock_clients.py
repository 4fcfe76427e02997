"""Unchanged clients against a real server. Each has its own environment, as their protobuf needs exclude each other."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from convserve import read_image
from convserve.model.card import Thresholds
from convserve.runtime.classifier import BUNDLED_MODEL
from kit import colour_model, serving

pytestmark = pytest.mark.real_data

HERE = Path(__file__).parent
TAGGED = ['["green","red"]', "accept"]


@pytest.fixture(scope="module")
def use(real_data, tmp_path_factory):
    """Runs a client, checks all its probabilities against /predict's, and gives its other findings."""
    files = sorted(real_data("cifar10").glob("test/*/*"))[::333]
    pixels = tmp_path_factory.mktemp("clients") / "pixels.npy"
    np.save(pixels, [np.array(read_image(file.read_bytes())) for file in files])
    shutil.copy(BUNDLED_MODEL, pixels.parent)
    colour_model(pixels.parent / "tags.onnx", features=True, multi_label=True, thresholds=Thresholds(accept=0.9))
    with serving(pixels.parent, "--grpc-port", 0) as server:
        rankings = [server.post("/predict?top_k=10", file.read_bytes()).json["predictions"] for file in files]
        expected = [[each["probability"] for each in sorted(row, key=lambda each: each["index"])] for row in rankings]

        def run(name, requirement, ways):
            venv = HERE.parents[2] / ".work" / "clients" / name
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-compile", requirement], check=True)
            arguments = [HERE / "clients" / f"use_{name}.py", f"127.0.0.1:{server.port}", server.grpc_address, pixels]
            printed = subprocess.check_output([venv / "bin/python", *arguments, *files], timeout=120)
            found = json.loads(printed.splitlines()[-1])
            assert len(found["probabilities"]) == ways
            for way, probabilities in found["probabilities"].items():
                assert np.array(probabilities) == pytest.approx(np.array(expected), abs=1e-5), way
            return found["facts"], rankings

        yield run


def test_tritonclient(use):
    by_way, rankings = use("tritonclient", "tritonclient[grpc,http]==2.76.0", ways=8)
    for facts in (by_way["http"], by_way["grpc"]):
        assert (facts["health"], facts["server"], facts["id"]) == ([True, True, True, False], "convserve", "7")
        assert (facts["input"]["datatype"], list(map(int, facts["input"]["shape"]))) == ("UINT8", [-1, 32, 32, 3])
        (image,), (output,) = facts["config"]["input"], facts["config"]["output"]
        assert (image["format"], image["data_type"], output["data_type"]) == ("FORMAT_NHWC", "TYPE_UINT8", "TYPE_FP32")
        assert facts["config"]["max_batch_size"] == 256
        assert [(entry["name"], entry["state"]) for entry in facts["index"]] == [
            ("cifar10", "READY"),
            ("tags", "READY"),
        ]
        assert [[text.partition(":")[2] for text in row] for row in facts["classes"]] == [
            [f"{each['index']}:{each['label']}" for each in ranking[:2]] for ranking in rankings
        ]
        assert "not normalised" in facts["refusal"]
        assert (facts["embedding"], facts["texts"]) == ([pytest.approx([0.6, 0.8, 0])], TAGGED)


def test_kserve(use):
    assert use("kserve", "kserve==0.21.0", ways=6)[0] == {"health": [True] * 6, "texts": [TAGGED] * 2}
