"""What tests in several folders share: images, tiny models with known answers, the command, a real server."""

import contextlib
import http.client
import io
import json
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import onnx.parser
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from convserve.model.card import ModelCard, ResizeRule
from convserve.model.file import save_model

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def encode(image, format="PNG", **options):
    """A Pillow image or an array, as the bytes of a file."""
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def plain(colour, size=(40, 30), format="PNG"):
    """An image of one colour: a name in COLOURS, or an RGB triple."""
    return encode(Image.new("RGB", size, COLOURS.get(colour, colour)), format)


def scene(width=160, height=120):
    """A smooth image in which every turn, mirror and swap of channels shows."""
    down, across = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray((255 * np.dstack([across, down, (1 - across) * (1 - down)])).astype(np.uint8))


def multipart(*files, field="file", extra=b""):
    """A form's body and content type. `extra` is the value of one more field, which is no file."""
    parts = [f'name="{field}"; filename="{number}.png"\r\n\r\n'.encode() + file for number, file in enumerate(files)]
    parts += [b'name="note"\r\n\r\n' + extra] if extra else []
    body = b"".join(b"--edge\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts)
    return body + b"--edge--\r\n", "multipart/form-data; boundary=edge"


def wait_for(condition, seconds=30):
    """Poll until `condition()` holds: another process cannot signal an event to this one."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)


def colour_folders(folder, each=4):
    """Class folders red, green and blue, of distinct images."""
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            (folder / name / f"{number}.png").write_bytes(plain(tuple(value + number for value in colour)))
    return folder


def colour_model(
    path, labels=tuple(COLOURS), size=8, ballast=0, logit_scale=1 / 64, fragile=False, features=False, **card_fields
):
    """A model file that answers softmax(mean colour * logit_scale), or with `multi_label` a sigmoid centred on 128.

    Each unit of `ballast` adds a few ms an image. A `fragile` model answers NaN for an image that lacks a colour.
    With `features`, `embedding` is the mean colour at length 1, and `distance` is 1 less its largest part: 0.02 for
    red, 0.42 for grey and 1 for black.
    """
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["floats"], ["planes0"], perm=[0, 3, 1, 2]),
    ]
    # An identity convolution in two steps: 3 channels to many copies, and their mean back to 3.
    copies = 2_000_000 // size**2 // 3
    weights = {
        "scale": np.float32(logit_scale),
        "spread": np.tile(np.eye(3, dtype=np.float32), (copies, 1))[..., None, None] if ballast else None,
        "gather": np.tile(np.eye(3, dtype=np.float32), (1, copies))[..., None, None] / copies if ballast else None,
    }
    for step in range(ballast):
        nodes.append(helper.make_node("Conv", [f"planes{step}", "spread"], [f"wide{step}"]))
        nodes.append(helper.make_node("Conv", [f"wide{step}", "gather"], [f"planes{step + 1}"]))
    nodes += [
        helper.make_node("GlobalAveragePool", [f"planes{ballast}"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["mean"]),
        helper.make_node("Div", ["mean", "mean"], ["one"]) if fragile else None,
        helper.make_node("Mul", ["mean", "one"], ["same"]) if fragile else None,
        helper.make_node("Mul", ["same" if fragile else "mean", "scale"], ["logits"]),
    ]
    if card_fields.get("multi_label"):
        weights["middle"] = np.float32(128 * logit_scale)
        nodes.append(helper.make_node("Sub", ["logits", "middle"], ["centred"]))
        nodes.append(helper.make_node("Sigmoid", ["centred"], ["probabilities"]))
    else:
        nodes.append(helper.make_node("Softmax", ["logits"], ["probabilities"]))
    outputs = {"probabilities": ["N", 3]}
    if features:
        weights |= {"across": np.int64([1]), "tiny": np.float32(1e-6), "unit": np.float32(1)}
        outputs |= {"embedding": ["N", 3], "distance": ["N"]}
        nodes += [
            helper.make_node("ReduceL2", ["mean", "across"], ["length"]),
            helper.make_node("Max", ["length", "tiny"], ["divisor"]),
            helper.make_node("Div", ["mean", "divisor"], ["embedding"]),
            helper.make_node("ReduceMax", ["embedding", "across"], ["largest"], keepdims=0),
            helper.make_node("Sub", ["unit", "largest"], ["distance"]),
        ]
    graph = helper.make_graph(
        [node for node in nodes if node],
        "colours",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, ["N", size, size, 3])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in outputs.items()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items() if value is not None],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    save_model(model, ModelCard(labels=list(labels), resize=ResizeRule(height=size, width=size), **card_fields), path)
    return path


def token_model(path):
    """A transformer in outline. An 8x12 image makes 2x3 patches of its mean colours, behind a class token of 7s.

    `dense` keeps those three channels and adds two of zeros. `scores` has two heads, of two channels each.
    """
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        tokens (uint8[N, 8, 12, 3] image) => (float[N, 3] probabilities)
        <int64[3] flat = {0, 3, 6}, int64[4] split = {0, 7, 2, 2}, int64[1] one = {1},
         float[3] sevens = {7, 7, 7}, float[1] nought = {0}> {
            floats = Cast<to = 1>(image)
            planes = Transpose<perm = [0, 3, 1, 2]>(floats)
            patches = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(planes)
            rows = Reshape(patches, flat)
            listed = Transpose<perm = [0, 2, 1]>(rows)
            average = ReduceMean(listed, one)
            blank = Mul(average, nought)
            first = Add(blank, sevens)
            tokens = Concat<axis = 1>(first, listed)
            dense = MatMul(tokens, widen)
            narrow = MatMul(dense, keep)
            parted = Reshape(narrow, split)
            queries = Transpose<perm = [0, 2, 1, 3]>(parted)
            keys = Transpose<perm = [0, 2, 3, 1]>(parted)
            scores = MatMul(queries, keys)
            mixed = ReduceMean<keepdims = 0>(scores, one)
            attention = Softmax(mixed)
            taken = MatMul(attention, dense)
            pooled = ReduceMean<keepdims = 0>(taken, one)
            head = Gemm(pooled, answer)
            probabilities = Softmax(head)
        }""")
    for name, shape in {"widen": (3, 5), "keep": (5, 4), "answer": (5, 3)}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.eye(*shape, dtype=np.float32), name))
    save_model(model, ModelCard(labels=list(COLOURS), resize=ResizeRule(height=8, width=12)), path)
    return path


def colour_probabilities(colour):
    """What `colour_model` must answer for an image of one colour."""
    odds = np.exp(np.array(COLOURS.get(colour, colour)) / 64)
    return odds / odds.sum()


def convserve(*arguments, status=0, **options):
    """Run the command as a user would, and check its exit status."""
    command = [sys.executable, "-m", "convserve", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stderr
    return done


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    grpc_address: str | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def request(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body, content_type=None):
        return self.request("POST", path, body, {"Content-Type": content_type} if content_type else None)

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples called `name` that carry `labels`."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


@contextlib.contextmanager
def serving(*arguments, command=(sys.executable, "-m", "convserve"), **options):
    """A real `convserve serve` process on a free port, once it is ready."""
    line = [*command, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            address = re.search(r"://127\.0\.0\.1:(\d+)(?:.*gRPC at (\S+))?", process.stdout.readline())
            assert address, "the server did not start"
            yield Server(process, int(address[1]), address[2])
        finally:
            process.send_signal(signal.SIGINT)  # SIGTERM would wait out the drain delay
            process.wait(30)
