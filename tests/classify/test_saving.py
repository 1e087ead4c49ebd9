from pathlib import Path

import numpy as np
import pytest

import dkt

FIXTURE = Path(__file__).parents[1] / "fixtures" / "classifier-v1.zarr"


@pytest.mark.parametrize(
    ("options", "classes", "scores"),
    [
        ({}, ["a0", "b3"], [0.44534, -0.03599]),
        ({"method": "stacking-nodes"}, ["a0", "b3"], [0.44534, -0.03599]),
        ({"method": "cost-sensitive"}, ["a0", "b1"], [-0.94567, -1.03614]),
        ({"only_classes": ["a3", "b2"]}, ["a3", "b2"], [0.18885, 0.50718]),
    ],
)
def test_version_1_gives_the_answers_that_it_gave_when_it_was_written(options, classes, scores):
    answers = dkt.load(FIXTURE).predict(2 * np.eye(2, 20), **options)
    assert answers["class"].tolist() == classes
    assert answers["score"].tolist() == pytest.approx(scores, abs=1e-4)


def test_what_is_no_model_is_named(tmp_path):
    with pytest.raises(dkt.InputError, match="not a model"):
        dkt.load(tmp_path)
