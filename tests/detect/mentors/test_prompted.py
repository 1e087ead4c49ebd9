import string
import sys

import numpy as np
import pytest
from PIL import Image

import dkt
from dkt.core.boxes import overlaps
from dkt.core.errors import InputError
from dkt.detect.mentors import assign_mentors, open_mentor
from dkt.detect.mentors.network import THRESHOLDS, in_a_photo, one_per_object
from dkt.detect.options import DetectOptions, Scan
from dkt.detect.thresholds import above_strays
from dkt.detect.train import Train
from dkt.io.pictures import decode
from tests.detect.signs import box_set, photos
from tests.networks.models import LAYERS, PHOTOS, VIT, forbid_torch, save_settings

TEXT = LAYERS | {"num_attention_heads": 2, "vocab_size": 55, "max_position_embeddings": 24}
TEXT |= {"bos_token_id": 53, "eos_token_id": 54, "pad_token_id": 0}
SWIN = {"model_type": "swin", "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}
SWIN |= {"window_size": 2, "out_indices": [1, 2], "image_size": 64}
PROMPTS = {"fox": ["red fox", "vixen"], "owl": ["owl"]}
TEXTS = ["red fox", "vixen", "owl"]


def save_detector(hf, folder, config, processor, side, **settings):
    """A model with random weights, whose tokens are single letters."""
    import torch

    torch.manual_seed(0)
    model = hf.AutoModelForZeroShotObjectDetection.from_config(config)
    for name, weights in model.named_parameters():
        if name.startswith(("box_head", "class_head")):  # whose sigmoids would start saturated
            torch.nn.init.normal_(weights, std=0.2)
    model.save_pretrained(folder)
    letters = [*string.ascii_lowercase]
    if config.model_type == "grounding-dino":
        special = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 1012: "."}
        tokens = dict(enumerate([*letters, *(f"##{c}" for c in letters)], 1)) | special
        tokenizer = hf.BertTokenizer({tokens.get(n, f"[{n}]"): n for n in range(1013)})
    else:
        tokens = ["!", *letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = hf.CLIPTokenizer({t: n for n, t in enumerate(tokens)}, [], pad_token="!")
    tokenizer.save_pretrained(folder)
    return save_settings(folder, processor, size={"height": side, "width": side}, **settings)


def save_owl(hf, folder, family="OwlViT", side=32, **settings):
    vision = VIT | {"image_size": side, "patch_size": side // 4}
    config = getattr(hf, f"{family}Config")(
        text_config=TEXT, vision_config=vision, projection_dim=16
    )
    return save_detector(hf, folder, config, family, side, **settings)


@pytest.fixture(scope="module")
def owl(hf, tmp_path_factory):
    return save_owl(hf, tmp_path_factory.mktemp("owl"))


def opened(name, prompts=PROMPTS):
    (mentor,) = open_mentor(name, {}, prompts=prompts)
    return mentor


def check_as_in_the_pipeline(hf, mentor, frames, atol=0.01):
    """The pipeline gives every box for each text, in whole pixels, and suppresses none."""
    pipeline = hf.pipeline("zero-shot-object-detection", mentor.address.removeprefix("hf:"))
    owners = {in_a_photo(t): name for name, texts in mentor.prompts.items() for t in texts}
    for frame in frames:
        theirs = pipeline(Image.fromarray(frame), candidate_labels=[*owners], threshold=0.005)
        boxes = np.clip([[*each["box"].values()] for each in theirs], 0, frame.shape[1::-1] * 2)
        scores = np.array([each["score"] for each in theirs])
        labels = np.array([owners[each["label"]] for each in theirs])
        found = mentor.detect(frame)
        assert len(found.scores) or min(frame.shape[:2]) < 4  # where all may lie in the padding
        for box, score, label in zip(found.boxes, found.scores, found.labels, strict=True):
            here = np.abs(boxes - box).max(axis=1) < 1.5
            assert np.isclose(scores[here & (labels == label)], score, 0, atol).any()


@pytest.mark.parametrize(("family", "side"), [("OwlViT", 32), ("Owlv2", 640)])
def test_a_converted_owl_gives_the_boxes_of_the_pipeline(hf, tmp_path, owl, family, side):
    mentor = opened(owl if family == "OwlViT" else save_owl(hf, tmp_path, family, side))
    assert mentor.network.file
    check_as_in_the_pipeline(hf, mentor, PHOTOS)


def test_an_owl_that_cannot_be_converted_runs_in_torch(hf, tmp_path):
    mentor = opened(save_owl(hf, tmp_path, "Owlv2", resample=0))
    assert mentor.network.file is None
    check_as_in_the_pipeline(hf, mentor, PHOTOS[:2])


def test_grounding_dino_scores_a_prompt_by_its_own_tokens(hf, tmp_path):
    import torch

    text = LAYERS | {"model_type": "bert", "num_attention_heads": 2, "vocab_size": 1013}
    sizes = {"d_model": 32, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 5}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "num_feature_levels": 2, "max_text_len": 32}
    config = hf.GroundingDinoConfig(backbone_config=SWIN, text_config=text, **sizes)
    mentor = opened(name := save_detector(hf, tmp_path, config, "GroundingDino", 64))
    inputs = hf.AutoProcessor.from_pretrained(tmp_path)(PHOTOS[0], TEXTS, return_tensors="pt")
    with torch.inference_mode():
        model = hf.AutoModelForZeroShotObjectDetection.from_pretrained(tmp_path)
        by_token = model(**inputs).logits[0].sigmoid().numpy()
    wanted = [by_token[:, letters].max(axis=1) for letters in np.s_[1:7, 8:13, 14:17]]
    _, scores = mentor.network.locate(PHOTOS[0], mentor.queries)
    np.testing.assert_allclose(scores.T, wanted, rtol=1e-3, atol=1e-9)
    with pytest.raises(InputError, match=r"The prompts have 33 tokens, .* 32 at most"):
        opened(name, {"fox": ["x" * 15], "owl": ["o" * 14]})


def test_omdet_gives_the_boxes_of_its_own_processor(hf, tmp_path):
    import torch

    sizes = dict.fromkeys(["encoder_hidden_dim", "decoder_hidden_dim", "d_model"], 32)
    sizes |= dict.fromkeys(["encoder_dim_feedforward", "decoder_dim_feedforward"], 16)
    sizes |= dict.fromkeys(["text_projection_out_dim", "class_embed_dim"], 16)
    config = hf.OmDetTurboConfig(
        text_config=TEXT | {"model_type": "clip_text_model", "max_position_embeddings": 77},
        backbone_config=SWIN | {"depths": [1] * 3, "num_heads": [1] * 3, "out_indices": [1, 2, 3]},
        encoder_in_channels=[8, 16, 32],
        vision_features_channels=[32] * 3,
        text_projection_in_dim=16,
        apply_layernorm_after_vision_backbone=False,
        decoder_num_layers=1,
        num_queries=5,
        image_size=64,
        **sizes,
    )
    mentor = opened(save_detector(hf, tmp_path, config, "Detr", 64))
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    with torch.inference_mode():
        model = hf.AutoModelForZeroShotObjectDetection.from_pretrained(tmp_path)
        outputs = model(**processor(PHOTOS[0], TEXTS, return_tensors="pt"))
    (wanted,) = processor.post_process_grounded_object_detection(
        outputs, threshold=0, target_sizes=[PHOTOS[0].shape[:2]]
    )
    found = mentor.detect(PHOTOS[0])
    assert found.scores[0] == pytest.approx(wanted["scores"][0].item())
    assert found.labels[0] == ["fox", "fox", "owl"][wanted["labels"][0]]
    np.testing.assert_allclose(found.boxes[0], wanted["boxes"][0], atol=0.01)


def test_an_object_gets_one_box_and_a_rider_keeps_the_bicycle():
    boxes = np.array(
        [[0, 0, 10, 10], [0, 0, 10, 12], [0, 1, 10, 10], [0, 2, 10, 13], [20, 0, 30, 9]]
    )
    labels = np.array(["person", "person", "dog", "bicycle", "person"])
    assert one_per_object(boxes, np.array([0.8, 0.5, 0.4, 0.3, 0.9]), labels) == [4, 0, 3]


def test_several_prompts_give_the_best_score_and_no_second_box(owl):
    each = [opened(owl, {"fox": [text]}).detect(PHOTOS[0]) for text in TEXTS]
    found = opened(owl, {"fox": TEXTS}).detect(PHOTOS[0])
    assert found.scores[0] == pytest.approx(max(alone.scores[0] for alone in each))
    assert np.triu(overlaps(found.boxes, found.boxes), 1).max() <= 0.5


def test_one_pass_serves_all_classes_each_by_its_name_or_its_prompts(owl):
    def lamp(frame): ...

    mentors = [f"Red_fox={owl}", owl]
    (mentor,) = assign_mentors(mentors, ["Red_fox", "owl"], {"owl": "x"}, prompts={"OWL": "a bird"})
    assert mentor.prompts == {"Red_fox": ("red fox",), "owl": ("a bird",)}
    assert mentor.for_classes(["owl", "bat"]).classes == ("owl",)
    _, mentor = assign_mentors({"lamp": lamp, "owl": owl}, ["lamp", "owl"], {})
    assert mentor.labels == ("owl",)
    with pytest.raises(InputError, match=r"lamp takes no text.*--mentor lamp=owlvit"):
        assign_mentors({"lamp": lamp, "owl": owl}, ["lamp", "owl"], {}, prompts={"lamp": ["x"]})
    with pytest.raises(InputError, match="takes no text"):
        open_mentor(lamp, {}, prompts={"lamp": ["x"]})


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"fx": ["fox"]}, "'fx' is not among the classes: fox, owl"),
        ({"fox": ["x" * 15]}, r"has 26 tokens, .* 24 at most"),
        ({"fox": [" "]}, "has no word"),
        ({"fox": ["Owl"]}, "both have the prompt 'a photo of an owl'"),
    ],
)
def test_mistakes_in_prompts_are_explained(owl, prompts, message):
    with pytest.raises(InputError, match=message):
        assign_mentors(owl, ["fox", "owl"], {}, prompts=prompts)


def test_without_a_class_it_says_what_to_give(owl):
    with pytest.raises(InputError, match="--class fox"):
        opened(owl, None)


def test_the_key_follows_the_prompts_and_known_ones_need_no_torch(owl, monkeypatch):
    key = opened(owl).cache_key(Scan())
    forbid_torch(monkeypatch)
    assert opened(owl, {"owl": ["owl"], "fox": ["vixen", " red  fox"]}).cache_key(Scan()) == key
    assert opened(owl, {"fox": ["red fox"], "owl": ["owl", "vixen"]}).cache_key(Scan()) != key


def test_workers_need_no_torch(owl, tmp_path, client):
    Image.fromarray(PHOTOS[0]).save(photo := tmp_path / "photo.png")
    found = dkt.predict_boxes(owl, photo, tmp_path / "out", classes=["fox", "owl"])
    wanted = opened(owl, {"fox": [], "owl": []}).detect(PHOTOS[0])
    np.testing.assert_allclose(sorted(found.boxes["score"]), sorted(wanted.scores), atol=1e-4)
    assert not any(client.run(lambda: "torch" in sys.modules).values())


def test_train_asks_the_mentor_of_a_store_again_with_the_same_prompts(owl, tmp_path):
    photo, labels = tmp_path / "photo.png", tmp_path / "labels.csv"
    Image.fromarray(PHOTOS[0]).save(photo)
    Image.fromarray(PHOTOS[1]).save(tmp_path / "other.png")
    labels.write_text("image,label,x1,y1,x2,y2\nother.png,fox,5,5,40,30")
    found = dkt.predict_boxes(
        owl, photo, tmp_path / "found", classes=["fox", "owl"], prompts={"FOX": "vixen"}
    )
    assert found.thresholds == {
        name: above_strays(found.of_class(name).boxes["score"].to_numpy(), 1, *THRESHOLDS["owlvit"])
        for name in ("fox", "owl")
    }
    step = Train("fox", tmp_path / "model", DetectOptions(), labelled=labels, extend=found.store)
    [([mentor], _)] = step.origins
    assert step.mentors[0].suits_pool
    assert (mentor.classes, mentor.prompts) == (("fox",), {"fox": ("vixen",), "owl": ("owl",)})


@pytest.mark.parametrize(("showing", "expected"), [(200, 0.12), (10, 0.5)])
def test_labels_lower_the_threshold_unless_the_pool_is_far_emptier(owl, showing, expected):
    labelled, pool = photos("a", "b"), photos(*map(str, range(200)))
    truth = box_set(labelled, [(n, 0, 0, 9, 9, np.nan) for n in range(2)])
    rows = [(n, x, 0, x + 9, 9, score) for n in range(2) for x, score in [(0, 0.2), (20, 0.04)]]
    found = box_set(pool, [(n, 0, 0, 9, 9, 0.16) for n in range(showing)])
    chosen = opened(owl).threshold_by_labels(
        found.classes[0], found, box_set(labelled, rows), truth, np.arange(2)
    )
    assert (chosen.score, chosen.recall) == pytest.approx((expected, float(expected < 0.2)))


@pytest.mark.exhaustive
def test_owlvit_finds_the_people_of_a_real_clip_by_one_word(hf, data, tmp_path):
    clip, frames = data / "pets2009" / "video.avi", slice(0, 400, 40)
    found = dkt.predict_boxes("owlvit", clip, tmp_path / "out", classes="person", frames=frames)
    results = dkt.evaluate_detections(found, clip, labels=clip.with_name("gt.txt"), frames=frames)
    assert results.set_index("metric")["value"]["ap50"] > 75
    assert 0.15 < found.thresholds["person"] < 0.4
    frame = next(decode(found.pictures))[1]
    check_as_in_the_pipeline(hf, opened("owlvit", {"person": []}), [frame])
