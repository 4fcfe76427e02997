"""docs/guide.md, followed from its first command to its last."""

import json
import re

import numpy as np

from kit import encode
from manual import CHECKOUT, Reader

FLOWERS = {"daisy": 40, "rose": 128, "tulip": 215}  # grey levels


def test_the_guide_goes_from_images_to_a_load_tested_model(tmp_path):
    random = np.random.default_rng(0)

    def photo(flower):  # small and grey, so `train` takes its smallest network, and needs no model hub
        return encode((FLOWERS[flower] + random.integers(-20, 20, (16, 16))).astype(np.uint8), "JPEG")

    for flower in FLOWERS:
        (folder := tmp_path / "photos" / flower).mkdir(parents=True)
        for number in range(8):
            (folder / f"{number}.jpg").write_bytes(photo(flower))
    (tmp_path / "rose.jpg").write_bytes(photo("rose"))

    with Reader("docs/guide.md", tmp_path) as reader:
        answer = json.loads(reader.run_through("curl"))
        shown = json.loads(re.search(r"```json\n(.*?)```", (CHECKOUT / "docs/guide.md").read_text(), re.S)[1])
        assert answer.keys() == shown.keys()
        assert (answer["model"], answer["version"], answer["predictions"][0]["label"]) == ("flowers", "1", "rose")

        lines = reader.run_through("import requests").splitlines()
        assert [line.split()[:2] for line in lines] == [[f"{number}.jpg", "tulip"] for number in range(8)]

        reader.run_through("convserve load")
        assert reader.server.metric("convserve_requests_total", route="/predict", status="200") >= 99
    assert (tmp_path / "run/report.html").is_file()
    assert (tmp_path / "load.html").is_file()

    # There is no Docker engine here. tests/deploy/test_image.py builds and runs the image with both of these arguments.
    _, build, run = reader.skipped
    dockerfile = (CHECKOUT / re.search(r"-f (\S+)", build)[1]).read_text()
    arguments = dict(re.findall(r"--build-arg (\w+)=(\S+)", build))
    assert arguments.keys() <= set(re.findall(r"^ARG (\w+)", dockerfile, re.M))
    assert (tmp_path / arguments["MODEL"] / "flowers/1/model.onnx").is_file()
    assert run.endswith(f":{re.search(r'EXPOSE ([0-9]+)', dockerfile)[1]} {re.search(r'-t ([a-z]+)', build)[1]}")
