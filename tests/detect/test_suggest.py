import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from dkt.core.errors import InputError
from dkt.detect.mentors.stored import read_boxes
from dkt.detect.options import DetectOptions
from dkt.detect.study import Study
from dkt.detect.suggest import suggest_boxes
from dkt.detect.train import Train
from dkt.io.pictures import list_pictures
from dkt.runtime.checkpoint import read_part
from tests.detect.signs import box_set, find_plates, signs_in, write_clip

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
        file = out / f"Annotations/{name}.xml"
        file.write_text(re.sub("(?=</annotation>)", f"{BOX}</bndbox></object>", file.read_text()))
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
