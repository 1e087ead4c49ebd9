import pytest

import dkt
from tests.classify import zoo


@pytest.fixture(scope="session")
def zoo_model(tmp_path_factory):
    """A model of the made-up world that has seen none of its unseen classes."""
    return dkt.train_classifier(
        zoo.sample(60, 0),
        tmp_path_factory.mktemp("zoo") / "model",
        withhold=zoo.UNSEEN,
        knowledge=zoo.KNOWLEDGE,
        training=zoo.QUICK,
    )


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of small photos of two classes."""
    return zoo.save_as_images(tmp_path_factory.mktemp("photos"), *zoo.sample(6, 0, ["a0", "c0"]))


@pytest.fixture(scope="session")
def photo_model(tmp_path_factory):
    """A model of those classes, from other photos."""
    photos = zoo.save_as_images(tmp_path_factory.mktemp("others"), *zoo.sample(6, 9, ["a0", "c0"]))
    out = tmp_path_factory.mktemp("photo-model") / "model"
    return dkt.train_classifier(photos, out, kind="bow", transfer=False, training=zoo.QUICK)
