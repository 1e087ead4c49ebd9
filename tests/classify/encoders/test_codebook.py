import json
from pathlib import Path

import numpy as np
import pytest

from dkt.classify.encoders.base import load_encoder
from dkt.classify.encoders.codebook import Codebook
from dkt.classify.encoders.extract import extract_features
from dkt.classify.encoders.sift import Sampling, describe
from dkt.io.images import read_image
from dkt.store.format import read_group
from tests.io.photos import save, stripes

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = json.loads((FIXTURES / "codebooks.json").read_text())
"""What each sampling gave when it was the default, with the small arrays of features-v1.zarr."""


def fading_mosaic():
    tiles = [read_image(path) for path in sorted((FIXTURES / "features-v1").iterdir())]
    mosaic = np.tile(np.hstack(tiles), (8, 4, 1))
    return (mosaic * np.geomspace(1, 0.02, len(mosaic))[:, None, None]).astype(np.uint8)


@pytest.mark.parametrize("stored", STORED, ids=lambda stored: str(stored["sampling"]["bins"]))
def test_a_stored_codebook_gives_the_features_that_it_gave(stored):
    dataset = read_group(FIXTURES / "features-v1.zarr", "encoder").assign_attrs(stored["sampling"])
    codebook = Codebook.from_dataset(dataset)
    assert codebook.fingerprint == stored["fingerprint"]
    np.testing.assert_allclose(codebook.encode([fading_mosaic()])[0], stored["row"], atol=1e-3)


def test_a_codebook_for_photos_is_stored_whole_and_knows_where_things_are(tmp_path):
    for seed in range(4):
        save(tmp_path / "in" / "a" / f"{seed}.png", stripes(seed, seed, (64, 128)))
    store = extract_features(tmp_path / "in", tmp_path / "out", bits=16)
    codebook = load_encoder(store.path)
    assert codebook.sampling == Sampling.suited_to(128)
    assert (codebook.fingerprint, codebook.width) == (store.encoder_fingerprint, 53_768)
    rows = codebook.encode([read_image(tmp_path / "in" / name) for name in store.names])
    np.testing.assert_allclose(rows, store.read_chunk(0), atol=1e-3)

    descriptors, centres = describe(stripes(0, 9, (64, 128)), codebook.sampling, colour=True)
    places = codebook.project(descriptors, centres)[:, -2:]
    np.testing.assert_allclose(places, 1.5 * (centres - 0.5), atol=1e-6)
    assert (np.ptp(codebook.mixture.means[:, -2:], axis=0) > np.ptp(places, axis=0) / 2).all()
