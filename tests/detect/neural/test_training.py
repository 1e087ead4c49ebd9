import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from distributed import get_task_stream

import dkt
from dkt.core.boxes import overlaps
from dkt.core.errors import InputError
from dkt.detect.neural import tiles, trainer
from dkt.io.annotations.box_set import concatenate
from tests.detect.pictures import sign_scene
from tests.detect.signs import find_plates, signs_in
from tests.networks.models import forbid_torch

RESNET = "timm/resnet18.a1_in1k"


@pytest.fixture(autouse=True)
def small_crops(monkeypatch):
    monkeypatch.setattr(tiles, "_CROP_SIDES", (96, 96))
    monkeypatch.setattr(tiles, "_LEAST_INPUT", 96)


@pytest.fixture(scope="module")
def tiny(hf, tmp_path_factory):
    """The folder of a small backbone with random weights."""
    import timm

    folder = tmp_path_factory.mktemp("backbone")
    timm.models._hub.save_for_hf(timm.create_model("test_efficientnet"), folder)
    return str(folder)


@pytest.fixture(scope="module")
def signs(tmp_path_factory):
    return signs_in(tmp_path_factory.mktemp("signs") / "photos", 10, seed=0)


def share_found(detector):
    hits = 0
    for rgb, box in map(sign_scene, np.random.default_rng(9).spawn(20)):
        found = detector.detect(rgb).boxes
        hits += len(found) == 1 and overlaps(found, np.array([box])).item() > 0.5
    return hits / 20


def test_ten_labelled_pictures_teach_a_network(hf, signs, tmp_path):
    options = {"labelled": signs, "kind": "neural", "backbone": RESNET, "epochs": 6}
    training = dkt.train_detectors("sign", tmp_path / "model", **options)["sign"].training
    assert share_found(dkt.load(tmp_path / "model")) >= 0.8
    assert (training["boxes_used"], training["held_out"], training["epochs"]) == (10, 0, 6)


def test_a_study_teaches_the_default_network_from_a_mentor_alone(backbone, tmp_path):
    signs_in(tmp_path / "pool", 50, seed=1)
    options = {"classes": "sign", "mentors": find_plates, "kind": "neural", "epochs": 8}
    results = dkt.run_detect_study(tmp_path / "pool", tmp_path / "run", **options)
    assert results.query("metric == 'agreement50'")["value"].item() > 80
    detector = dkt.load(tmp_path / "run/models/apprentice/sign")
    assert detector.training["held_out"] == 4
    assert detector.training["curve"][-1]["held_out_ap"] > 30
    assert (tmp_path / "run/report.html").is_file()


def stop(stage, **figures):
    raise KeyboardInterrupt


def test_two_workers_go_on_from_where_one_stopped(tiny, signs, tmp_path, monkeypatch, request):
    fit = partial(trainer.fit, {"sign": signs}, "neural", folder=tmp_path, backbone=tiny, epochs=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Stage, "report", stop)
        fit()
    with get_task_stream(request.getfixturevalue("client")) as stream:
        curve = fit().training["curve"]
    assert len(stream.data) == 2
    assert [row["epoch"] for row in curve if row["loss"] > 0] == [0.5, 1]


def test_a_stopped_training_resumes_to_the_same_weights(tiny, signs, tmp_path, monkeypatch):
    def fit(folder):
        return trainer.fit({"sign": signs}, "neural", folder=folder, backbone=tiny, epochs=1)

    def left():
        plans = trainer.plan({"sign": signs}, "neural", folder=tmp_path, backbone=tiny, epochs=1)
        return sum(plan.count for plan in plans if plan.name == "train")

    assert left() == 160
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Stage, "report", stop)
        fit(tmp_path)
    assert left() == 80
    resumed = fit(tmp_path)
    assert resumed.fingerprint == fit(None).fingerprint
    forbid_torch(monkeypatch)
    assert (left(), fit(tmp_path).fingerprint) == (0, resumed.fingerprint)
    assert [file.suffix for file in tmp_path.rglob("[!.]*") if file.is_file()] == [".part"]


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet", "test_convnext"])
def test_the_onnx_graph_gives_what_torch_does_and_folding_changes_nothing(hf, tmp_path, name):
    import onnxruntime
    import timm
    import torch

    from dkt.detect.neural.network import Network

    model = timm.create_model(name)
    model(torch.randn(4, 3, 64, 64))  # so that its batch norms have statistics
    timm.models._hub.save_for_hf(model, tmp_path)
    network, pixels = Network(str(tmp_path), 2), 255 * torch.rand(1, 3, 96, 160)
    original = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=True)
    with torch.no_grad():
        torch.testing.assert_close(network.backbone(pixels / 99), original.eval()(pixels / 99))
        boxes, logits, _ = network(pixels)
    assert [m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)] == network.norms
    ours = onnxruntime.InferenceSession(network.to_onnx()).run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(ours[0], boxes[0], atol=0.01)
    np.testing.assert_allclose(ours[1], logits[0], atol=0.001)


def test_a_picture_says_nothing_of_a_class_whose_set_lacks_it(signs):
    other = replace(signs, boxes=signs.boxes.assign(label="other")).take([0])
    boxes = trainer.Training({"sign": signs, "other": other}).examples.boxes
    assert boxes.query("ignore")[["label", "picture"]].to_numpy().tolist() == [
        ["other", n] for n in range(1, 10)
    ]


def test_an_unreadable_picture_is_left_out(tiny, signs, tmp_path, caplog):
    more = signs_in(tmp_path / "more", 1, seed=2)
    (tmp_path / "more/000.png").write_bytes(b"no picture")
    options = {"kind": "neural", "backbone": tiny, "epochs": 1}
    models = dkt.train_detectors(
        "sign", tmp_path / "m", labelled=concatenate([signs, more]), **options
    )
    assert models["sign"].training["boxes_used"] == 10
    assert "Left out 1 picture" in caplog.text


def test_what_cannot_be_learnt_is_refused(hf, signs, tmp_path, monkeypatch):
    def fit(boxes=signs.boxes, **settings):
        trainer.fit({"sign": replace(signs, boxes=boxes)}, "neural", **settings)

    with pytest.raises(InputError, match="marked difficult or ignored"):
        fit(signs.boxes.assign(ignore=True))
    with pytest.raises(InputError, match="boxes' units"):
        fit(signs.boxes.assign(x1=5000, x2=5050))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "dinov2"}))
    with pytest.raises(InputError, match=r"backbone .* cannot be loaded"):
        fit(backbone=str(tmp_path))
    monkeypatch.delattr("dkt.detect.neural.replica")
    monkeypatch.delitem(sys.modules, "dkt.detect.neural.replica")
    forbid_torch(monkeypatch)
    with pytest.raises(InputError, match="hf extra"):
        fit()
