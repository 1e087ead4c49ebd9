import json

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError
from dkt.io.annotations.formats import read_boxes
from dkt.io.annotations.records import Request
from tests.io.annotations.samples import (
    KITTI,
    MEGADETECTOR,
    RECTANGLE,
    SCENE,
    coco,
    coco_annotations,
    cvat,
    cvat_task,
    cvat_video,
    listed,
    table,
    task,
    voc,
    voc_object,
    voc_xml,
    write,
    yolo,
)
from tests.io.clips import write_clip


def each(pattern, text=lambda stem: None, stems="abc"):
    return {pattern.format(stem): text(stem) for stem in stems}


DEVKIT = {
    **each("VOC2007/JPEGImages/{}.jpg", stems="abcd"),
    **each("VOC2007/SegmentationClass/{}.png"),
    **each("VOC2007/Annotations/{}.xml", voc),
    "VOC2007/Annotations/d.xml": voc("a"),
    "VOC2007/ImageSets/Main/trainval.txt": "a\nb\nc\n",
    "VOC2007/ImageSets/Main/car_trainval.txt": "a  1\nb  0\nc -1\n",
    "VOC2007/ImageSets/Main/test.txt": "d\n",
    "results/comp4_det_test_car.txt": "d 0.5 1 1 9 9\n",
}
ULTRALYTICS = {
    **each("images/val/{}.jpg"),
    **each("labels/val/{}.txt", yolo, "ab"),
    "images/train/a.jpg": None,
    "labels/train/a.txt": yolo("b"),
    "data.yaml": "path: ../gone\ntrain: images/train\nval: images/val\nnames: {0: car, 1: person}",
}
ROBOFLOW = {
    **each("valid/images/{}.jpg"),
    **each("valid/labels/{}.txt", yolo),
    "train/images/a.jpg": None,
    "train/labels/a.txt": yolo("b"),
    "README.roboflow.txt": "Exported today",
    "data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['car', 'person']",
}
DARKNET = {
    **each("obj/{}.jpg", stems="abcd"),
    **each("obj/{}.txt", yolo, "abd"),
    "obj.data": "classes = 2\nvalid = data/held.txt\nnames = data/obj.names\n",
    "obj.names": "car\nperson\n",
    "held.txt": "data/obj/a.jpg\ndata/obj/b.jpg\ndata/obj/c.jpg\n",
}
COCO = {
    **each("val2017/{}.jpg"),
    "train2017/a.jpg": None,
    "annotations/instances_val2017.json": coco(),
    "annotations/instances_train2017.json": coco(coco_annotations()[:1]),
    "annotations/captions_val2017.json": coco([{"image_id": 9, "caption": "A car."}]),
}
LAYOUTS = {
    "devkit": (DEVKIT, "", {"split": "trainval"}),
    "one year, a class's list": (DEVKIT, "VOC2007", {"split": "CAR_trainval"}),
    "voc by its images": (DEVKIT, "VOC2007/JPEGImages", {"split": "trainval"}),
    "labelImg": (each("{}.JPG") | each("{}.xml", voc) | {"unlabelled.jpg": None}, "", {}),
    "voc apart": (each("x/{}.png") | each("y/{}.xml", voc), "x", {"labels": "y"}),
    "ultralytics": (ULTRALYTICS, "data.yaml", {"split": "val"}),
    "ultralytics by its images": (ULTRALYTICS, "images/val", {}),
    "roboflow": (ROBOFLOW, "", {"split": "val"}),
    "darknet": (DARKNET, "obj.data", {"split": "val"}),
    "yolo beside": (each("{}.jpg") | each("{}.txt", yolo) | {"classes.txt": "car\nperson"}, "", {}),
    "coco": (COCO, "", {"split": "val"}),
    "coco by its file": (COCO, "annotations/instances_val2017.json", {}),
    "cvat": (each("images/{}.jpg") | {"annotations.xml": cvat()}, "", {}),
    "csv": (each("{}.jpg") | {"boxes.csv": table()}, "boxes.csv", {}),
    "named format": (each("{}.jpg") | {"b.json": coco(), "b.xml": cvat()}, "", {"format": "COCO"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes_and_pictures(tmp_path, layout, caplog):
    files, path, options = LAYOUTS[layout]
    write(tmp_path, files)
    labels = {"labels": tmp_path / options["labels"]} if "labels" in options else {}
    found = read_boxes(tmp_path / path, **options | labels)
    names = [picture.source.rpartition("/")[2][0] for picture in found.pictures]
    assert sorted(names) == ["a", "b", "c"]
    assert [(stem[-1], *box) for stem, *box in listed(found)] == SCENE
    assert not [p for p in found.pictures if "train" in p.source[len(str(tmp_path)) :]]
    assert not caplog.records


def test_a_set_may_be_at_a_url(tmp_path):
    write(tmp_path / "set", DEVKIT)
    fsspec.filesystem("memory").put(str(tmp_path / "set"), "/devkit", recursive=True)
    assert listed(read_boxes("memory://devkit/VOC2007", split="trainval")) == SCENE


CAR = voc_object("car", 11, 21, 110, 70)
PERSON = voc_object("person", 151, 1, 200, 100)
PART = voc_object("head", 1, 1, 5, 5).replace("object", "part")
ODD = {
    "decimals": {"a.xml": voc_xml(voc_object("car", "11.0", " 21 ", "1.1e2", "70,0"), PERSON)},
    "past the edge": {"a.xml": voc_xml(CAR, voc_object("person", 151, -20, 260, 101))},
    "swapped": {"a.xml": voc_xml(voc_object("car", 110, 70, 11, 21), PERSON)},
    "parts": {"a.xml": voc_xml(CAR, voc_object("person", 151, 1, 200, 100, extra=PART))},
    "wrong file name": {"a.xml": voc_xml(CAR, PERSON, head="<filename>b.jpg</filename>")},
    "wrong size": {
        "a.xml": voc_xml(CAR, PERSON, head="<size><width>20</width><height>9</height></size>")
    },
    "another case": {"a.xml": voc_xml(CAR.replace("car", " CAR "), PERSON)},
    "empty file": {"c.xml": ""},
    "clutter": {"._a.xml": "\0\5", ".DS_Store": "\0"},
    "missing image": {"gone.xml": voc_xml(CAR, head="<filename>b.jpg</filename>")},
}


@pytest.mark.parametrize("oddity", ODD)
def test_odd_voc_files_read_like_clean_ones(tmp_path, oddity):
    found = read_boxes(write(tmp_path, each("{}.jpg") | each("{}.xml", voc) | ODD[oddity]))
    assert (listed(found), len(found.pictures)) == (SCENE, 3)


@pytest.mark.parametrize(
    "text",
    [
        "0.0 0.3 0.45 0.5 0.5\r\n\r\n1.0\t0.9\t0.5\t0.3\t1.2 \r\n".replace("\t", " "),
        "0 0,3 0,45 0,5 0,5\n1 0,875 0,5 0,25 1,0\n",
        "0 0.05 0.2 0.55 0.3 0.3 0.7\n1 0.875 0.5 0.25 1\n",
    ],
)
def test_odd_yolo_files_read_like_clean_ones(tmp_path, text):
    files = {"a.txt": text, "b.txt": yolo("b"), "classes.txt": "car\nperson"}
    assert listed(read_boxes(write(tmp_path, each("{}.jpg") | files))) == SCENE


@pytest.mark.parametrize(
    "text",
    [
        "filename;width;height;class;xmin;ymin;xmax;ymax\nC:\\old\\A.JPG;200;100;car;10;20,0;110;70",
        "Boxes\n\nFile,Category,X,Y,Width,Height\na.jpg,car,10,20,100,50\n",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,car,0.05,0.55,0.2,0.7\n",
    ],
)
def test_other_tools_tables_read_like_dkts(tmp_path, text):
    assert listed(read_boxes(write(tmp_path, {"a.jpg": None, "t.csv": text}))) == SCENE[:1]


def test_boxes_lie_on_the_upright_photo(tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGB", (100, 200)).save(tmp_path / "a.jpg", exif=exif)
    write(tmp_path, {"a.txt": yolo("a"), "classes.txt": "car\nperson"})
    assert listed(read_boxes(tmp_path)) == SCENE[:2]


def test_boxes_with_no_area_are_counted(tmp_path, caplog):
    flat, outside = voc_object("car", 5, 9, 5, 30), voc_object("car", 300, 9, 320, 30)
    found = read_boxes(write(tmp_path, {"a.jpg": None, "a.xml": voc_xml(CAR, flat, outside)}))
    assert listed(found) == SCENE[:1]
    assert "left out 2 of 3 boxes, which have no area inside their picture: on a.jpg" in caplog.text


def test_a_misspelt_class_lists_those_that_exist(tmp_path):
    found = read_boxes(write(tmp_path, {"t.csv": table()}), need_images=False)
    assert found.of_class("CAR").boxes["label"].tolist() == ["CAR", "CAR"]
    with pytest.raises(InputError, match=r"'persn'\. The classes are: person, car"):
        found.of_class("persn")


def test_difficult_boxes_and_crowds_are_ignored(tmp_path):
    hard = voc_object("car", 1, 1, 9, 9, extra="<difficult>True</difficult>")
    write(tmp_path, {"a.xml": voc_xml(hard, CAR), "c.json": coco(coco_annotations(iscrowd=1))})
    flags = [
        read_boxes(tmp_path / name, need_images=False).boxes[["ignore", "crowd"]].sum().tolist()
        for name in ("a.xml", "c.json")
    ]
    assert flags == [[1, 0], [3, 3]]


def test_result_files_give_scores(tmp_path):
    files = {
        "truth.json": coco(),
        "results.json": json.dumps(coco_annotations(score=0.5)),
        "voc/comp4_det_test_car.txt": "a 0.5 11 21 110 70\nb 0.5 1 6 40 25\n",
        "voc/comp4_det_test_person.txt": "a 0.5 151 1 200 100\n",
    }
    write(tmp_path, files)
    for name in "results.json", "voc":
        found = read_boxes(tmp_path / name, need_images=False, reference=tmp_path / "truth.json")
        assert (listed(found), set(found.boxes["score"])) == (SCENE, {0.5})


def test_mot_counts_frames_and_pixels_from_one(tmp_path, caplog):
    write_clip(tmp_path / "clip.mp4", 10)
    write(tmp_path, {"gt.txt": "3,1,11,6,20,30,1,-1,-1,-1\n4,2,1,1,9,9,0,2.5,1,0\n99,1,1,1,9,9,1"})
    found = read_boxes(tmp_path / "clip.mp4", labels=tmp_path / "gt.txt", frames=slice(2, None))
    assert [picture.frame for picture in found.pictures] == list(range(2, 10))
    assert listed(found)[0] == ("clip_000002", "person", 10, 5, 30, 35)
    assert found.boxes["ignore"].tolist() == [False, True]
    assert "1 picture (labelled, but not in its clip)" in caplog.text
    assert len(found.of_class("car").boxes) == 2


def test_mot_labels_find_the_clip_beside_them_and_no_stray_photo(tmp_path):
    write_clip(tmp_path / "video.avi", 10, codec="mpeg4")
    write(tmp_path, {"gt.txt": "3,1,11,6,20,30,1", "thumbnail.jpg": None})
    assert list(map(str, read_boxes(tmp_path / "gt.txt").pictures)) == ["video.avi frame 2"]


def test_a_frame_number_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="below the limit"):
        read_boxes(write(tmp_path, {"gt.txt": "1e12,1,5,5,9,9,1"}), need_images=False)


def test_a_url_of_an_unknown_kind_is_named():
    with pytest.raises(InputError, match="nowhere://set cannot be opened"):
        read_boxes("nowhere://set")


def test_a_motchallenge_sequence_has_photos_classes_and_detections(tmp_path):
    files = {
        **each("seq/img1/00000{}.jpg", stems="123"),
        "seq/seqinfo.ini": "[Sequence]\nseqLength=3\n",
        "seq/gt/gt.txt": "2,1,1,1,9,9,1,1,0.5\n2,2,1,1,9,9,0,7,1\n3,3,1,1,9,9,0,3,1\n",
        "seq/det/det.txt": "2,-1,1,1,9,9,0.25,-1,-1,-1\n",
    }
    truth = read_boxes(write(tmp_path, files))
    assert truth.boxes[["picture", "label", "ignore"]].to_numpy().tolist() == [
        [1, "person", False],
        [1, "person", True],
        [2, "car", True],
    ]
    found = read_boxes(tmp_path / "seq/det/det.txt").on(truth.pictures)
    assert found.boxes[["picture", "score"]].to_numpy().tolist() == [[1, 0.25]]


def test_cvat_tracks_polygons_and_rotated_boxes(tmp_path):
    write_clip(tmp_path / "clip.mp4", 4)
    text = """<annotations><meta><task><source>clip.mp4</source></task></meta>
        <track id="0" label="car">
          <box frame="1" outside="0" rotation="90" xtl="10" ytl="20" xbr="30" ybr="30"/>
          <polygon frame="2" outside="0" points="1,2;9,4;5,8"/>
          <box frame="3" outside="1" xtl="10" ytl="20" xbr="30" ybr="30"/>
        </track></annotations>"""
    found = read_boxes(write(tmp_path, {"annotations.xml": text}))
    assert len(found.pictures) == 4
    assert listed(found) == [
        ("clip_000001", "car", 15, 15, 25, 35),
        ("clip_000002", "car", 1, 2, 9, 8),
    ]


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"a.xml": voc_xml(voc_object("car", "", 1, 2, 3))}, {}, "object 1: <xmin> is missing"),
        ({"a.xml": voc_xml(voc_object("car", "nan", 1, 2, 3))}, {}, "<xmin> is 'nan'"),
        ({"z.xml": voc("a")}, {}, r"pictures of .* \(z\) are not in or near"),
        (DEVKIT, {"split": "tset"}, "Its splits are: test, trainval"),
        ({"a.txt": "2 .5 .5 .1 .1", "obj.names": "car\nperson"}, {}, "line 1: class 2 has no name"),
        ({"a.txt": "0 50 50 10 10"}, {}, "fractions of 1"),
        ({"a.txt": "0.5 .5 .5 .1 .1"}, {}, "the class is 0.5"),
        (
            {"a.txt": yolo("a"), "d.yaml": "nc: 3\nnames: [a, b]"},
            {},
            "counts 3 classes but names 2",
        ),
        ({"a.txt": yolo("a"), "classes.txt": ""}, {}, "classes.txt names no class"),
        ({"gt.txt": "1,,5,5,9,9,1"}, {}, "has an empty field"),
        ({"gt.txt": "0,1,5,5,9,9,1"}, {}, "the frame is 0. It has to be a whole number from 1"),
        ({"r.json": json.dumps(coco_annotations())}, {}, "list of COCO results"),
        ({"c.json": coco(coco_annotations(image_id=1))}, {}, "no image with the id 1"),
        ({"c.json": coco(), "a.xml": voc("a")}, {}, "several formats: coco"),
        (COCO, {}, "2 sets of labels"),
        ({"t.csv": "image,x1,y1\na,1,2"}, {}, "needs the columns"),
        ({"t.csv": table(), "x/b.jpg": None, "y/b.jpg": None}, {}, "b.jpg could be any of"),
        ({"t.csv": table()}, {"format": "tfrecord"}, "Choose from voc, "),
        ({}, {}, "holds no labels"),
    ],
)
def test_a_mistake_gets_its_cause(tmp_path, files, options, cause):
    with pytest.raises(InputError, match=cause):
        read_boxes(write(tmp_path, {"a.jpg": None} | files), **options)


SAMPLES = {
    "a.xml": voc("a"),
    "a.txt": yolo("a"),
    "data.yaml": ULTRALYTICS["data.yaml"],
    "c.json": coco(),
    "cvat.xml": cvat(),
    "md.json": json.dumps(MEGADETECTOR),
    "studio.json": json.dumps([task("a.jpg", RECTANGLE | {"rectanglelabels": ["car"]})]),
    "a.json": '{"shapes": [{"label": "car", "points": [[1, 2], [30, 40]], "flags": {}}]}',
    "video.xml": cvat_video(cvat_task(1, "n.mp4", 0, 6, 2), (1, [2, 6])),
    "kitti.txt": f"{KITTI}\n{KITTI}",
    "t.csv": table(),
    "gt.txt": "1,1,11,6,20,30,1,1,1\n2,1,11,6,20,30,0,3,1\n",
    "comp4_det_test_car.txt": "a 0.5 11 21 110 70\nb 0.5 1 6 40 25\n",
}
edits = st.tuples(
    st.floats(0, 1),
    st.integers(0, 6),
    st.sampled_from(["", "-", "nan", "1e999", "null", "[]", "{}", '"', ",", " ", "\n", "\0", "é"]),
)


@pytest.mark.parametrize("name", SAMPLES)
@given(st.lists(edits, min_size=1, max_size=3))
def test_a_damaged_file_gives_sound_boxes_or_a_message(tmp_path_factory, name, changes):
    text = SAMPLES[name]
    for share, length, new in changes:
        start = int(share * len(text))
        text = text[:start] + new + text[start + length :]
    folder = tmp_path_factory.mktemp("damaged")
    write(folder, {"a.jpg": None, "a.txt": yolo("a"), name: text})
    try:
        corners = read_boxes(folder / name, need_images=False).boxes[CORNERS].to_numpy()
    except InputError as error:
        assert str(folder) in str(error)
    else:
        assert np.isfinite(corners).all() and (corners[:, 2:] > corners[:, :2]).all()


@pytest.mark.parametrize("name", ["voc", "yolo", "cvat.xml", "coco_v2.json"])
def test_five_real_exports_hold_the_same_boxes(data, name):
    first, second = (
        listed(read_boxes(data / "odd-files/annotations" / path)) for path in ("coco_v1.json", name)
    )
    assert len(first) == len(second) == 273
    assert [box[:2] for box in first] == [box[:2] for box in second]
    # The other exports copied VOC's numbers, which count from 1.
    tolerance = 1 if name == "voc" else 0.01
    np.testing.assert_allclose([b[2:] for b in first], [b[2:] for b in second], atol=tolerance)


@pytest.mark.parametrize(
    ("sides", "frame", "corners"),
    [
        ("x1,y1,x2,y2", 1, [10, 10, 20, 30]),
        ("bb_left,bb_top,bb_width,bb_height", 0, [9, 9, 29, 39]),
    ],
)
def test_a_table_with_tracks_is_mot_only_if_it_has_sizes(tmp_path, sides, frame, corners):
    write(tmp_path, {"t.csv": f"frame,id,{sides},conf\n1,1,10,10,20,30,0.9\n"})
    found = read_boxes(tmp_path / "t.csv", need_images=False)
    assert (found.pictures[0].frame, found.boxes[CORNERS].iloc[0].tolist()) == (frame, corners)


@pytest.mark.parametrize(("split", "count"), [("a", 1), ("b", 2), ("empty", 0)])
def test_a_yolo_list_tells_namesakes_apart(tmp_path, split, count):
    line, folders = "0 .5 .5 .2 .2\n", ["a", "b", "empty"]
    files = {"labels/a/1.txt": line, "labels/b/1.txt": 2 * line}
    files["data.yaml"] = "val: val.txt\nnames: [car]\n"
    files["val.txt"] = f"./images/{split}/1.jpg\n"
    write(tmp_path, files | each("images/{}/1.jpg", stems=folders))
    found = read_boxes(tmp_path / "data.yaml", split="val")
    assert [picture.source for picture in found.pictures] == [f"{tmp_path}/images/{split}/1.jpg"]
    assert len(found.boxes) == count


def test_a_split_is_a_whole_word():
    files = ["/d/train/oval_1.xml", "/d/valid/2.xml", "/d/trainval.json", "/d/all_test2017.json"]
    for split, place in ("train", 0), ("val", 1), ("trainval", 2), ("test", 3), ("Test2017", 3):
        assert Request("/d", files, split).in_split(files) == [files[place]]
