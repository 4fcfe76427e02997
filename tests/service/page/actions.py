"""What the page's tests do again and again."""

import re

from playwright.sync_api import expect

from convserve import layer_report
from convserve.runtime.classifier import BUNDLED_MODEL

MARKUP = '<img src=x onerror="document.title=1"> & <b>co</b>'
LAYERS = [layer for layer in layer_report(BUNDLED_MODEL)["layers"] if layer["op"] == "Conv"]
LONG_NAME = "long.surface_inspection_of_the_second_line_with_the_new_camera"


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


def hold(page, route):
    """Keep the page's requests to this route waiting. Gives the function that lets them go on."""
    pattern, held, released = re.compile(rf"/{route}(\?|$)"), [], []
    page.route(pattern, lambda request: request.continue_() if released else held.append(request))

    def release():
        released.append(True)
        for request in held:
            request.continue_()

    return release
