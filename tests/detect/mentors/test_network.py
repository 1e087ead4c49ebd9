import sys
from types import SimpleNamespace

import numpy as np
import pytest

import dkt
from dkt.core.errors import InputError
from dkt.detect.mentors import open_mentor
from dkt.detect.mentors.network import NetworkMentor
from dkt.detect.options import Scan
from dkt.io.images import read_image
from tests.io.photos import save
from tests.networks.models import PHOTOS, forbid_torch, save_settings


def save_detector(hf, folder, seed=0, size=None):
    """A tiny YOLOS with random weights."""
    import torch

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": [32, 32], "patch_size": 16}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_detection_tokens": 4}
    labels = {0: "car", 1: "bus"}
    config = hf.YolosConfig(**sizes, **layers, id2label=labels, initializer_range=0.3)
    hf.YolosForObjectDetection(config).save_pretrained(folder)
    return save_settings(folder, "Yolos", size=size or {"height": 32, "width": 32})


def opened(name):
    (mentor,) = open_mentor(name, {})
    return mentor


def check_as_in_torch(hf, mentor, frame):
    import torch

    name = mentor.address.removeprefix("hf:")
    processor = hf.AutoImageProcessor.from_pretrained(name)
    with torch.inference_mode():
        model = hf.AutoModelForObjectDetection.from_pretrained(name)
        outputs = model(**processor(frame, input_data_format="channels_last", return_tensors="pt"))
    (wanted,) = processor.post_process_object_detection(outputs, 0.02, [frame.shape[:2]])
    found = mentor.detect(frame)
    assert mentor.network.file
    assert found.labels.tolist() == [model.config.id2label[n] for n in wanted["labels"].tolist()]
    np.testing.assert_allclose(found.scores, wanted["scores"], atol=0.01)
    inside = wanted["boxes"].numpy().clip(0, frame.shape[1::-1] * 2)
    np.testing.assert_allclose(found.boxes, inside, atol=0.5)
    return found


def test_what_is_missing_or_no_detector_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("DKT_CACHE", str(tmp_path))
    forbid_torch(monkeypatch)
    with pytest.raises(InputError, match="hf extra"):
        opened("hf:facebook/detr-resnet-50")
    with pytest.raises(InputError, match="no object detector"):
        opened("dinov2")


def test_an_encoder_is_no_mentor(tiny_network):
    with pytest.raises(InputError, match="no object detector"):
        opened(tiny_network)


@pytest.mark.parametrize("size", [None, {"shortest_edge": 50, "longest_edge": 90}])
def test_a_converted_detector_gives_the_boxes_of_torch(hf, tmp_path, size):
    mentor = opened(save_detector(hf, tmp_path, size=size))
    for frame in PHOTOS[:3]:
        assert len(check_as_in_torch(hf, mentor, frame).scores) == 4
    assert all(np.isfinite(mentor.detect(sliver).boxes).all() for sliver in PHOTOS[3:])


def test_new_weights_in_a_folder_are_another_mentor(hf, tmp_path):
    old, new = (opened(save_detector(hf, tmp_path, seed)) for seed in (0, 1))
    assert new.cache_key(Scan()) != old.cache_key(Scan())
    assert not np.allclose(new.detect(PHOTOS[0]).scores, old.detect(PHOTOS[0]).scores)


def test_a_backbone_without_its_head_is_refused(hf, tmp_path):
    name = save_detector(hf, tmp_path)
    hf.YolosModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="weights that it needs are missing"):
        opened(name)


def test_workers_need_no_torch(hf, tmp_path, client):
    name = save_detector(hf, tmp_path / "net")
    save(tmp_path / "photo.png", PHOTOS[0])
    found = dkt.predict_boxes(name, tmp_path / "photo.png", tmp_path / "out.csv", threshold=0)
    wanted = opened(name).detect(PHOTOS[0]).scores
    np.testing.assert_allclose(sorted(found.boxes["score"]), sorted(wanted), atol=1e-4)
    assert not any(client.run(lambda: "torch" in sys.modules).values())
    assert not list(tmp_path.rglob("*.onnx"))


def test_detr_finds_the_rider_and_the_horse_in_a_real_photo(hf, data):
    frame = read_image(data / "voc2007" / "labelled" / "JPEGImages" / "000017.jpg")
    found = check_as_in_torch(hf, opened("detr"), frame)
    assert set(found.labels[found.scores > 0.9]) == {"horse", "person"}


def test_an_unused_id_is_no_class():
    network = SimpleNamespace(labels=("N/A", "person", "N/A", "hat"))
    assert NetworkMentor(name="detr", network=network).labels == ("person", "hat")
