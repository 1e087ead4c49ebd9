import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.special import softmax

import dkt
from dkt.classify.encoders.base import find_encoder, load_encoder
from dkt.classify.encoders.extract import Extraction
from dkt.core.errors import InputError
from dkt.io.images import read_image
from dkt.networks.quantize import round_weights
from tests.io.photos import make_classes, save, stripes
from tests.networks.models import PHOTOS, WIDE, forbid_torch, save_encoder


@pytest.fixture(scope="module")
def wide(hf, tmp_path_factory):
    """A DINOv2 whose biases and gains are not the zeros and ones that it starts with."""

    def shake(model):
        for weights in model.parameters():
            if weights.ndim == 1:
                weights.data += weights.data.clone().normal_(0, 0.05 + weights.data.mean())

    folder, more = tmp_path_factory.mktemp("wide"), WIDE | {"initializer_range": 0.1}
    return save_encoder(folder, "Dinov2", change=shake, more=more)


@pytest.fixture
def photos(tmp_path):
    return make_classes(tmp_path / "photos", 3)


def precision_of(store):
    return load_encoder(store.path).precision


@pytest.mark.parametrize("inputs", [64, 65])
def test_no_pair_of_weights_can_saturate(inputs):
    weights = np.random.default_rng(0).normal(size=(inputs, 500)).astype(np.float32)
    weights[:, 0], weights[:, 1], weights[:, 2] = 0, 1, -1
    rounded, scales = round_weights(weights)
    assert (np.abs(rounded * scales - weights) <= 0.5001 * scales).all()
    pairs = np.pad(rounded.astype(int), [(0, inputs % 2), (0, 0)]).reshape(-1, 2, 500)
    for x in (0, 255), (255, 0), (255, 255):
        assert np.abs(x[0] * pairs[:, 0] + x[1] * pairs[:, 1]).max() < 2**15


def test_int8_is_close_to_float32_and_the_same_in_any_company(wide, monkeypatch):
    exact, quick = find_encoder(f"{wide}@float32"), find_encoder(f"{wide}@INT8")
    alone = np.vstack([quick.encode([photo]) for photo in PHOTOS])
    errors = np.linalg.norm(alone - exact.encode(PHOTOS), axis=1)
    assert 0 < errors.min() <= errors.max() < 0.05
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert np.array_equal(quick.encode(PHOTOS[::-1])[::-1], alone)
    assert np.array_equal(quick.encode(PHOTOS[:2]), alone[:2])
    onnx.checker.check_model(graph := onnx.load_from_string(quick.to_onnx()), full_check=True)
    assert [node.op_type for node in graph.graph.node].count("MatMulInteger") == 2 * 7


def test_photos_that_int8_would_blur_stay_in_float32(wide, photos, tmp_path):
    (photos / "level" / "broken.png").write_bytes(b"no image")
    assert precision_of(dkt.extract_features(photos, tmp_path / "varied", encoder=wide)) == "int8"
    for index in range(6):
        frame = stripes(0, 0)
        frame[index, index] //= 2
        save(tmp_path / "frames" / "still" / f"{index}.png", frame)
    alike = dkt.extract_features(tmp_path / "frames", tmp_path / "alike", encoder=wide)
    assert precision_of(alike) == "float32"
    save(tmp_path / "single" / "still" / "0.png")
    one = dkt.extract_features(tmp_path / "single", tmp_path / "one", encoder=wide)
    assert precision_of(one) == "float32"


def test_a_second_check_runs_no_network(wide, photos, tmp_path, monkeypatch):
    Extraction(photos, tmp_path / "first", encoder=wide)
    forbid_torch(monkeypatch)
    monkeypatch.setattr("dkt.networks.run.read_bytes", None)
    assert Extraction(photos, tmp_path / "second", encoder=wide)._encoder.precision == "int8"


def test_precisions_are_never_mixed(wide, photos, tmp_path):
    exact = dkt.extract_features(photos, tmp_path / "exact", encoder=f"{wide}@float32")
    quick = dkt.extract_features(photos, tmp_path / "quick", encoder=wide)
    assert not (exact.read_chunk(0) == quick.read_chunk(0)).all(axis=1).any()  # none was lent
    with pytest.raises(InputError, match="cannot be compared"):
        dkt.extract_features(quick, tmp_path / "no", codebook=exact.path)
    with pytest.raises(InputError, match="has other features"):
        Extraction(photos, tmp_path / "no", codebook=quick.path, encoder=f"{wide}@float32")
    assert dkt.extract_features(photos, exact.path, encoder=wide).fingerprint == exact.fingerprint
    more = make_classes(tmp_path / "more", 1, seed=1)
    for store in exact, quick:
        out = tmp_path / f"after-{store.path.name}"
        after = dkt.extract_features(more, out, codebook=store.path, encoder=wide)
        rows = find_encoder(f"{wide}@{precision_of(store)}").encode(
            [read_image(more / name) for name in after.names]
        )
        assert np.array_equal(after.read_chunk(0), np.float16(rows))


def test_a_model_and_its_export_hold_the_int8_network(wide, photos, tmp_path, monkeypatch):
    model = dkt.train_classifier(photos, tmp_path / "model", encoder=wide, transfer=False)
    rows = find_encoder(f"{wide}@int8").encode(PHOTOS)
    forbid_torch(monkeypatch)
    monkeypatch.setenv("DKT_CACHE", str(tmp_path / "empty"))
    encoder = dkt.load(shutil.move(model.path, tmp_path / "moved")).encoder
    assert np.array_equal(encoder.encode(PHOTOS), rows)
    encoder.export(file := tmp_path / "model.onnx", "abcdef", rows, np.zeros(6))
    session = onnxruntime.InferenceSession(file)
    found = [session.run(None, {"image": photo})[0] for photo in PHOTOS]
    np.testing.assert_allclose(found, softmax(rows @ rows.T, axis=1), atol=1e-5)


def test_a_network_with_nothing_to_gain_is_refused_in_int8(tiny_network):
    with pytest.raises(InputError, match="cannot run in int8"):
        find_encoder(f"{tiny_network}@int8")
