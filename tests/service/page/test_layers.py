import re

import pytest
from playwright.sync_api import expect

from convserve import layer_report
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve_service.api.web_page import SAMPLES
from kit import plain
from service.page.actions import LAYERS, LONG_NAME, MARKUP, ready, upload

pytestmark = pytest.mark.real_data  # they need Chromium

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


PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True}
# Whether an element is the one that is seen at its own middle, with nothing clipping or covering it.
IN_SIGHT = """element => {
  const { x, y, width, height } = element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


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


def test_sorting_shows_the_costliest_row_and_keeps_the_chosen_one_in_sight(visit, server):
    page = ready(visit(server, **PHONE))
    page.get_by_role("checkbox", name="every operator").check()
    page.locator("#rows button").last.click()
    chosen = page.locator("#rows .chosen button").inner_text()
    assert page.locator("#table").evaluate("box => box.scrollTop") > 0
    page.get_by_role("button", name="MACs").click()
    expect(page.locator("#rows button").first).to_have_text(max(LAYERS, key=lambda layer: layer["macs"])["name"])
    page.locator("#table").evaluate("box => box.scrollIntoView()")
    assert [page.locator(row).evaluate(IN_SIGHT) for row in ("#rows tr:first-child", "#rows .chosen")] == [True, True]
    page.get_by_role("checkbox", name="every operator").uncheck()
    expect(page.locator("#rows .chosen button")).to_have_text(chosen)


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
    for words in ("That is more than the image", "“If dense” is the parameters", "MACs are multiply-accumulates"):
        expect(page.get_by_text(words)).to_be_visible()
    expect(page.locator("#maps-title")).to_contain_text(f"32 of {LAYERS[-1]['output_shape'][0]}")
    page.get_by_role("button", name="More maps").click()
    expect(page.locator("#maps img").nth(32)).to_have_attribute("alt", re.compile("^32: "))


def test_a_transformers_layers_have_a_formula_and_maps_or_say_why_not(visit, server):
    page = ready(visit(server), "tokens")
    upload(page, plain("red"))
    for name, formula, caption, count, size in (
        ("dense", "7 x 3 x 5 = 105 MACs", "each token at the place of its patch", 5, [2, 3]),
        ("scores", "14 x 2 x 7 = 196 MACs", "what one token takes from every patch", 14, [2, 3]),
        ("head", "1 x 5 x 3 = 15 MACs", "one vector for the whole image, so it has no maps", 1, [1, 3]),
    ):
        page.get_by_role("button", name=name, exact=True).click()
        expect(page.locator("#formula")).to_have_text(formula.replace("x", "\N{MULTIPLICATION SIGN}"))
        expect(page.locator("#maps-caption")).to_contain_text(caption)
        expect(page.locator("#maps img")).to_have_count(count)
        assert page.locator("#maps img").first.evaluate("image => [image.naturalHeight, image.naturalWidth]") == size


def test_a_phone_never_scrolls_sideways_and_markup_stays_text(visit, server):
    page = visit(server, **PHONE)
    for model in (None, "fast", LONG_NAME, "odd <b>#1?"):
        assert ready(page, model).evaluate("document.documentElement.scrollWidth") == 320
    upload(page, plain("red"))
    for place in ("#classes", "#known", "#heat-caption", "#rows", "#layer-title", "#diagram"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("#maps img")).to_have_count(1)
    assert (
        page.title(),
        page.locator("img[src=x], #inside b, #result b, #known b, #model-name b, select b").count(),
    ) == ("convserve", 0)


def test_a_phone_shows_long_names_whole(visit, server):
    page = ready(visit(server, **PHONE), LONG_NAME)
    expect(page.locator("#model-name")).to_contain_text(LONG_NAME)
    expect(page.locator("#rows button").first).to_contain_text(LONG_NAME)
    for element in page.locator("#model-name, #table, #rows button").all():
        assert element.evaluate("element => element.scrollWidth <= element.clientWidth")


def test_a_cascade_shows_the_maps_and_filters_of_each_stage(visit, server):
    page, name, shown = ready(visit(server), "fast"), LAYERS[0]["name"], set()
    expect(page.locator("#network")).to_contain_text("big.onnx, runs on 25% of images")
    expect(page.locator("#heat-caption")).to_have_text("Class activation for “cat” (stage 1)")
    for place, stage in enumerate(("small.onnx", "big.onnx")):
        page.get_by_role("button", name=name, exact=True).nth(place).click()
        maps = server.post(f"/models/fast/features?layer={name}&stage={stage}", SAMPLES["cat.jpg"].read_bytes()).json
        filters = server.get(f"/models/fast/filters?stage={stage}").json
        expect(page.locator("#maps img").first).to_have_attribute("src", maps["maps"][0]["image"])
        expect(page.locator("#filters img").first).to_have_attribute("src", filters["filters"][0]["image"])
        shown |= {maps["maps"][0]["image"], filters["filters"][0]["image"]}
    assert len(shown) == 4
    assert "graph" not in server.get("/models/fast").json["stages"][0]


def test_no_field_is_drawn_for_a_stage_that_sees_another_size(visit, server):
    page = ready(visit(server, refusals=[409]), "shrunk")
    upload(page, plain("red"))
    expect(page.locator("#field-caption")).to_contain_text("Each output sees")
