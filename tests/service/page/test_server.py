"""The pages beside a server whose models change, that stops, or that needs a key."""

import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect

from kit import colour_model, plain, serving
from service.page.actions import hold, ready, top_class, upload

pytestmark = pytest.mark.real_data  # they need Chromium

QUICK = ("--poll-s", 0.1, "--workers", 1, "--engine", "onnxruntime")


def publish(folder, version, labels):
    (folder / version).mkdir(parents=True)
    colour_model(folder / version / "model.onnx", labels)


def opened(page, title):
    """A route of the API reference."""
    route = page.locator("#reference > details", has=page.get_by_text(title, exact=True))
    route.locator("summary").first.click()
    return route


def test_a_switch_leaves_nothing_of_the_old_model_and_a_reload_keeps_the_new(visit, server):
    page = ready(visit(server))
    release = hold(page, "models")
    page.select_option("#model", "fast")
    assert page.locator("#classes button, #rows tr, #diagram g, #maps img, #known li").count() == 0
    expect(page.locator("#loading")).to_be_visible()
    release()
    ready(page).reload()
    expect(ready(page).locator("#model-name")).to_have_text("fast, version 1")
    page.goto(f"{server.url}/#model=gone")
    expect(page.locator("#warnings")).to_have_text("gone is not served, so this is cifar, version 1.")


def test_models_and_versions_come_and_go(visit, tmp_path):
    publish(tmp_path / "colours", "1", ["red", "green", "blue"])
    with serving(tmp_path, *QUICK) as server:
        page = visit(server, refusals=[404])
        upload(ready(page), plain("blue"))
        expect(top_class(page)).to_have_text("blue")
        publish(tmp_path / "colours", "2", ["rot", "grün", "blau"])  # it shares no label, so it is staged
        page.select_option("#version", label="version 2 (staged)")
        expect(top_class(page)).to_have_text("blau")
        page.reload()
        expect(page.locator("#staged")).to_contain_text("Version 2 is staged")
        page.select_option("#version", label="live version (1)")
        expect(page.locator("#known li")).to_have_text(["red", "green", "blue"])
        (tmp_path / "colours" / "live").write_text("2")
        expect(page.locator("#known li")).to_have_text(["rot", "grün", "blau"])
        expect(page.locator("#staged")).to_be_hidden()
        shutil.rmtree(tmp_path / "colours")
        expect(page.locator("#warnings")).to_have_text("This server has no models at the moment.")
        publish(tmp_path / "couleurs", "1", ["rouge", "vert", "bleu"])
        expect(page.locator("#known li")).to_have_text(["rouge", "vert", "bleu"])
        expect(page.locator("#model option")).to_have_text(["couleurs"])
        page.goto("about:blank")


def test_other_weights_with_the_same_card_are_shown_and_a_broken_file_is_named(visit, tmp_path):
    path = colour_model(tmp_path / "colours.onnx")
    with serving(tmp_path, *QUICK) as server:
        page = visit(server, refusals=[409])
        upload(ready(page), plain("blue"))
        expect(top_class(page)).to_have_text("blue")
        colour_model(path, logit_scale=0)
        (tmp_path / "broken.onnx").write_text("no model")
        expect(page.locator("#classes button").first).to_contain_text("33.3%")
        expect(page.locator("#warnings")).to_contain_text("Not loaded: broken, version 1.")
        page.goto("about:blank")


def test_classify_outlasts_a_named_file_that_is_overwritten(visit, tmp_path):
    path = colour_model(tmp_path / "colours.onnx")
    with serving(path, *QUICK) as server:
        colour_model(path, ["rot", "grün", "blau"])
        page = visit(server, refusals=[409])
        expect(page.locator("#loading")).to_contain_text("no longer the one that is being served")
        upload(page, plain("blue"))
        expect(top_class(page)).to_have_text("blue")
        expect(page.locator("#heat-caption")).to_have_text(re.compile(r"^No heat map: .* when the server restarts"))
        page.goto("about:blank")


def test_live_traffic_counts_the_pages_own_requests_and_a_stopped_server_gets_a_warning(visit, colours):
    with serving(colours, *QUICK) as server:
        page = ready(visit(server))
        expect(page.locator("#rate")).to_have_text("0")
        upload(page, plain("red"))
        expect(page.locator("#latency")).to_have_text(re.compile(r"\d"))
        for _ in range(2):
            server.post("/predict", b"no image")
        expect(page.locator("#traffic-facts")).to_contain_text("Failed2")
        assert 0 < float(page.locator("#rate").inner_text()) <= 3  # readings are a second or more apart

        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#status")).to_have_text("The server does not answer.")
            expect(page.locator("#rate")).to_have_text("\N{EN DASH}")
            expect(page.locator("#traffic-facts")).to_be_empty()
            upload(page, plain("green"))
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect(page.locator("#status")).to_be_hidden()
        expect(top_class(page)).to_have_text("green")
        page.goto("about:blank")


def test_the_key_is_asked_for_and_kept_for_the_tab(visit, colours):
    with serving(colours, *QUICK, env=os.environ | {"CONVSERVE_API_KEY": "a key"}) as server:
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

        page = visit(server, "docs", refusals=[401])
        page.get_by_label("API key").fill("a key")
        page.keyboard.press("Enter")
        route = opened(page, "GET /models")
        route.get_by_role("button", name="Send").click()
        expect(route.locator("pre")).to_contain_text('"default": "colours"')


def test_the_api_reference_lists_every_route_and_tries_them_with_no_other_host(visit, server):
    page = visit(server, "docs", viewport={"width": 320, "height": 640})
    paths, titles = server.get("/openapi.json").json["paths"], page.locator("#reference > details > summary code")
    routes = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
    expect(titles).to_have_count(len(routes))
    assert sorted(titles.all_inner_texts()) == sorted(routes)

    route = opened(page, "POST /models/{name}/predict")
    expect(route).to_contain_text('decision "accept" or "review" or "unknown"')
    route.locator("[name=name]").fill("odd <b>#1?")
    route.locator("[name=top_k]").fill("1")
    route.locator("[type=file]").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": plain("blue")})
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text(re.compile(r'top_k=1\s+200.*"label": "blue"', re.DOTALL))

    route = opened(page, "POST /v2/models/{name}/infer")
    route.locator("[name=name]").fill("colours")
    tensor = '{"name": "image", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [9, 9, 9]}'
    route.locator("textarea").fill(f'{{"inputs": [{tensor}]}}')
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text("0.3333")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
