import base64
import re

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
        return [re.findall("<t[hd][^>]*>([^<]*)</t[hd]>", row) for row in table.split("<tr>")[2:]]

    assert cells() == [["red", "1", "", ""], ["green", "", "1", "1"], ["blue", "2", "", ""]]
    monkeypatch.setattr("convserve.evaluation.html_report.MOST_MATRIX_CLASSES", 2)
    assert cells() == [["blue", "red", "2"], ["green", "blue", "1"]]
