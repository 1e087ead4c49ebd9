"""Boxing frames: what counts as labelled, where boxes lie, and the COCO files that users bring."""

import io
import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import dkt
from dkt.core.boxes import CORNERS
from dkt.io.pictures import decode, list_pictures
from dkt.review.detect import ReviewFrames
from tests.photos import scene, with_animal
from tests.review.piles import HOSTILE, RefusedError, Tab, coco, scenes


def boxes_read(path):
    found = dkt.read_boxes(path)
    return {
        picture.source.rpartition("/")[2]: rows[["label", *CORNERS]].to_numpy().tolist()
        for picture, rows in found.by_picture()
    }


def frames_of(tab):
    frames = (tab("frame", number=n)["frame"] for n in range(tab("look")["summary"]["frames"]))
    return {frame["name"]: frame for frame in frames}


def drawn(*corners, label="fox", name="new"):
    return {"id": name, "label": label, "corners": corners}


def test_only_confirmed_frames_are_labelled(serve, tmp_path):
    (pool, guesses), out = scenes(tmp_path, 5), tmp_path / "labels.json"
    tab = serve(pool, out, classes="fox", model=guesses)
    full, empty, begun, skipped, _ = (frame for _, frame in sorted(frames_of(tab).items()))
    wider = full["boxes"][1] | {"corners": [100, 60, 500, 100]}
    tab.edit(full, [wider, drawn(1, 2, 9.126, 8, label=HOSTILE[0])], status="reviewed")
    tab.edit(empty, remove=[box["id"] for box in empty["boxes"]], status="reviewed")
    tab.edit(begun, [drawn(5, 5, 9, 9)])
    tab.edit(skipped, status="skipped")
    boxes = [["fox", 20, 30, 44, 54], ["fox", 100, 60, 160, 100], [HOSTILE[0], 1, 2, 9.13, 8]]
    assert boxes_read(out) == {"0.png": boxes, "1.png": []}
    decisions = [record["dkt_decision"] for record in coco(out)["annotations"]]
    assert decisions == ["accepted", "corrected", "drawn"]
    assert tab.summary["progress"] == "2 reviewed, 2 to go"
    with pytest.raises(RefusedError, match="some area"):
        tab.edit(full, [drawn(200, 5, 300, 9, name="outside")])

    tab = serve(pool, out, classes="fox")
    frames = frames_of(tab)
    assert [frame["status"] for _, frame in sorted(frames.items())] == [
        *("reviewed", "reviewed", "begun", "skipped", "new")
    ]
    assert len(frames["2.png"]["boxes"]) == 3
    assert (tab("frame")["frame"]["name"], tab.summary["missing"]) == ("2.png", 0)


def test_two_tabs_keep_each_others_boxes(serve, tmp_path):
    one, out = serve(scenes(tmp_path)[0], "labels.json", classes="fox"), tmp_path / "labels.json"
    other, frame = Tab(one.url), one("frame")["frame"]
    one.edit(frame, [drawn(1, 1, 9, 9, name="a")])
    one("rename", old="fox", new="vixen")
    reply = other.edit(frame, [drawn(20, 20, 29, 29, name="b")], status="reviewed")
    assert (reply["clashes"], reply["frame"]["status"]) == (True, "begun")
    done = other.edit(reply["frame"], status="reviewed")
    assert [box[0] for box in boxes_read(out)[frame["name"]]] == ["vixen", "vixen"]
    assert len(other("undo", change=done["change"])["frame"]["boxes"]) == 2
    assert coco(out)["images"] == []


def test_a_tab_that_is_behind_undoes_no_box_of_another(serve, tmp_path):
    (pool, guesses), out = scenes(tmp_path), tmp_path / "labels.json"
    tab = serve(pool, out, classes="fox", model=guesses)
    frame = tab("frame")["frame"]
    first, second = frame["boxes"]
    tab.edit(frame, [first | {"corners": [1, 1, 9, 9]}], status="reviewed")
    saved = boxes_read(out)
    assert tab.edit(frame, [first], [second["id"]], "reviewed")["clashes"]
    assert boxes_read(out) == saved


def test_the_next_training_has_the_earlier_labels_and_replaces_nothing(
    serve, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    pool, guesses = scenes(tmp_path)
    for out, labelled in ("old.json", ()), ("new.json", "old.json"):
        tab = serve(pool, out, classes="fox", model=guesses, labelled=labelled)
        tab.edit(tab("frame")["frame"], status="reviewed")
        tab.page.close()
    (tmp_path / "model").mkdir()
    line = tab.page._session.verdict().text(Path()).splitlines()[-1]
    assert line.endswith("--labelled new.json --extend old.json --class fox --out model-2")
    with pytest.raises(dkt.InputError, match="did not write it"):
        dkt.predict_boxes(guesses, pool, "new.json")


def test_every_fifth_frame_has_no_guesses_and_the_file_says_which(serve, tmp_path):
    (pool, guesses), out = scenes(tmp_path, 10), tmp_path / "labels.json"
    tab = serve(pool, out, classes="fox", model=guesses)
    frames = frames_of(tab).values()
    assert [("note" in f, not f["boxes"]) for f in frames] == [(n % 5 == 4,) * 2 for n in range(10)]
    for frame in frames:
        tab.edit(frame, remove=[box["id"] for box in frame["boxes"]], status="reviewed")
    steering = {Path(source).name: how for source, how in dkt.read_boxes(out).steering.items()}
    assert steering == {f["name"]: "blind" if "note" in f else "steered" for f in frames}


def test_a_slow_model_is_not_waited_for_over_a_long_line_of_frames(tmp_path):
    pool, guesses = scenes(tmp_path, 1)
    for model, asked, count in (
        (None, None, 100),
        (guesses, None, 100),
        (len, None, 20),
        (len, 50, 50),
    ):
        step = ReviewFrames(pool, tmp_path / "a.json", asked, {}, classes="fox", model=model)
        assert step.ranking.count == count


THEIRS = {
    "info": {"Year": 2024},
    "Images": [
        {"id": "a", "file_name": "scenes/0.png", "width": 160, "height": 120, "dateSeen": "May"},
        {"id": 7, "file_name": "far/away.png", "width": 10, "height": 10},
    ],
    "categories": [{"id": 4, "name": "Fox", "supercategory": "animal"}, {"id": 9, "name": "owl"}],
    "annotations": [
        {"id": 5, "image_id": "a", "category_id": 4, "bbox": [1, 2, 30, 40], "iscrowd": 1},
        {"id": 2, "image_id": 7, "category_id": 9, "bbox": [1, 1, 5, 5], "keypoints": [2, 2, 1]},
        {"id": 3, "image_id": "a", "category_id": 4, "segmentation": [[50, 5, 70, 5, 60, 25]]},
    ],
    "videos": [],
}


def test_a_coco_file_is_continued_with_all_its_keys(serve, tmp_path):
    (out := tmp_path / "labels.json").write_text(json.dumps(THEIRS), "utf-8-sig")
    tab = serve(scenes(tmp_path)[0], out, classes="Fox")
    frames = frames_of(tab)
    crowd, outlined = frames["0.png"]["boxes"]
    assert (crowd["ignore"], outlined["corners"]) == (True, [50, 5, 70, 25])
    tab.edit(frames["1.png"], [drawn(1, 1, 9, 9)], status="reviewed")
    data = coco(out)
    assert (data["images"][:2], data["annotations"][:3]) == (
        THEIRS["Images"],
        THEIRS["annotations"],
    )
    assert all(data[key] == THEIRS[key] for key in ("info", "categories", "videos"))
    assert [data["annotations"][3][key] for key in ("id", "image_id", "category_id")] == [6, 8, 4]

    changes = [tab.edit(frames["0.png"], [outlined | {"corners": [50, 5, 80, 25]}], [crowd["id"]])]
    changes.append(tab("rename", old="fox", new="vixen"))
    assert coco(out)["categories"][0] == THEIRS["categories"][0] | {"name": "vixen"}
    assert coco(out)["annotations"][1]["segmentation"] == THEIRS["annotations"][2]["segmentation"]
    assert boxes_read(out)["0.png"] == [["vixen", 50, 5, 80, 25]]
    for reply in reversed(changes):
        tab("undo", change=reply["change"])
    assert coco(out) == data

    out.write_text(json.dumps(THEIRS))  # as another tool, which had it open, would
    tab("look")
    assert coco(out) == data


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"bbox": [1, 1, 5, 5], "score": 0.9}, "detections"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "fractions"),
        ({}, "without giving a box"),
    ],
)
def test_a_file_that_cannot_be_continued_is_refused(serve, tmp_path, record, cause):
    data = THEIRS | {"annotations": [{"image_id": 7, "category_id": 4} | record]}
    (tmp_path / "labels.json").write_text(json.dumps(data))
    with pytest.raises(dkt.InputError, match=cause):
        serve(scenes(tmp_path)[0], "labels.json", classes="fox")


def test_a_pool_may_move_but_namesakes_are_other_photos(serve, tmp_path):
    pool, out = scenes(tmp_path)[0], tmp_path / "labels.json"
    tab = serve(pool, out, classes="fox")
    tab.edit(frames_of(tab)["1.png"], [drawn(1, 1, 9, 9)], status="reviewed")
    moved, other = pool.rename(tmp_path / "moved"), tmp_path / "other"
    other.mkdir()
    scene(9).save(other / "1.png")
    assert frames_of(serve(other, out, classes="fox"))["1.png"]["status"] == "new"
    assert frames_of(serve(moved, out, classes="fox"))["1.png"]["status"] == "reviewed"
    assert dkt.read_boxes(out).pictures[0].source == str(moved / "1.png")


def write_turned(folder):
    """A photo for each EXIF orientation, and a clip on its side, each with a white spot."""
    folder.mkdir()
    for turn in range(1, 9):
        (tags := Image.Exif())[0x0112] = turn
        with_animal(scene(turn), 20, 30).save(folder / f"{turn}.jpg", exif=tags)
    with av.open(str(folder / "clip.mp4"), "w") as clip:
        stream = clip.add_stream("libx264", 10, width=160, height=120)
        stream.set_display_rotation(90)
        frames = (av.VideoFrame.from_image(with_animal(scene(n), 20, 30)) for n in (20, 21))
        for frame in *frames, None:
            clip.mux(stream.encode(frame))
    return folder


def check_where_boxes_lie(tab, pool, out, **narrowing):
    """Box a corner of what the page is sent, and find those pixels in what a model is given."""
    seen = {str(picture): rgb for picture, rgb, _ in decode(list_pictures(pool, **narrowing))}
    frames = frames_of(tab)
    for name, frame in frames.items():
        sent = Image.open(io.BytesIO(tab.get(f"pictures/large/{frame['id']}").content))
        assert not sent.getexif()
        assert sent.size == (frame["width"], frame["height"]) == seen[name].shape[1::-1]
        assert np.abs(np.asarray(sent, float) - seen[name]).mean() < 4
        tab.edit(frame, [drawn(10, 20, 60, 90)], status="reviewed")
    found = dkt.read_boxes(out)
    assert found.boxes[CORNERS].to_numpy().tolist() == [[10, 20, 60, 90]] * len(frames)
    for name, (_, rgb, _) in zip(frames, decode(found.pictures), strict=True):
        assert np.abs(rgb.astype(float) - seen[name]).mean() < 4
    return frames


def test_boxes_lie_where_a_model_sees_them(serve, tmp_path):
    pool, out = write_turned(tmp_path / "turned"), tmp_path / "turned" / "labels.json"
    tab = serve(pool, out, classes="fox")
    assert len(check_where_boxes_lie(tab, pool, out)) == 10
    tab.page.close()
    moved = shutil.move(pool, tmp_path / "moved")
    frames = frames_of(serve(moved, moved / "labels.json", classes="fox"))
    assert [frame["status"] for frame in frames.values()] == ["reviewed"] * 10


def test_boxes_lie_right_on_real_turned_files(serve, tmp_path, data):
    pool = [data / "odd-files/exif", data / "odd-files/video/sample_rotate_and_reflect.mp4"]
    tab = serve(pool, "labels.json", classes="fox", pool_frames=slice(1))
    assert len(check_where_boxes_lie(tab, pool, tmp_path / "labels.json", frames=slice(1))) > 1


def test_boxes_of_a_tool_that_ignores_exif_are_shown_as_training_reads_them(serve, tmp_path):
    pool, out = write_turned(tmp_path / "turned"), tmp_path / "labels.json"
    image = {"id": 1, "file_name": "turned/6.jpg", "width": 160, "height": 120}
    box = {"id": 1, "image_id": 1, "category_id": 4, "bbox": [20, 30, 24, 24]}
    out.write_text(
        json.dumps({"images": [image], "annotations": [box], "categories": THEIRS["categories"]})
    )
    (before,) = boxes_read(out)["6.jpg"]
    tab = serve(pool / "6.jpg", out, classes="Fox")
    frame = tab("frame")["frame"]
    assert frame["boxes"][0]["corners"] == before[1:] == [66, 20, 90, 44]
    tab.edit(frame, [drawn(1, 130, 9, 150)])
    assert boxes_read(out)["6.jpg"] == [before, ["Fox", 1, 130, 9, 150]]
