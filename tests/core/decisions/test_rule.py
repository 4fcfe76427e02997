import json

import numpy as np
import pytest
from pydantic import ValidationError

from convserve.decisions.rule import decide
from convserve.model.card import METADATA_KEY, ModelCard, ResizeRule, Thresholds

ROWS = np.float32([[0.95, 0.05, 0], [0.3, 0.6, 0.1], [0, 0.01, 0.99]])


def card(mode="crop", **fields):
    return ModelCard(labels=list("abc"), resize=ResizeRule(height=8, width=8, mode=mode), **fields)


@pytest.mark.parametrize(
    ("thresholds", "asked", "expected"),
    [
        (None, None, [None, None, None]),
        (None, 0.9, ["accept", "review", "accept"]),
        (Thresholds(accept=0.9), None, ["accept", "review", "accept"]),
        (Thresholds(accept=0.9, unknown=2), None, ["accept", "review", "unknown"]),
        (Thresholds(accept=0.9, unknown=2), 0, ["accept", "accept", "unknown"]),
        (Thresholds(accept=0.9, unknown=2), 0.98, ["review", "review", "unknown"]),
        (Thresholds(unknown=2), None, ["review", "review", "unknown"]),
    ],
)
def test_decisions(thresholds, asked, expected):
    verdicts = decide(card(thresholds=thresholds), ROWS, np.float32([1, 2, 3]), asked)
    assert verdicts == [(decision, None) for decision in expected]


def test_each_label_has_its_own_threshold_and_the_least_sure_one_decides():
    rows = np.float32([[0.95, 0.99, 0.02], [0.7, 0.3, 0.01], [0.01, 0.02, 0.03]])
    assert decide(card(multi_label=True), rows) == [(None, ["b", "a"]), (None, ["a"]), (None, [])]
    fitted = card(multi_label=True, thresholds=Thresholds(accept=0.9, labels=[0.8, 0.2, 0.5]))
    assert decide(fitted, rows) == [("accept", ["b", "a"]), ("review", ["b"]), ("accept", [])]
    with pytest.raises(ValidationError, match="2 thresholds for 3 labels"):
        card(thresholds=Thresholds(labels=[0.5, 0.5]))


@pytest.mark.parametrize(
    ("fields", "version"),
    [({}, 1), ({"thresholds": Thresholds(accept=0.9, unknown=1)}, 1), ({"multi_label": True}, 2), ({"mode": "pad"}, 2)],
)
def test_a_card_has_the_lowest_format_version_that_is_safe(fields, version):
    text = card(**fields).model_dump_json()
    assert json.loads(text)["format_version"] == version
    assert ModelCard.from_metadata({METADATA_KEY: text}, "it") == card(**fields)
