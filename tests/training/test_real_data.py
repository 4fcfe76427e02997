from pathlib import Path

import pytest

from convserve import Classifier, train
from convserve.datasets import read_dataset
from convserve.evaluation import evaluate
from kit import serving

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


@pytest.mark.soak
def test_a_few_hundred_photos_with_no_options_give_a_model_that_serves(real_data, tmp_path):
    flowers = real_data("flowers")
    train(flowers, tmp_path / "flowers")
    photos = sorted(flowers.glob("val/*/*"))[::10]
    with serving(tmp_path / "flowers") as server:
        labels = [server.post("/predict", photo.read_bytes()).json["predictions"][0]["label"] for photo in photos]
        accuracy = server.get("/models/model").json["accuracy"]
    assert sum(label == photo.parent.name for label, photo in zip(labels, photos, strict=True)) >= 23
    assert (accuracy["images"], accuracy["data"]) == (250, "flowers, val split")
    assert accuracy["top1"] >= 0.96


@pytest.mark.real_data
def test_one_epoch_on_the_original_fashion_mnist_files(tmp_path):
    card = Classifier(train(FASHION_MNIST, tmp_path, epochs=1)).card
    assert (card.resize.shape, card.accuracy.images, "Ankle boot" in card.labels) == ((28, 28, 1), 10_000, True)
    assert card.accuracy.top1 >= 0.89
    assert card.accuracy.confidence == pytest.approx(card.accuracy.top1, abs=0.02)


@pytest.mark.real_data
def test_the_bundled_model_is_as_good_as_its_card_says(real_data):
    classifier = Classifier(engine="onnxruntime")
    result, stated = (
        evaluate(classifier, read_dataset(real_data("cifar10") / "test").scoring_samples),
        classifier.card.accuracy,
    )
    assert (result.top1, result.confidence) == pytest.approx((stated.top1, stated.confidence), abs=3e-4)
