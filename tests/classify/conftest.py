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
