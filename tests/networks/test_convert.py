import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dkt.core.errors import InputError
from dkt.networks.convert import embed_texts, open_network
from dkt.networks.specs import Spec, find_spec
from tests.networks.models import PHOTOS, forbid_torch, save_encoder

pytestmark = pytest.mark.usefixtures("hf")

CROP = {"crop_size": {"height": 32, "width": 32}, "do_center_crop": True}
SHORTER = {"size": {"shortest_edge": 37}}


def opened(name):
    return open_network(find_spec(name, "states"))


def in_torch(hf, folder, image):
    """The features as dkt 0.1 made them."""
    height, width = (min(side, 8 * min(image.shape[:2])) for side in image.shape[:2])
    photo = Image.fromarray(image).resize((width, height))
    pixels = hf.AutoImageProcessor.from_pretrained(folder)([photo], return_tensors="pt")
    model = hf.AutoModel.from_pretrained(folder)
    result = getattr(model, "vision_model", model)(pixel_values=pixels["pixel_values"])
    (states,) = result.last_hidden_state.detach().numpy()
    parts = [states.mean(axis=(1, 2))] if states.ndim == 3 else [states[0], states.mean(axis=0)]
    return np.hstack([part / np.linalg.norm(part) for part in parts]) / np.sqrt(len(parts))


@pytest.mark.parametrize(
    ("family", "processor", "settings"),
    [
        ("ViT", "ViT", {}),
        ("Dinov2", "Bit", SHORTER | CROP),
        ("DeiT", "DeiT", {"size": {"height": 39, "width": 39}} | CROP),
        ("Swin", "ViT", {"resample": 3}),
        ("CLIP", "CLIP", {"size": {"shortest_edge": 32}} | CROP),
        ("ResNet", "ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("ConvNext", "MobileViT", SHORTER | CROP),  # which takes BGR
    ],
)
def test_a_converted_network_keeps_its_own_preparation(hf, tmp_path, family, processor, settings):
    network = opened(save_encoder(tmp_path, family, processor, **settings))
    assert network.file
    for photo in PHOTOS:
        np.testing.assert_allclose(network(photo)[0], in_torch(hf, tmp_path, photo), atol=3e-3)


def test_a_network_of_timm_keeps_its_own_preparation(hf):
    network = opened("hf:timm/resnet18.a1_in1k")
    assert network.file
    for photo in PHOTOS[:2]:
        wanted = in_torch(hf, "timm/resnet18.a1_in1k", photo)
        np.testing.assert_allclose(network(photo)[0], wanted, atol=1e-3)


def test_what_cannot_be_converted_runs_in_torch(hf, tmp_path, caplog):
    network = opened(save_encoder(tmp_path, resample=0))
    assert network.file is None
    assert "It runs in torch" in caplog.text
    np.testing.assert_allclose(network(PHOTOS[0])[0], in_torch(hf, tmp_path, PHOTOS[0]), atol=1e-6)


def test_a_network_is_converted_once_and_again_when_it_changes(tmp_path, monkeypatch):
    first = opened(name := save_encoder(tmp_path))
    with monkeypatch.context() as patch:
        forbid_torch(patch)
        patch.setattr("dkt.networks.run.read_bytes", None)
        assert opened(name).checksum == first.checksum
    first.file.write_bytes(first.file.read_bytes()[:-9])
    with pytest.raises(InputError, match="has changed or is damaged"):
        first(PHOTOS[0])
    assert opened(name).read() == first.read()
    assert opened(save_encoder(tmp_path, seed=1)).checksum != first.checksum


def test_the_hub_is_asked_again_only_when_torch_must_load_the_model(tmp_path, monkeypatch):
    first = opened("hf:timm/resnet18.a1_in1k")
    with monkeypatch.context() as patch:
        forbid_torch(patch)
        assert open_network(first.spec).file == first.file
    monkeypatch.setenv("DKT_CACHE", str(tmp_path))
    commits = iter(["old", "new"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: f"{next(commits)}/config")
    with pytest.raises(InputError, match="newer version"):
        embed_texts(Spec("some/clip", "embedding"), ["a fox"])


def test_a_file_that_another_host_has_just_placed_is_waited_for(
    tiny_network, tmp_path, monkeypatch
):
    network, file = opened(tiny_network), tmp_path / "late.onnx"
    monkeypatch.setattr("dkt.io.late.time.sleep", lambda _: file.write_bytes(network.read()))
    assert np.array_equal(replace(network, file=file)(PHOTOS[0]), network(PHOTOS[0]))


@pytest.mark.parametrize("family", ["ViT", "ViTMAE", "CLIP"])
def test_with_a_size_a_network_sees_the_whole_photo(tmp_path, family):
    save_encoder(tmp_path, family, "Bit", **SHORTER, **CROP)
    network = open_network(Spec(str(tmp_path), "states").at_size(52))  # 6.5 patches
    assert network.file
    plain = np.full((90, 300, 3), 128, np.uint8)
    for corner in np.s_[:4, :4], np.s_[-4:, -4:]:
        marked = plain.copy()
        marked[corner] = 255
        assert np.abs(network(marked)[0] - network(plain)[0]).max() > 1e-5


@pytest.mark.parametrize("precision", ["half", "bfloat16"])
def test_half_precision_weights_run_as_float32(tmp_path, tiny_network, precision):
    half = opened(save_encoder(tmp_path, change=lambda model: getattr(model, precision)()))
    np.testing.assert_allclose(half(PHOTOS[0]), opened(tiny_network)(PHOTOS[0]), atol=0.01)


def test_only_weights_that_go_unused_may_be_missing(tmp_path):
    def without(part):
        return save_encoder(tmp_path / part, change=lambda model: setattr(model, part, None))

    assert np.isfinite(opened(without("pooler"))(PHOTOS[0])).all()
    with pytest.raises(InputError, match="weights that it needs are missing"):
        opened(without("layernorm"))


def test_a_network_that_stays_random_is_refused(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda _, x: x + torch.rand_like(x))
    with pytest.raises(InputError, match="other answers each time"):
        opened(save_encoder(tmp_path))


@pytest.mark.parametrize("content", [None, b"cut short"])
def test_missing_or_damaged_weights_are_refused(tmp_path, content):
    name, weights = save_encoder(tmp_path), tmp_path / "model.safetensors"
    weights.write_bytes(content) if content else weights.unlink()
    with pytest.raises(InputError, match="cannot be loaded"):
        opened(name)


def test_a_models_own_code_never_runs_and_the_hub_gets_no_telemetry(hf, tmp_path, monkeypatch):
    name = save_encoder(tmp_path)
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="custom code"):
        opened(name)
    assert not (tmp_path / "ran").exists()
    assert "telemetry/off" in hf.utils.http_user_agent()


def test_a_cache_that_cannot_be_written_is_explained(tmp_path, tiny_network, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DKT_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="Set DKT_CACHE"):
        opened(tiny_network)
