import re

from convserve import Classifier
from convserve.runtime.agreement import SAMPLE_FOLDER
from convserve_service.api.web_page import FOLDER, SAMPLES


def test_every_photo_is_offered_and_credited():
    script, credits, html = (
        " ".join((FOLDER / name).read_text().split())
        for name in ("images.js", SAMPLE_FOLDER / "CREDITS.md", "index.html")
    )
    authors = dict(re.findall(r"\| (\w+)\.jpg \| ([^,|]+?)(?:,| \|)", credits))
    assert authors.keys() == {path.stem for path in SAMPLE_FOLDER.glob("*.jpg")}
    assert {f"{name}.jpg" for name in re.findall(r"(\w+): /\^", script)} == SAMPLES.keys()
    for name, author in authors.items():
        assert f"{name} by {author}" in html


def test_the_bundled_model_is_sure_of_the_samples_of_its_classes():
    classifier = Classifier(engine="onnxruntime")
    known = [label for label in classifier.card.labels if f"{label}.jpg" in SAMPLES]
    answers = classifier.predict([SAMPLES[f"{label}.jpg"] for label in known])
    assert [(answer[0].label, answer.decision) for answer in answers] == [
        (each, "accept") for each in ("cat", "deer", "ship")
    ]
