import base64
import re

import pytest
from playwright.sync_api import expect

from convserve_service.api.web_page import SAMPLES
from kit import plain
from service.page.actions import MARKUP, hold, ready, top_class, upload

pytestmark = pytest.mark.real_data  # they need Chromium

SEND_FILE = """([type, text]) => {
  const files = new DataTransfer(), options = { bubbles: true, cancelable: true };
  files.items.add(new File([Uint8Array.from(atob(text), letter => letter.charCodeAt())], "a.png"));
  document.body.dispatchEvent(type === "drop" ? new DragEvent(type, { ...options, dataTransfer: files })
    : new ClipboardEvent(type, { ...options, clipboardData: files }));
}"""


def test_samples_show_their_classes_pixels_and_heat(visit, server):
    page = ready(visit(server))
    expect(page.locator("#known li")).to_have_text(server.get("/models/cifar").json["labels"])
    expect(page.locator("#samples button")).to_have_count(3)
    for name in ("ship", "deer", "cat"):
        page.get_by_alt_text(f"Sample: {name}").click()
        answer = server.post("/models/cifar/explain", SAMPLES[f"{name}.jpg"].read_bytes()).json
        shares = [f"{each['label']}{each['probability']:.1%}" for each in answer["predictions"]]
        expect(page.locator("#classes button")).to_have_text(shares)
        expect(top_class(page)).to_have_text(name)
        expect(page.locator("#decision strong")).to_have_text("accept")
        expect(page.locator("#pixels")).to_have_attribute("src", answer["pixels"])
    heat, third = page.locator("#heat").evaluate("canvas => canvas.toDataURL()"), answer["predictions"][2]["label"]
    page.locator("#classes button").nth(2).click()
    expect(page.locator("#heat-caption")).to_have_text(f"Class activation for “{third}”")
    expect(page.locator("#classes [aria-pressed=true]")).to_contain_text(third)
    assert page.locator("#heat").evaluate("canvas => canvas.toDataURL()") != heat


def test_a_model_is_offered_no_sample_that_it_cannot_know(visit, server):
    page = ready(visit(server), "colours")
    expect(page.locator("#known")).to_have_text("3 classes: redgreenblue")
    expect(page.locator("#no-image")).to_be_visible()
    expect(page.locator("#samples button, #classes button")).to_have_count(0)
    expect(page.locator("#maps-caption")).to_contain_text("Choose an image")


def test_a_long_list_of_classes_is_folded_and_picks_its_samples(visit, server):
    page, listed = ready(visit(server)), server.get("/models").json
    labels = listed["models"][0]["labels"] = ["tabby, tabby cat", "espresso", "catamaran", *map(str, range(997))]
    page.route("**/models", lambda request: request.fulfill(json=listed))
    page.get_by_text("1,000 classes").click()
    assert page.locator("#known li:visible").all_text_contents() == labels
    assert [image.get_attribute("alt") for image in page.locator("#samples img").all()] == [
        "Sample: cat",
        "Sample: coffee",
    ]


def test_the_classes_do_not_wait_for_the_heat_map(visit, server):
    page = ready(visit(server))
    release = hold(page, "explain")
    page.get_by_alt_text("Sample: deer").click()
    expect(top_class(page)).to_have_text("deer")
    expect(page.locator("#heat-figure[aria-busy=true]")).to_contain_text("Making the heat map for “deer”")
    expect(page.locator("#pixels")).to_be_visible()
    expect(page.locator("#heat")).to_be_hidden()
    release()
    expect(page.locator("#heat")).to_be_visible()


def test_upload_drop_and_paste(visit, server):
    page = ready(visit(server, refusals=[413, 415]), "colours")
    upload(page, plain("blue"))
    expect(top_class(page)).to_have_text("blue")
    for event, colour in (("drop", "green"), ("paste", "red")):
        page.evaluate(SEND_FILE, [event, base64.b64encode(plain(colour)).decode()])
        expect(top_class(page)).to_have_text(colour)

    upload(page, b"no image", "notes.txt")
    expect(page.get_by_role("alert")).to_contain_text(
        f"notes.txt: {server.post('/predict', b'no image').json['error']}"
    )
    expect(page.locator("#classes button")).to_have_count(0)
    upload(page, bytes(3_000_000), "film.mp4")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("film.mp4: .*limit"))
    upload(page, plain("green"))
    expect(top_class(page)).to_have_text("green")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_upload_outlasts_a_switch_of_model(visit, server):
    page = ready(visit(server))
    release = hold(page, "predict")
    upload(page, plain("blue"))
    expect(page.locator("#answer[aria-busy=true]")).to_be_visible()
    expect(page.locator("#classes button")).to_have_count(0)  # a click on one would bring the old image back
    page.select_option("#model", "colours")
    expect(page.locator("#known")).to_contain_text("3 classes")
    release()
    expect(top_class(page)).to_have_text("blue")


def test_a_file_may_move_once_it_is_chosen_and_a_folder_is_named_as_the_fault(visit, server, tmp_path):
    page, file = ready(visit(server), "colours"), tmp_path / "green.png"
    file.write_bytes(plain("green"))
    page.set_input_files("#file", file)
    expect(top_class(page)).to_have_text("green")
    file.unlink()
    expect(ready(page, "cuts").locator("#decision strong")).to_have_text("accept")

    protocol = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        folder = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
        protocol.send("Input.dispatchDragEvent", {"type": step, "x": 200, "y": 200, "data": folder})
    expect(page.get_by_role("alert")).to_have_text(re.compile(f"^{tmp_path.name}: .* may be a folder"))
    expect(page.locator("#status")).to_be_hidden()


def test_the_decision_and_the_labels(visit, server):
    page = ready(visit(server), "cuts")
    for colour, decision in (("red", "accept"), ((120, 60, 30), "review"), ((128, 128, 128), "unknown")):
        upload(page, plain(colour))
        expect(page.locator("#decision strong")).to_have_text(decision)
        assert ("It accepts from 80.0%" in page.locator("#decision").inner_text()) == (decision == "review")
    expect(page.locator("#labels")).to_be_hidden()
    upload(ready(page, "tags"), plain((200, 220, 30)))
    expect(page.locator("#labels strong")).to_have_text([MARKUP, "red"])
    expect(page.locator("#decision")).to_be_hidden()
    upload(page, plain((9, 9, 9)))
    expect(page.locator("#labels")).to_have_text("No label passes its threshold.")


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
    expected = server.post("/models/cifar/predict", SAMPLES["ship.jpg"].read_bytes()).json["predictions"]
    expect(top_class(page)).to_have_text("ship")
    tab_to("#classes button:nth-child(2)")
    page.keyboard.press("Enter")
    expect(page.locator("#heat-caption")).to_have_text(f"Class activation for “{expected[1]['label']}”")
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
