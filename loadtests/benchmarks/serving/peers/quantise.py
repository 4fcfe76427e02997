"""NNCF's post-training int8 of MODEL: python quantise.py IMAGES OUT default|transformer

An OUT that ends in .xml is made by NNCF's OpenVINO backend, and any other by its ONNX backend.
"""

import random
import sys
from pathlib import Path

import common  # turns telemetry off, so it comes first
import nncf
import onnx
import openvino

images, out, mode = sys.argv[1:]
files = sorted(Path(images).rglob("*.*"))
if len(files) > 300:  # NNCF would take the first 300, which may all be of one class
    files = random.Random(0).sample(files, 300)
inputs = [{"input": common.preprocess(file.read_bytes())[None]} for file in files]
options = {"model_type": nncf.ModelType.TRANSFORMER} if mode == "transformer" else {}
if out.endswith(".xml"):
    model = nncf.quantize(openvino.Core().read_model(common.MODEL), nncf.Dataset(inputs), **options)
    openvino.save_model(model, out, compress_to_fp16=False)
else:
    onnx.save(nncf.quantize(onnx.load(common.MODEL), nncf.Dataset(inputs), **options), out)
