import base64
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from convserve import Classifier
from convserve.datasets import Sample
from convserve.evaluation import evaluate
from convserve.evaluation.figures import line_chart
from convserve.evaluation.html_report import write_page
from convserve.html import Section, Table
from kit import plain

POLICY = b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'"""


def page_of(model, folder, answers, first=(), data="data"):
    """The page for images of the colours in `answers`, each labelled as the name beside it."""
    samples = [Sample(folder / f"{number}.png", label) for number, (_, label) in enumerate(answers)]
    for sample, (colour, _) in zip(samples, answers, strict=True):
        sample.path.write_bytes(plain(colour))
    classifier = Classifier(model)
    write_page(folder / "page.html", classifier, samples, evaluate(classifier, samples), data, first)
    return (folder / "page.html").read_text("utf-8")


def test_extra_sections_come_first_and_stay_text(colours, tmp_path):
    blocks = ["<u>one\x1b", Table(["<h>", "n"], [("<r>", 7)]), line_chart({"curve": [(0, 1), (1, 2)]}, '"x', "y")]
    page = page_of(colours, tmp_path, [("red", "red")], [Section("<s>", blocks)])
    section = re.search("<section>(.*?)</section>", page, re.DOTALL)[1]
    assert re.sub("<[^>]*>", " ", section).split() == [
        "&lt;s&gt;",
        r"&lt;u&gt;one\x1b",
        "&lt;h&gt;",
        "n",
        "&lt;r&gt;",
        "7",
    ]
    description, svg = re.search(r'alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', section).groups()
    assert description == "y against &#34;x"
    assert base64.b64decode(svg).startswith(b"<svg")


def test_the_policy_stays_near_the_top_however_long_the_title(colours, tmp_path):
    assert POLICY in page_of(colours, tmp_path, [("red", "red")], data="long " * 1000).encode()[:2000]


def test_confusions_are_a_matrix_or_with_many_classes_a_list(colours, tmp_path, monkeypatch):
    answers = [("red", "red"), ("green", "green"), ("red", "blue"), ("red", "blue"), ("blue", "green")]

    def cells():
        table = re.search("<table.*?</table>", page_of(colours, tmp_path, answers), re.DOTALL)[0]
        table = re.sub("</?div[^>]*>", "", table)
        return [re.findall("<t[hd][^>]*>([^<]*)</t[hd]>", row) for row in table.split("<tr>")[2:]]

    assert cells() == [["red", "1", "", ""], ["green", "", "1", "1"], ["blue", "2", "", ""]]
    monkeypatch.setattr("convserve.evaluation.html_report.MOST_MATRIX_CLASSES", 2)
    assert cells() == [["blue", "red", "2"], ["green", "blue", "1"]]


@pytest.mark.real_data  # it needs Chromium
def test_every_value_is_in_sight_on_a_phone_and_long_tables_are_folded(colours, tmp_path):
    long, figure = "a_name_without_any_space_" * 4, "100.0% (95.9 to 100.0)"
    tables = [Table(list("abcdefg"), [[long, *[figure] * 6]] * 603), Table(("File", "Old", "New"), [[long] * 3])]
    page_of(colours, tmp_path, [("red", "red"), ("red", "blue")], [Section("Tables", tables)])
    beyond = "cells => cells.filter(cell => cell.getBoundingClientRect().right > innerWidth).length"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((tmp_path / "page.html").as_uri())
        rows = page.locator("section").first.locator("tbody tr:visible")
        assert rows.count() == 20 + 1
        page.get_by_text("The other 583 rows").click()
        assert rows.count() == 603 + 1
        for width in (320, 375, 600, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.eval_on_selector_all("th, td, img", beyond) == 0
