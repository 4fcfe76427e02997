"""Embeddings, distances, thresholds and several labels, before and after `optimize`."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from convserve import Classifier
from convserve.decisions.cuts import fit_thresholds
from convserve.decisions.rule import answers
from convserve.features.distance import add_distance, blank_frames, fit_unknown
from convserve.features.embedding import add_embedding
from convserve.model.file import save_model
from convserve_export.optimize import pipeline
from convserve_export.optimize.data import choose_images
from convserve_export.optimize.decisions import DecisionKeeper, DecisionsLostError
from kit import encode

pytestmark = pytest.mark.usefixtures("last_variant_wins")


def optimize(source, data, out, **options):
    return pipeline.optimize(source, data, out, **{"keep": 0.9, "agree": 0.8, "engine": "onnxruntime", **options})


def calibrated(source, pixels, path, with_unknown_cut=True):
    """`source` with every output, and with thresholds that its own answers meet."""
    model, card = onnx.load(source), Classifier(source).card
    add_embedding(model)
    save_model(model, card, path)
    plain = Classifier(path)
    unknown = fit_unknown(plain.embed(pixels), None, plain.embed(blank_frames(card.resize)))
    probabilities = plain.run(pixels)
    add_distance(model, unknown.score)
    truths = answers(card, probabilities)
    card.thresholds = fit_thresholds(
        card, probabilities, truths, None, 0.7, unknown.distances, unknown.cut if with_unknown_cut else None
    )
    save_model(model, card, path)
    return path


@pytest.fixture(scope="module")
def deciding(source, pictures, tmp_path_factory):
    return calibrated(source, pictures(300, seed=5), tmp_path_factory.mktemp("deciding") / "net.onnx")


def reordered(weights):
    """The same answers from other features, to which the old unknown score does not apply."""
    weights["hidden.w"], weights["hidden.b"] = weights["hidden.w"][::-1], weights["hidden.b"][::-1]
    weights["logits.w"] = weights["logits.w"][:, ::-1]


@pytest.mark.parametrize("cascade", ["none", "another network"])
def test_decisions_survive(deciding, model_file, class_folders, data, pictures, tmp_path, cascade):
    out, unseen = tmp_path / "fast.onnx", pictures(200, seed=6)
    first = cascade if cascade == "none" else model_file(tmp_path / "other.onnx", change=reordered, width=48)
    record = optimize(deciding, data, out, cascade=first, calibrate=class_folders(tmp_path / "many", 250, seed=5))
    assert record.chosen.split()[-1] == ("int8" if cascade == "none" else "cascade"), record.reason
    onnx.checker.check_model(out, full_check=True)
    ours, theirs = Classifier(out), Classifier(deciding)
    blanks = blank_frames(theirs.card.resize)
    foreign = blanks[theirs.infer(blanks).distance > 2 * theirs.card.thresholds.unknown]
    assert {answer.decision for answer in ours.predict(foreign)} == {"unknown"}
    assert np.mean([answer.decision == "accept" for answer in ours.predict(unseen)]) > 0.9
    if cascade == "none":
        assert (ours.embed(unseen) * theirs.embed(unseen)).sum(axis=1).min() > 0.99
    cuts = ours.card.thresholds
    (point,) = (each for each in cuts.curve if each.confidence == cuts.accept)
    paths = sorted(data.glob("val/*/*"))
    right = [
        a[0].label == p.parent.name for a, p in zip(ours.predict(paths), paths, strict=True) if a.decision == "accept"
    ]
    assert (point.images, point.precision) == pytest.approx((len(right), np.mean(right)))


def test_no_lower_resolution_is_tried_by_default_where_images_can_be_unknown(model_file, pictures, tmp_path):
    pixels = pictures(40, shape=(96, 96, 3))
    source = calibrated(model_file(tmp_path / "plain.onnx", shape=(96, 96, 3), width=8), pixels, tmp_path / "m.onnx")
    (tmp_path / "data").mkdir()
    for number, image in enumerate(pixels):
        (tmp_path / "data" / f"{number}.png").write_bytes(encode(image))
    record = optimize(source, tmp_path / "data", tmp_path / "fast.onnx", force=True)
    assert not any("cascade" in trial.name for trial in record.trials)


def flatter(weights):
    weights["logits.w"] /= 50


def swapped(weights):
    weights["logits.w"] = weights["logits.w"][[1, 0, 2, 3]]


@pytest.mark.parametrize(("change", "words"), [(flatter, "would accept"), (swapped, "precision where it accepts")])
def test_a_variant_that_breaks_the_accept_cut_is_refused(deciding, network, data, change, words):
    card = Classifier(deciding).card
    card.thresholds.accept, card.thresholds.target = 0.5, 0.9
    keeper = DecisionKeeper(deciding, card, choose_images(data, None, card), 0.9)
    with pytest.raises(DecisionsLostError, match=words):
        keeper.complete(ir.to_proto(network(change, width=48)), same_first_stage=True, exact=False)


def test_the_next_variant_takes_the_place_of_one_that_loses_the_embedding(deciding, colours, data, tmp_path):
    card = Classifier(colours).card.model_copy(update={"labels": list("abcd")})
    model = onnx.load(colours)
    model.graph.node[-1].output[0] = "three"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([0, 0, 0, 1]), "pads"))
    model.graph.node.append(onnx.helper.make_node("Pad", ["three", "pads"], ["probabilities"]))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4
    save_model(model, card, tmp_path / "plain.onnx")
    record = optimize(deciding, data, tmp_path / "fast.onnx", cascade=tmp_path / "plain.onnx", keep=0.5)
    assert record.chosen == "int8"
    assert "is faster, but has no pooled features" in record.reason
    assert Classifier(tmp_path / "fast.onnx").embedding_size == 32


@pytest.mark.parametrize("labelled", [True, False])
def test_several_labels_are_scored_by_average_precision_or_by_agreement(model_file, pictures, tmp_path, labelled):
    pixels, plain = pictures(380), model_file(tmp_path / "plain.onnx", ending="Sigmoid", width=48)
    source, out = calibrated(plain, pictures(300, seed=5), tmp_path / "tags.onnx", False), tmp_path / "fast.onnx"
    (tmp_path / "images").mkdir()
    rows = ["file,a,b,c,d"]
    for number, (image, present) in enumerate(zip(pixels, Classifier(source).run(pixels) > 0.5, strict=True)):
        (tmp_path / "images" / f"{number}.png").write_bytes(encode(image))
        rows.append(f"images/{number}.png,{','.join(map(str, present.astype(int)))}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    record = optimize(source, tmp_path / ("labels.csv" if labelled else "images"), out, cascade=20)
    assert "cascade" in record.chosen, record.reason
    original, chosen = record.trials[0], next(trial for trial in record.trials if trial.name == record.chosen)
    ours, theirs = Classifier(out), Classifier(source)
    scored = [sample.path for sample in choose_images(tmp_path / "labels.csv", None, theirs.card).scoring]
    if labelled:
        assert (original.map, chosen.kept, ours.card.accuracy.map) == pytest.approx((1, chosen.map, chosen.map))
        same = [
            set(a.labels) == set(b.labels) for a, b in zip(ours.predict(scored), theirs.predict(scored), strict=True)
        ]
        assert chosen.agreement == pytest.approx(np.mean(same))
    else:
        assert (record.criterion, chosen.map) == ("agreement", None)
    assert (ours.card.multi_label, ours.card.thresholds.labels) == (True, theirs.card.thresholds.labels)
