import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dkt.core.errors import InputError
from dkt.detect.mentors import open_mentor
from dkt.detect.mentors.stored import read_boxes
from dkt.detect.options import DetectOptions
from dkt.detect.splits import split_study
from dkt.detect.study import Study
from dkt.detect.suggest import suggest_boxes
from dkt.detect.train import Train
from dkt.io.pictures import list_pictures
from dkt.learning.relatives import SplitRecord
from dkt.runtime.checkpoint import read_part
from tests.detect.signs import box_set, find_plates, signs_in, write_clip
from tests.photos import scene

BOX = "<object><name>sign</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>50</xmax><ymax>70</ymax>"


@pytest.mark.parametrize("out_format", ["voc", "yolo"])
def test_the_export_has_the_guesses_and_its_table(tmp_path, out_format):
    clip, out = write_clip(tmp_path / "clip.mp4", 12), tmp_path / "out"
    options = {"model": find_plates, "classes": "sign", "out_format": out_format}
    table = suggest_boxes(clip, out, count=4, **options)
    exported = read_boxes(out)
    assert sorted(picture.stem[-11:] for picture in exported.pictures) == sorted(table["name"])
    assert (len(exported.boxes), exported.classes) == (4, ["sign"])
    assert table[["rank", "guesses"]].to_numpy().tolist() == [[n, 1] for n in (1, 2, 3, 4)]
    assert pd.read_csv(out / "suggestions.csv")["frame"].tolist() == table["frame"].tolist()
    assert str(tmp_path) not in (out / "suggestions.csv").read_text()


def test_boxed_pictures_teach_and_are_safe_and_the_others_are_no_background(tmp_path):
    clip, out = write_clip(tmp_path / "clip.mp4", 12), tmp_path / "out"
    first = suggest_boxes(clip, out, count=4)
    for name in first["name"][:3]:
        draw_box(out, name)
    options, given = DetectOptions(), {"classes": "sign", "mentors": find_plates}
    assert len(Study(clip, tmp_path / "run", options, labelled=out, **given).labelled.pictures) == 3
    step = Train("all", tmp_path / "model", options, labelled=out)
    assert len(step.method.labels["sign"].pictures) == 3
    assert step.plan(None)

    with pytest.raises(InputError, match="has been edited"):
        suggest_boxes(clip, out, count=4)
    with pytest.raises(InputError, match="holds the input"):
        suggest_boxes(clip, out, count=4, labelled=read_boxes(out), overwrite=True)
    second = suggest_boxes(clip, tmp_path / "next", count=12, labelled=out)
    assert sorted([*first["frame"], *second["frame"]]) == list(range(12))


def test_copies_and_broken_files_are_not_offered(tmp_path, caplog):
    signs_in(pool := tmp_path / "pool", 3, 0)
    labelled = signs_in(tmp_path / "labelled", 2, 1)  # with the names of two of the pool
    shutil.copy(pool / "000.png", pool / "twin.png")
    Image.open(tmp_path / "labelled/001.png").resize((132, 96)).save(pool / "smaller.jpg")
    (pool / "broken.jpg").write_text("no photo")
    table = suggest_boxes(pool, tmp_path / "out", count=6, labelled=labelled)
    assert sorted(table["name"].replace("twin", "000")) == ["000", "001", "002"]
    assert "only 3 unlabelled pictures" in caplog.text
    with pytest.raises(InputError, match="Every picture of the pool is labelled"):
        suggest_boxes(tmp_path / "labelled", tmp_path / "none", count=1, labelled=labelled)


@pytest.mark.parametrize(("sure", "unsure"), [(0.99, 0.48), (99, 48), (1.5, -0.52)])
def test_what_the_model_doubts_comes_first_on_any_scale(tmp_path, sure, unsure):
    signs_in(pool := tmp_path / "pool", 12, 0)
    rows = [(n, 5, 5, 50, 70, unsure if n in (3, 8) else sure) for n in range(12)]
    table = suggest_boxes(pool, tmp_path / "out", count=3, model=box_set(list_pictures(pool), rows))
    assert set(table["name"][:2]) == {"003", "008"}
    assert table["reason"].tolist() == [
        *[f"the model is unsure of a box: sign at {unsure:.2f}"] * 2,
        "for variety; the model is sure",
    ]


def draw_box(out, name):
    file = out / f"Annotations/{name}.xml"
    file.write_text(re.sub("(?=</annotation>)", f"{BOX}</bndbox></object>", file.read_text()))


def split_of(pool, folder, **given):
    study, record = Study(pool, folder, DetectOptions(), classes="sign", **given), SplitRecord()
    sets = study.labelled, study.pool.fetch(), study.test, ["sign"]
    return *split_study(*sets, {}, 0, folder.with_name("work"), record), " ".join(record.sentences)


@pytest.mark.parametrize("all_checked", [False, True])
def test_a_study_is_tested_only_on_what_the_model_had_no_hand_in(tmp_path, all_checked):
    (pool := tmp_path / "pool").mkdir()
    for n in range(16):
        scene(n).save(pool / f"{n}.png")
    pictures, out = list_pictures(pool), tmp_path / "out"
    guesses = box_set(pictures, [(n, 9, 9, 30, 30, 0.52 + n / 40) for n in range(16)])
    table = suggest_boxes(pool, out, count=10, model=guesses)
    blind = set(table["name"][4::5])
    assert table["guesses"].tolist() == [1, 1, 1, 1, 0] * 2
    assert blind == set(suggest_boxes(pool, tmp_path / "plain", count=2)["name"])
    taught = Train("sign", tmp_path / "model", DetectOptions(), extend=out).mentors[0]
    for mentor in taught, *open_mentor(out, {}):
        assert {p.stem for p in mentor.found.pictures} == set(table["name"]) - blind

    for name in table["name"][:4]:
        draw_box(out, name)
    assert "do not hold for the pool" in split_of(pool, tmp_path / "run", labelled=out)[-1]
    for name in blind:
        draw_box(out, name)
    if all_checked:
        shutil.rmtree(out / ".mentor.zarr")
    labelled, rest, test, said = split_of(pool, tmp_path / "run", labelled=out)
    assert {picture.stem for picture in test.pictures} == blind
    assert len(labelled.pictures) == (8 if all_checked else 4)
    assert blind.isdisjoint(picture.stem for picture in rest)
    assert "No model chose" in said
    said = split_of(pool, tmp_path / "run", test=out, mentors=find_plates)[-1]
    assert "do not hold for the pool" in said


def test_the_frames_beside_an_exported_test_frame_do_not_teach(tmp_path):
    clip, out = write_clip(tmp_path / "clip.mp4", 40), tmp_path / "out"
    ((name, frame),) = suggest_boxes(clip, out, count=1)[["name", "frame"]].to_numpy()
    draw_box(out, name)
    _, pool, *_ = split_of(clip, tmp_path / "run", test=out, mentors=find_plates)
    assert [p.frame for p in pool] == [n for n in range(40) if abs(n - frame) > 4]


def test_a_costly_model_looks_at_few_candidates(tmp_path, monkeypatch):
    monkeypatch.setattr("dkt.detect.suggest._FEWEST_IF_COSTLY", 1)
    clip = write_clip(tmp_path / "clip.mp4", 24)
    suggest_boxes(clip, tmp_path / "out", count=2, model=find_plates, classes="sign")
    parts = (tmp_path / "out.work/predictions").glob("*/*.part")
    assert len(np.concatenate([read_part(part).arrays["key"] for part in parts])) == 10


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("out", {"count": 0}, "--count is 0"),
        ("out.csv", {}, "are a folder"),
        ("out", {"out_format": "mot"}, "Choose from voc, yolo"),
        ("out", {"prompts": {"fox": "a fox"}}, "Give --model"),
    ],
)
def test_mistakes_are_named(tmp_path, out, options, message):
    signs_in(pool := tmp_path / "pool", 1, 0)
    with pytest.raises(InputError, match=message):
        suggest_boxes(pool, tmp_path / out, **{"count": 1} | options)
