"""The pages, as a person uses them in headless Chromium."""

import contextlib
import shutil

import onnx
import onnx_ir as ir
import pytest
from playwright.sync_api import expect, sync_playwright

from convserve import Classifier, layer_report
from convserve.model.card import Thresholds
from convserve.model.file import save_model
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve_export.optimize.cascade_graph import join
from convserve_export.optimize.variants import stage_of
from kit import colour_model, serving, token_model
from service.page.actions import LAYERS, LONG_NAME, MARKUP


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(BUNDLED_MODEL, folder / "cifar.onnx")
    colour_model(folder / "colours.onnx")
    odd = onnx.load(colour_model(folder / "odd <b>#1?.onnx", labels=[MARKUP, "x" * 200, "blue"]))
    next(node for node in odd.graph.node if node.op_type == "GlobalAveragePool").name = MARKUP
    onnx.save(odd, folder / "odd <b>#1?.onnx")
    cuts = Thresholds(accept=0.8, unknown=0.3)
    colour_model(folder / "cuts.onnx", features=True, thresholds=cuts)
    colour_model(folder / "tags.onnx", ["red", MARKUP, "blue"], multi_label=True)
    small, big = ir.load(BUNDLED_MODEL), ir.load(BUNDLED_MODEL)
    weights = small.graph.node(LAYERS[0]["name"]).inputs[1]
    weights.const_value = ir.tensor(-weights.const_value.numpy())  # so that the stages' views differ
    card = Classifier(engine="onnxruntime").card
    card.stages = [stage_of("small.onnx", BUNDLED_MODEL), stage_of("big.onnx", BUNDLED_MODEL, 0.25)]
    save_model(ir.to_proto(join(small, (32, 32), 0.5, big, average=True)), card, folder / "fast.onnx")
    shrunk = {"name": "big.onnx at 16 px", "share": 1, "report": layer_report(BUNDLED_MODEL, "3x16x16")}
    colour_model(folder / "shrunk.onnx", size=32, stages=[shrunk])
    token_model(folder / "tokens.onnx")
    long = onnx.load(colour_model(folder / f"{LONG_NAME}.onnx", ballast=1))
    for number, node in enumerate(long.graph.node):
        node.name = f"{LONG_NAME}.{number}"
    onnx.save(long, folder / f"{LONG_NAME}.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--workers", 1, "--max-body-mb", 1, "--engine", "onnxruntime") as running:
        yield running


@pytest.fixture
def visit(browser):
    """(server, path, options) -> a page. Afterwards, no script may have failed and no other host have been asked."""

    @contextlib.contextmanager
    def opened(server, path="", refusals=(), **options):
        faults, addresses = [], []
        with browser.new_context(**options) as context:
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.on("console", lambda message: faults.append(message.text))
            page.on("request", lambda request: addresses.append(request.url))
            # The first listener makes Playwright catch file dialogs, but not at once: a key press could overtake it.
            page.on("filechooser", lambda chooser: None)
            page.goto(f"{server.url}/{path}")
            yield page
        assert [fault for fault in faults if not any(f"status of {status}" in fault for status in refusals)] == []
        assert [url for url in addresses if not url.removeprefix("blob:").startswith(f"{server.url}/")] == []

    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(opened(*arguments, **options))
