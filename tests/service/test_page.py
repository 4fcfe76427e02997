"""The page, as a person uses it in headless Chromium."""

import base64
import contextlib
import os
import re
import shutil
import time

import onnx
import onnx_ir as ir
import pytest
from playwright.sync_api import expect, sync_playwright

from convserve import Classifier, layer_report
from convserve.model.card import Thresholds
from convserve.model.file import save_model
from convserve.runtime.agreement import SAMPLE_FOLDER
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve_export.optimize.cascade_graph import join
from convserve_export.optimize.variants import stage_of
from convserve_service.api.web_page import FOLDER, SAMPLES
from kit import colour_model, plain, serving, wait_for

in_browser = pytest.mark.real_data  # it needs Chromium

MARKUP = '<img src=x onerror="document.title=1"> & <b>co</b>'
LAYERS = [layer for layer in layer_report(BUNDLED_MODEL)["layers"] if layer["op"] == "Conv"]
SEND_FILE = """([type, text]) => {
  const files = new DataTransfer(), options = { bubbles: true, cancelable: true };
  files.items.add(new File([Uint8Array.from(atob(text), letter => letter.charCodeAt())], "a.png"));
  document.body.dispatchEvent(type === "drop" ? new DragEvent(type, { ...options, dataTransfer: files })
    : new ClipboardEvent(type, { ...options, clipboardData: files }));
}"""
# The pixels of the model's input, as [top, left, bottom, right], that the orange frame goes around.
FRAME = """(canvas, side) => {
  const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const rows = [], columns = [];
  for (let at = 0; at < data.length / 4; at++) {
    if (`${data.subarray(4 * at, 4 * at + 3)}` !== "255,165,61") continue;
    rows.push(Math.floor(at / width));
    columns.push(at % width);
  }
  return [Math.min, Math.max].flatMap(end => [rows, columns].map(all => Math.round(end(...all) * side / width)));
}"""


def test_every_sample_is_offered_and_credited():
    script, credits, html = (
        (FOLDER / name).read_text() for name in ("classify.js", SAMPLE_FOLDER / "CREDITS.md", "index.html")
    )
    authors = dict(re.findall(r"\| (\w+\.jpg) \| ([^,|]+?)(?:,| \|)", credits))
    assert authors.keys() == SAMPLES.keys()
    for name, author in authors.items():
        assert f'"{name.removesuffix(".jpg")}"' in script
        assert author in html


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
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as running:
        yield running


@pytest.fixture
def visit(browser):
    """(server, options) -> a page. Afterwards, no script may have failed and no other host have been asked."""

    @contextlib.contextmanager
    def opened(server, refusals=(), **options):
        faults, addresses = [], []
        with browser.new_context(**options) as context:
            page = context.new_page()
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.on("console", lambda message: faults.append(message.text))
            page.on("request", lambda request: addresses.append(request.url))
            # The first listener makes Playwright catch file dialogs, but not at once: a key press could overtake it.
            page.on("filechooser", lambda chooser: None)
            page.goto(server.url)
            yield page
        assert [fault for fault in faults if not any(f"status of {status}" in fault for status in refusals)] == []
        assert [url for url in addresses if not url.removeprefix("blob:").startswith(f"{server.url}/")] == []

    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(opened(*arguments, **options))


def ready(page, model=None):
    if model:
        with page.expect_response(re.compile("/report")):
            ready(page).select_option("#model", model)
    expect(page.locator("#rows .chosen")).to_be_visible()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    return page


def top_class(page):
    return page.locator("#classes span").first


def upload(page, content, name="a.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": content})


@in_browser
def test_samples_show_their_classes_pixels_and_heat(visit, server):
    page = ready(visit(server))
    for name, path in sorted(SAMPLES.items(), reverse=True):
        page.get_by_alt_text(f"Sample: {path.stem}").click()
        expected = Classifier().predict(path)
        expect(page.locator("#classes button")).to_have_text([f"{p.label}{p.probability:.1%}" for p in expected])
        answer = server.post("/models/cifar/explain", SAMPLES[name].read_bytes()).json
        expect(page.locator("#pixels")).to_have_attribute("src", answer["pixels"])
    heat = page.locator("#heat").evaluate("canvas => canvas.toDataURL()")
    page.locator("#classes button").nth(2).click()
    expect(page.locator("#heat-caption")).to_contain_text(expected[2].label)
    expect(page.locator("#classes [aria-pressed=true]")).to_contain_text(expected[2].label)
    assert page.locator("#heat").evaluate("canvas => canvas.toDataURL()") != heat


@in_browser
def test_upload_drop_and_paste(visit, server):
    page = ready(visit(server, refusals=[415]), "colours")
    upload(page, plain("blue"))
    expect(top_class(page)).to_have_text("blue")
    for event, colour in (("drop", "green"), ("paste", "red")):
        page.evaluate(SEND_FILE, [event, base64.b64encode(plain(colour)).decode()])
        expect(top_class(page)).to_have_text(colour)

    upload(page, b"no image", "notes.txt")
    expect(page.get_by_role("alert")).to_contain_text(
        f"notes.txt: {server.post('/predict', b'no image').json['error']}"
    )
    expect(top_class(page)).to_have_text("red")
    upload(page, plain("green"))
    expect(top_class(page)).to_have_text("green")
    expect(page.get_by_role("alert")).to_be_hidden()


@in_browser
def test_the_table_sorts_and_can_show_every_operator(visit, server):
    page, every = ready(visit(server)), layer_report(BUNDLED_MODEL)["layers"]
    page.get_by_role("checkbox", name="every operator").check()
    names = page.locator("#rows button")
    expect(names).to_have_text([layer["name"] for layer in every])
    for order in ("descending", "ascending"):
        page.get_by_role("button", name="MACs").click()
        expect(page.locator(f"th[aria-sort={order}]")).to_have_text("MACs")
        by_cost = sorted(every, key=lambda layer: layer["macs"], reverse=order == "descending")
        expect(names).to_have_text([layer["name"] for layer in by_cost])


@in_browser
def test_a_layer_shows_its_maps_and_its_field(visit, server):
    page, (first, layer) = ready(visit(server)), LAYERS[:2]
    expect(page.locator("#filters img")).to_have_count(first["output_shape"][0])
    page.locator("#diagram .conv rect").nth(1).click()
    expect(page.locator("#layer-title")).to_contain_text(layer["name"])
    expect(page.locator("#formula")).to_have_text(layer["formula"][0])
    maps = server.post(f"/models/cifar/features?layer={layer['name']}", SAMPLES["cat.jpg"].read_bytes()).json["maps"]
    expect(page.locator("#maps img").first).to_have_attribute("src", maps[0]["image"])
    expect(page.locator("#filters")).to_be_hidden()

    field = page.locator("#field")
    slot = field.bounding_box()["width"] / layer["output_shape"][1]
    field.click(position={"x": 10.5 * slot, "y": 5.5 * slot})
    expect(page.locator("#field-caption")).to_contain_text("(5, 10)")
    top, left = (layer["receptive_field_start"][0] + at * layer["cumulative_stride"][0] for at in (5, 10))
    size = layer["receptive_field"][0]
    assert field.evaluate(FRAME, 32) == [top, left, top + size, left + size]

    page.get_by_role("button", name=LAYERS[-1]["name"], exact=True).click()
    expect(page.locator("#maps-title")).to_contain_text(f"32 of {LAYERS[-1]['output_shape'][0]}")
    page.get_by_role("button", name="More maps").click()
    expect(page.locator("#maps img").nth(32)).to_have_attribute("alt", re.compile("^32: "))


@in_browser
def test_the_keyboard_alone_is_enough(visit, server):
    page = ready(visit(server))

    def tab_to(selector):
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.locator(selector).first.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to("#file")
    with page.expect_file_chooser() as dialog:
        page.keyboard.press("Space")
    dialog.value.set_files(SAMPLES["coffee.jpg"])
    answer = server.post("/models/cifar/explain", SAMPLES["coffee.jpg"].read_bytes()).json
    expect(page.locator("#pixels")).to_have_attribute("src", answer["pixels"])
    tab_to("#samples button:last-child")
    page.keyboard.press("Enter")
    expected = Classifier().predict(SAMPLES["rocket.jpg"])
    expect(top_class(page)).to_have_text(expected[0].label)
    tab_to("#classes button:nth-child(2)")
    page.keyboard.press("Enter")
    expect(page.locator("#heat-caption")).to_contain_text(expected[1].label)
    tab_to("#rows .chosen button")
    second = page.locator("#rows button").nth(1).inner_text()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#layer-title")).to_contain_text(second)
    page.keyboard.press("Home")
    page.keyboard.press("Tab")
    expect(page.locator("#field")).to_be_focused()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowUp")
    expect(page.locator("#field-caption")).to_contain_text("(15, 17)")


@in_browser
def test_a_phone_never_scrolls_sideways_and_markup_stays_text(visit, server):
    page = visit(server, viewport={"width": 320, "height": 640}, has_touch=True)
    for model in (None, "fast", "odd <b>#1?"):
        assert ready(page, model).evaluate("document.documentElement.scrollWidth") == 320
    upload(page, plain("red"))
    for place in ("#classes", "#heat-caption", "#rows", "#layer-title", "#diagram"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("#maps img")).to_have_count(1)
    assert (page.title(), page.locator("img[src=x], #inside b, #result b, select b").count()) == ("convserve", 0)


@in_browser
def test_text_is_readable_in_light_and_dark(visit, server):
    def luminance(selector, name):
        colour = page.locator(selector).first.evaluate("(element, name) => getComputedStyle(element)[name]", name)
        red, green, blue = (((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", colour))
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    page = ready(visit(server))
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ground = luminance(".card", "backgroundColor")
        assert (ground < 0.1) == (scheme == "dark")
        for selector in ("h2", "dt", "nav a", "td button", "#classes button"):
            darker, lighter = sorted([ground, luminance(selector, "color")])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5  # WCAG's level AA


@in_browser
def test_a_cascade_shows_the_maps_and_filters_of_each_stage(visit, server):
    page, name, shown = ready(visit(server), "fast"), LAYERS[0]["name"], set()
    expect(page.locator("#network")).to_contain_text("big.onnx, runs on 25% of images")
    expect(page.locator("#heat-caption")).to_contain_text("Class activation")
    for place, stage in enumerate(("small.onnx", "big.onnx")):
        page.get_by_role("button", name=name, exact=True).nth(place).click()
        maps = server.post(f"/models/fast/features?layer={name}&stage={stage}", SAMPLES["cat.jpg"].read_bytes()).json
        filters = server.get(f"/models/fast/filters?stage={stage}").json
        expect(page.locator("#maps img").first).to_have_attribute("src", maps["maps"][0]["image"])
        expect(page.locator("#filters img").first).to_have_attribute("src", filters["filters"][0]["image"])
        shown |= {maps["maps"][0]["image"], filters["filters"][0]["image"]}
    assert len(shown) == 4
    assert "graph" not in server.get("/models/fast").json["stages"][0]


@in_browser
def test_no_field_is_drawn_for_a_stage_that_sees_another_size(visit, server):
    page = ready(visit(server, refusals=[409]), "shrunk")
    expect(page.locator("#field-caption")).to_contain_text("Each output sees")


@in_browser
def test_the_decision_and_the_labels(visit, server):
    page = ready(visit(server), "cuts")
    for colour, decision in (("red", "accept"), ((120, 60, 30), "review"), ((128, 128, 128), "unknown")):
        upload(page, plain(colour))
        expect(page.locator("#decision strong")).to_have_text(decision)
    expect(page.locator("#labels")).to_be_hidden()
    upload(ready(page, "tags"), plain((200, 220, 30)))
    expect(page.locator("#labels strong")).to_have_text([MARKUP, "red"])
    expect(page.locator("#decision")).to_be_hidden()
    upload(page, plain((9, 9, 9)))
    expect(page.locator("#labels")).to_have_text("No label passes its threshold.")


@in_browser
def test_live_traffic_counts_predictions(visit, server):
    opened = time.monotonic()
    page = ready(visit(server))
    expect(page.locator("#rate")).to_have_text("0")
    for body in [plain("red")] * 20 + [b"no image"] * 2:
        server.post("/predict", body)
    expect(page.locator("#traffic-facts")).to_contain_text("Failed2")
    rate = float(page.locator("#rate").inner_text())
    assert 22 / (time.monotonic() - opened) <= rate <= 22  # readings are a second or more apart
    assert float(page.locator("#latency").inner_text()) > 0


@in_browser
def test_the_key_is_asked_for_and_kept_for_the_tab(visit, colours):
    with serving(colours, env=os.environ | {"CONVSERVE_API_KEY": "a key"}) as server:
        page = visit(server, refusals=[401])
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.locator("#status")).to_contain_text("not this server's key")
        page.keyboard.type("a key\n")
        upload(ready(page), plain("green"))
        expect(top_class(page)).to_have_text("green")
        expect(page.locator("#status")).to_be_hidden()
        page.reload()
        expect(ready(page).get_by_label("API key")).to_be_hidden()
        page.goto("about:blank")


@in_browser
def test_models_and_versions_come_and_go(visit, tmp_path):
    def publish(name, version, labels):
        (tmp_path / name / version).mkdir(parents=True)
        colour_model(tmp_path / name / version / "model.onnx", labels)

    def until(locator, text):
        """The page's clock is hurried along, so that it asks for the list sooner."""
        wait_for(lambda: page.clock.fast_forward(3000) or text in locator.all_inner_texts())

    publish("colours", "1", ["red", "green", "blue"])
    with serving(tmp_path, "--poll-s", 0.1) as server:
        page = visit(server, refusals=[404])
        page.clock.install()
        page.reload()
        upload(ready(page), plain("blue"))
        until(top_class(page), "blue")
        publish("colours", "2", ["rot", "grün", "blau"])
        until(top_class(page), "blau")
        page.select_option("#version", "1")
        until(top_class(page), "blue")
        shutil.rmtree(tmp_path / "colours")
        until(page.locator("#status"), "This server has no models at the moment.")
        publish("couleurs", "1", ["rouge", "vert", "bleu"])
        until(top_class(page), "bleu")
        expect(page.locator("#model option")).to_have_text(["couleurs"])
        page.goto("about:blank")
