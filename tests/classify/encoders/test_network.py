import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import xarray as xr
from scipy.special import expit, softmax

import dkt
from dkt.classify.encoders.base import find_encoder, load_encoder
from dkt.classify.encoders.extract import Extraction, extract_features
from dkt.classify.encoders.network import Network, TextMentor, noise_share
from dkt.classify.model import Matrices, Texts
from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.io.images import read_image
from dkt.networks.specs import Spec
from dkt.runtime.workers import Resources
from dkt.store.format import write_store
from dkt.store.models import FORMAT
from tests.io.photos import make_classes, save
from tests.networks.models import PHOTOS, forbid_torch, save_encoder, save_settings

ANIMALS = {"n01443537": "goldfish", "n02056570": "king_penguin", "n04146614": "school-bus"}


@pytest.fixture
def photos(tmp_path):
    return make_classes(tmp_path / "photos", 3)


def real_photos(data):
    folders = (data / "tiny-imagenet" / "train" / name for name in ANIMALS)
    return [read_image(file) for folder in folders for file in sorted(folder.iterdir())[2:4]]


def test_what_is_missing_or_misspelled_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("DKT_CACHE", str(tmp_path))
    forbid_torch(monkeypatch)
    with pytest.raises(InputError, match="Install dkt's hf extra"):
        find_encoder("DINOv2")
    for name in "facebook/dinov2-small", "detr":
        with pytest.raises(InputError, match=r"Choose one of: .*dinov2, siglip, hf:NAME"):
            find_encoder(name)
    with pytest.raises(InputError, match="--image-size is 0"):
        find_encoder("dinov2", 0)
    with pytest.raises(InputError, match="--image-size is for a network"):
        find_encoder(None, 224)
    with pytest.raises(InputError, match="does not match images with text"):
        TextMentor.named("dinov2")


def test_workers_need_no_torch_and_no_row_depends_on_another(tiny_network, photos, client):
    save(photos / "level" / "sliver.png", np.ones((1, 9000, 3), np.uint8))
    store = extract_features(photos, photos.with_name("out"), encoder=tiny_network)
    assert not any(client.run(lambda: "torch" in sys.modules).values())
    assert not list(store.path.rglob("*.onnx"))
    encoder = load_encoder(store.path)
    alone = [encoder.encode([read_image(photos / name)])[0] for name in store.names]
    assert np.array_equal(store.read_chunk(0), np.float16(alone))
    np.testing.assert_allclose(np.linalg.norm(alone, axis=1), 1, atol=1e-5)


def test_a_dry_run_counts_the_network_and_writes_nothing(tiny_network, photos):
    step = Extraction(photos, photos.with_name("out"), encoder=tiny_network)
    (plan,) = step.plan(Resources(1, 1, 2**32))
    assert plan.estimate() > 0
    assert plan.memory > find_encoder(tiny_network).network.memory > 2**25
    assert list(photos.parent.iterdir()) == [photos]


@pytest.mark.parametrize("change", ["weights", "settings"])
def test_a_store_notices_that_its_network_has_changed(hf, photos, tmp_path, change):
    name = save_encoder(tmp_path / "net")
    first = extract_features(photos, tmp_path / "out", encoder=name)
    if change == "weights":
        save_encoder(tmp_path / "net", seed=1)
    else:
        save_settings(tmp_path / "net", "ViT", size=32, image_mean=[-2, 0, 3])
    with pytest.raises(InputError, match="have changed"):
        extract_features(photos, tmp_path / "test", codebook=first.path)
    assert extract_features(photos, first.path, encoder=name).fingerprint != first.fingerprint


def test_features_of_another_size_are_not_taken_for_the_same(tiny_network, photos, tmp_path):
    store = extract_features(photos, tmp_path / "out", encoder=tiny_network, image_size=48)
    assert load_encoder(store.path).spec.size == 48
    with pytest.raises(InputError, match="has other features"):
        Extraction(photos, tmp_path / "test", codebook=store.path, encoder=tiny_network)


def test_a_pile_is_encoded_once_for_all_outputs(tiny_network, photos, tmp_path, monkeypatch):
    pile = extract_features(photos, tmp_path / "pile", encoder=tiny_network, label_column="none")
    monkeypatch.setattr("dkt.classify.encoders.writing.read_image", None)
    some = extract_features(photos / "level", tmp_path / "some", encoder=tiny_network)
    rows = [pile.names.tolist().index(f"level/{name}") for name in some.names]
    assert np.array_equal(some.read_chunk(0), pile.read_chunk(0)[rows])


def test_a_model_holds_its_network(hf, photos, tmp_path, monkeypatch):
    name = save_encoder(tmp_path / "net")
    model = dkt.train_classifier(photos, tmp_path / "model", encoder=name, transfer=False)
    before = model.predict(PHOTOS)
    shutil.rmtree(tmp_path / "net")
    forbid_torch(monkeypatch)
    monkeypatch.setenv("DKT_CACHE", str(tmp_path / "empty"))
    moved = model.path.rename(tmp_path / "moved")
    assert dkt.load(moved).predict(PHOTOS).equals(before)
    assert len(dkt.predict_classes(moved, photos, tmp_path / "answers.csv")) == 9
    shutil.rmtree(moved / "network" / "onnx" / "c")
    with pytest.raises(InputError, match="is damaged"):
        dkt.load(moved)


def test_a_model_does_not_say_where_its_network_was(tiny_network, photos, tmp_path, monkeypatch):
    folder = Path(tiny_network.removeprefix("hf:"))
    store = extract_features(photos, tmp_path / "store", encoder=tiny_network)
    model = dkt.train_classifier(store, tmp_path / "model", transfer=False)
    assert not any(str(folder.parent) in f.read_text() for f in model.path.rglob("zarr.json"))
    assert model.encoder.spec.name == str(folder)

    monkeypatch.setenv("DKT_CACHE", str(tmp_path / "another user's"))
    theirs = dkt.load(model.path).encoder
    assert theirs.fingerprint == store.encoder_fingerprint
    with pytest.raises(InputError, match=f"folder called {folder.name}"):
        replace(theirs, held=None).encode(PHOTOS)
    monkeypatch.undo()
    monkeypatch.chdir(folder.parent)
    assert Network.of(Spec(f"{folder.name}#{'0' * 16}", "states")).spec == model.encoder.spec


def test_a_model_does_not_say_where_its_mentor_was(tmp_path, monkeypatch):
    monkeypatch.setenv("DKT_CACHE", str(tmp_path / "cache"))
    texts = Texts(f"hf:{tmp_path}/clip", np.eye(2))
    groups = Matrices(texts=texts).to_datasets()
    assert str(tmp_path) not in str(groups["mentor"].attrs)
    write_store(tmp_path / "model", FORMAT, {"": xr.Dataset()} | groups)
    assert Matrices.read(tmp_path / "model").texts.mentor == texts.mentor


def test_a_store_trains_a_model_where_its_network_is_not(hf, photos, tmp_path, caplog):
    store = extract_features(photos, tmp_path / "out", encoder=save_encoder(tmp_path / "net"))
    (tmp_path / "net" / "model.safetensors").unlink()
    model = dkt.train_classifier(store, tmp_path / "model", transfer=False)
    assert "The model lacks its network" in caplog.text
    save_encoder(tmp_path / "net")
    assert len(model.predict(PHOTOS)) == len(PHOTOS)


@pytest.mark.parametrize("multilabel", [False, True])
def test_an_export_gives_dkts_own_probabilities(tiny_network, tmp_path, multilabel):
    encoder, random = find_encoder(tiny_network), np.random.default_rng(0)
    weights, bias, classes = random.normal(size=(3, 32)), np.arange(3), ["cat", 'a "é"', "1"]
    file = tmp_path / "model.onnx"
    encoder.export(file, classes, weights, bias, temperature=0.7, multilabel=multilabel)
    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classes
    assert tiny_network.removeprefix("hf:").encode() not in file.read_bytes()
    logits = (encoder.encode(PHOTOS) @ weights.T + bias) / 0.7
    found = [session.run(["probabilities"], {"image": photo})[0] for photo in PHOTOS]
    np.testing.assert_allclose(
        found, expit(logits) if multilabel else softmax(logits, 1), atol=1e-5
    )


def test_other_features_cannot_be_exported():
    with pytest.raises(InputError, match="no SIFT"):
        find_encoder("bow").check_exportable()


def test_dinov2_tells_real_photos_apart(hf, data):
    exact, quick = (find_encoder(n).encode(real_photos(data)) for n in ("dinov2", "dinov2@int8"))
    for rows in exact, quick:
        assert rows.shape == (6, 768)
        assert np.argsort(-rows @ rows.T)[:, 1].tolist() == [1, 0, 3, 2, 5, 4]
    assert 0 < noise_share(exact, quick) < 0.02
    assert (
        find_encoder("dinov2@int8").fingerprint == "d1e847f55e2488a735df0bb9b42d44df"
    )  # as stored


def test_dinov2_as_dkt_0_1_stored_it_gives_the_same_features(hf):
    attrs = {
        "name": "facebook/dinov2-small",
        "checksum": "00d67c46744d443a117fb5fd8ddbd2fe",
        "width": 768,
    }
    stored = replace(find_encoder("hf:facebook/dinov2-small"), probe=None).to_dataset()
    assert attrs.items() <= stored.attrs.items()
    assert (
        stored.attrs["fingerprint"]
        == fingerprint("network", attrs, {})
        == "ce3ce761d111c324618ab8ee2533f562"
    )
    rows = Network.from_dataset(stored).encode(PHOTOS[:2])
    np.testing.assert_allclose(
        rows[:, ::200],
        [[0.0263, -0.0185, -0.0268, -0.0062], [0.0362, 0.0046, -0.0271, 0.0025]],
        atol=1e-3,
    )


def test_siglip_knows_real_photos_by_name(hf, data, monkeypatch):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        hf_hub_download("google/siglip-base-patch16-224", "config.json")
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"the hub refuses SigLIP: {error}")
    mentor, names = TextMentor.named("siglip"), list(ANIMALS.values())
    classes = mentor.classes(names, {"goldfish": "A small orange fish. " * 40})
    logits = mentor.scale * mentor.images.encode(real_photos(data)) @ classes.T + mentor.bias
    assert logits.argmax(axis=1).tolist() == [0, 0, 1, 1, 2, 2]
    assert mentor.images.network.file
    assert (round(mentor.scale), round(mentor.bias)) == (117, -13)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert np.array_equal(mentor.classes(["King Penguin"])[0], classes[1])
