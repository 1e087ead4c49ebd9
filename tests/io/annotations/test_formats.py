"""What each format can say, beyond a plain box."""

import json
import logging

import pytest
from PIL import Image, ImageOps

from dkt.core.errors import InputError
from dkt.io.annotations.formats import read_boxes
from dkt.io.pictures import list_pictures
from tests.io.annotations.samples import (
    DETECTION,
    KITTI,
    MEGADETECTOR,
    RECTANGLE,
    SCENE,
    cvat_task,
    cvat_video,
    listed,
    task,
    voc_object,
    voc_xml,
    write,
)
from tests.io.clips import write_clip

PHOTOS = dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
CAR = SCENE[:1]


def read(folder, name, content, **options):
    text = content if isinstance(content, str) else json.dumps(content)
    return read_boxes(write(folder, PHOTOS | {name: text}) / name, **options)


def stems(found):
    return [picture.stem for picture in found.pictures]


def coco(*annotations, **image):
    return {
        "images": [{"id": s, "file_name": f"{s}.jpg", **image} for s in "abcd"],
        "categories": [{"id": key, "name": n} for key, n in enumerate(["empty", "car", "fox"])],
        "annotations": [{"image_id": "a", "category_id": 1, **each} for each in annotations],
    }


@pytest.mark.parametrize(
    "annotation",
    [
        {"bbox": [0.05, 0.2, 0.5, 0.5]},
        {"bbox_relative": [0.05, 0.2, 0.5, 0.5]},
        {"bbox": [35, -5, 50, 100], "attributes": {"rotation": 270}},
        {"bbox": [], "segmentation": [[10, 20, 50, 70, 30, 30], [110, 25, 100, 30, 100, 40]]},
    ],
)
def test_coco_boxes_in_fractions_rotated_or_as_outlines(tmp_path, annotation):
    assert listed(read(tmp_path, "c.json", coco(annotation))) == CAR


def test_coco_camera_traps_tell_empty_from_unboxed_and_unlabelled(tmp_path, caplog):
    others = {"image_id": "b", "category_id": 0}, {"image_id": "c", "category_id": 2}, {}
    found = read(tmp_path, "c.json", coco({"bbox": [10, 20, 100, 50]}, *others, seq_id="s1"))
    assert (listed(found), stems(found), found.declared) == (CAR, ["a", "b"], ("car", "fox"))
    assert len(found.bursts) == 2 and len(set(found.bursts.values())) == 1
    assert "without a box" in caplog.text and "not labelled): d.jpg" in caplog.text


def test_megadetector_gives_scores_a_threshold_and_species_on_request(tmp_path):
    found = read(tmp_path, "md.json", MEGADETECTOR)
    assert (listed(found), stems(found)) == ([("a", "animal", 10, 20, 110, 70)], ["a", "b"])
    assert (found.boxes["score"].tolist(), found.thresholds["animal"]) == ([0.9], 0.2)
    assert read(tmp_path, "md.json", MEGADETECTOR, columns="label=classifications").classes == [
        "fox"
    ]


def test_fractions_find_their_pictures_among_others(tmp_path):
    pool = list_pictures(write(tmp_path / "survey", PHOTOS))
    file = write(tmp_path / "x/y/z", {"md.json": json.dumps(MEGADETECTOR)}) / "md.json"
    found = read_boxes(file, need_images=False, among=pool)
    assert (list(found.pictures), listed(found)[0][2:]) == (pool[:2], CAR[0][2:])


def test_megadetector_on_a_clip_covers_the_frames_that_it_saw(tmp_path):
    write_clip(tmp_path / "v.mp4", 10)
    clip = {
        "file": "v.mp4",
        "frames_processed": [0, 4, 8],
        "detections": [DETECTION | {"frame_number": 4}],
    }
    found = read(tmp_path, "md.json", {"images": [clip]})
    assert ([p.frame for p in found.pictures], found.boxes["picture"].tolist()) == ([0, 4, 8], [1])


@pytest.mark.parametrize("given", ["", "datapackage.json", "observations.csv"])
def test_camtrap_dp(tmp_path, given):
    rows = [
        "mediaID,eventID,observationType,scientificName,bboxX,bboxY,bboxWidth,bboxHeight,"
        "classificationMethod,classificationProbability",
        "1,e1,animal,Vulpes vulpes,0.05,0.2,0.5,0.5,human,1",
        "1,e1,animal,Meles meles,0.06,0.2,0.5,0.5,machine,0.4",
        "2,e1,blank,,,,,,human,",
        "3,e2,animal,Vulpes vulpes,NA,NA,NA,NA,human,",
        ",e3,animal,Vulpes vulpes,,,,,human,",
    ]
    media = [f"{n},https://example.org/{n}?sig=secret,{s}.jpg" for n, s in enumerate("abcd", 1)]
    files = {
        "datapackage.json": '{"resources": [{"name": "observations", "path": "observations.csv"}]}',
        "observations.csv": "\n".join(rows),
        "media.csv": "\n".join(["mediaID,filePath,fileName", *media]),
    }
    found = read_boxes(write(tmp_path, files | {f"media/{name}": None for name in PHOTOS}) / given)
    assert (listed(found), stems(found)) == ([("a", "Vulpes vulpes", 10, 20, 110, 70)], ["a", "b"])
    assert found.boxes["score"].isna().all() and set(found.bursts.values()) == {"e1"}


@pytest.mark.parametrize(
    "values",
    [
        [RECTANGLE | {"rectanglelabels": ["car"]}],
        [RECTANGLE, RECTANGLE | {"labels": ["car"]}],
        [
            {
                "x": 55,
                "y": 20,
                "width": 25,
                "height": 100,
                "rotation": 90,
                "rectanglelabels": ["car"],
            }
        ],
        [{"points": [[5, 20], [55, 30], [20, 70]], "polygonlabels": ["car"]}],
        [{"x": 30, "y": 45, "radiusX": 25, "radiusY": 25, "ellipselabels": ["car"]}],
    ],
)
def test_label_studio_shapes(tmp_path, values):
    tasks = [
        task("/data/upload/3/0a1b2c3d-a.jpg", *values),
        task("/data/local-files/?d=my%20set/b.jpg"),
        task("c.jpg", was_cancelled=True),
        task("d.jpg", *values, section="predictions"),
    ]
    found = read(tmp_path, "project.json", tasks)
    assert (listed(found), stems(found)) == (CAR, ["a", "b"])


def test_label_studio_predictions_and_its_short_form(tmp_path):
    value = RECTANGLE | {"rectanglelabels": ["car"]}
    found = read(tmp_path, "p.json", [task("a.jpg", value, section="predictions", score=0.7)])
    assert (listed(found), found.boxes["score"].tolist()) == (CAR, [0.7])
    short = [
        {"image": "a.jpg", "label": [value]},
        {"image": "b.jpg", "annotation_id": 2},
        {"image": "c.jpg"},
    ]
    found = read(tmp_path, "min.json", short)
    assert (listed(found), stems(found)) == (CAR, ["a", "b"])


def test_a_signed_link_leaves_no_secret(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    links = [f"https://me:secret@example.org/x/{name}?sig=secret" for name in ("a.jpg", "gone.jpg")]
    tasks = [task(link, RECTANGLE | {"rectanglelabels": ["car"]}) for link in links]
    found = read(tmp_path, "p.json", tasks, need_images=False)
    assert stems(found) == ["a", "x_gone"]
    assert "secret" not in (str([p.source for p in found.pictures]) + caplog.text).replace(
        str(tmp_path), ""
    )


def test_labelme_shapes(tmp_path):
    def photo(*shapes):
        keys = "label", "shape_type", "points", "group_id"
        return json.dumps({"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes]})

    files = {
        "a.json": photo(
            ("car", "polygon", [[10, 20], [30, 70], [20, 30]], 1),
            ("car", "polygon", [[90, 30], [110, 40], [100, 50]], 1),
            ("wheel", "point", [[30, 60]]),
        ),
        "b.json": photo(("ball", "circle", [[50, 50], [53, 54]])),
        "c.json": photo(("bird", "point", [[5, 5]])),
        "d.json": photo(),
    }
    found = read_boxes(write(tmp_path, PHOTOS | files))
    assert (listed(found), stems(found)) == ([*CAR, ("b", "ball", 45, 45, 55, 55)], ["a", "b", "d"])


DONT_CARE = "DontCare -1 -1 -10 150 0 200 50 -1 -1 -1 -1000 -1000 -1000 -10"
SEQUENCE = dict.fromkeys(
    ["sequences/s/0000001.jpg", "sequences/s/0000002.jpg", "sequences/t/1.jpg"]
)


@pytest.mark.parametrize(
    "files",
    [
        {"image_2/0.png": None, "label_2/0.txt": f"{KITTI}\n{DONT_CARE}", "calib/0.txt": "P0: 7 0"},
        {"image_02/s/000000.png": None, "label_02/s.txt": f"0 1 {KITTI}\n0 -1 {DONT_CARE}"},
        {"images/0.jpg": None, "annotations/0.txt": "10,20,100,50,1,4,0,1,\n150,0,50,50,0,0,0,0"},
        SEQUENCE | {"annotations/s.txt": "2,0,10,20,100,50,1,4,0,0\n2,1,150,0,50,50,0,11,0,0"},
    ],
)
def test_kitti_and_visdrone_have_regions_to_ignore(tmp_path, files):
    found = read_boxes(write(tmp_path, files))
    assert [box[1:] for box in listed(found)] == [CAR[0][1:], ("car", 150, 0, 200, 50)]
    assert found.boxes["crowd"].tolist() == [False, True]
    assert [p.source.rpartition(".")[0][-1] for p in found.pictures] in (["0"], ["2"])


@pytest.mark.parametrize(
    "shape",
    [
        'mask left="10" top="20" width="100" height="50" rle="0, 5000"',
        'ellipse cx="60" cy="45" rx="25" ry="50" rotation="90"',
        'polyline points="10,70;110,20"',
    ],
)
def test_cvat_shapes(tmp_path, shape):
    text = f"""<annotations><image name="a.jpg"><{shape} label="car"/><tag label="night"/></image>
        <image name="b.jpg"><points label="car" points="5,5"/></image>
        <image name="c.jpg"><tag label="night"/></image></annotations>"""
    found = read(tmp_path, "cvat.xml", text)
    assert (listed(found), stems(found)) == (CAR, ["a", "c"])


def test_a_cvat_project_numbers_each_subsets_frames_on(tmp_path):
    tasks = cvat_task(1, "n.mp4", 2, 8, 3) + cvat_task(2, "s.mp4", 0, 1, 1)
    text = cvat_video(tasks + cvat_task(3, "w.mp4", 0, 1, 1, "val"), (1, [5]), (2, [12]), (3, [0]))
    found = read(tmp_path, "p.xml", text, need_images=False)
    assert [box[0] for box in listed(found)] == ["n_000005", "s_000001", "w_000000"]
    assert [picture.frame for picture in found.pictures] == [2, 5, 8, 0, 1, 0, 1]
    found = read(tmp_path, "p.xml", text, need_images=False, split="validation")
    assert stems(found) == ["w_000000", "w_000001"]


def test_frames_that_cvat_tracks_skip_are_not_empty(tmp_path):
    def frames(*tracks):
        text = cvat_video(cvat_task(1, "n.mp4", 0, 6, 1), *tracks)
        return [p.frame for p in read(tmp_path, "p.xml", text, need_images=False).pictures]

    assert frames((1, [1, 2, 5])) == [0, 1, 2, 5, 6]
    with pytest.raises(InputError, match="skips frame 3"):
        frames((1, [1, 5]), (1, [3]))


BOX = "0 0.3 0.45 0.5 0.5"


@pytest.mark.parametrize(
    ("line", "settings", "score"),
    [
        (f"{BOX} 17", "", None),
        (f"{BOX} 1", "", None),
        ("0 0.05 0.2 0.55 0.2 0.55 0.7 0.05 0.7 1", "", None),
        (f"{BOX} 0.9", "", 0.9),
        (f"{BOX} 0.9 1", "", 0.9),
        (f"{BOX} 0.3 0.4 2 0 0 0", "", None),
        (f"{BOX} 0.3 0.4 2 0.2 0.5 1 0.9 12", "", 0.9),
        (f"{BOX} 0.3 0.4 0.2 0.5 0.9 3", "kpt_shape: [2, 2]", 0.9),
        ("0 0.05 0.2 0.55 0.2 0.55 0.7 0.05 0.7 0.9 4", "", 0.9),
    ],
)
def test_yolo_keypoints_scores_and_track_ids(tmp_path, line, settings, score):
    write(tmp_path, {"data.yaml": f"names: [car]\n{settings}"})
    found = read(tmp_path, "a.txt", line)
    assert (listed(found), found.boxes["score"].dropna().tolist()) == (CAR, [score] * bool(score))


@pytest.mark.parametrize(
    ("tails", "scores"),
    [
        (["0.3 0.4 2 0.2 0.5 1", ""], []),
        (["0", "1"], []),
        (["1", "0.8"], [1, 0.8]),
        (["0.9 1", "0.8"], [0.9, 0.8]),
        (["0.9 0", "0.8 1"], [0.9, 0.8]),
    ],
)
def test_yolo_lines_need_not_all_have_keypoints_or_tracks(tmp_path, tails, scores):
    write(tmp_path, {"classes.txt": "car"})
    found = read(tmp_path, "a.txt", "\n".join(f"{BOX} {tail}" for tail in tails))
    assert (listed(found), found.boxes["score"].dropna().tolist()) == (2 * CAR, scores)


def test_yolo_outlines_that_all_end_in_1_may_have_a_score_and_a_track(tmp_path):
    text = 3 * "0 0.05 0.2 0.55 0.2 0.55 0.7 0.05 0.7 0.9 1\n"
    with pytest.raises(InputError, match="may be a track id"):
        read(tmp_path, "a.txt", text)
    assert read(tmp_path, "a.txt", text, format="yolo-seg").boxes["y2"].tolist() == [100] * 3


def test_one_yolo_keypoint_is_no_triangle(tmp_path):
    with pytest.raises(InputError, match="keypoints"):
        read(tmp_path, "a.txt", f"{BOX} 0.3 0.4")


def test_a_camera_trap_photo_with_no_annotation_is_not_empty(tmp_path):
    data = {
        "images": [{"id": 1, "file_name": "N\\1.jpg"}, {"id": 2, "file_name": "S\\1.jpg"}],
        "categories": [{"id": 0, "name": "empty"}, {"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 20, 100, 50]}],
    }
    write(tmp_path, {"N/1.jpg": None, "S/1.jpg": None})
    assert [picture.name for picture in read(tmp_path, "c.json", data).pictures] == ["N/1.jpg"]


def test_megadetector_is_known_by_its_detections(tmp_path):
    found = read(tmp_path, "md.json", {"images": [{"detections": [DETECTION], "file": "a.jpg"}]})
    assert found.classes == ["animal"]


def test_other_json_may_lie_among_labelmes(tmp_path):
    shapes = '{"shapes": [{"label": "car", "points": [[10, 20], [110, 70]]}]}'
    write(tmp_path, {"a.jpg": None, "a.json": shapes, "site.json": '{"camera": 1}', "z.json": "[]"})
    assert listed(read_boxes(tmp_path)) == CAR


def test_yolo_keypoints_that_may_be_an_outline_are_refused(tmp_path):
    line = f"{BOX} 0.3 0.4 0.2 0.5 0.4 0.6"
    with pytest.raises(InputError, match=r"keypoints.*yolo-pose"):
        read(tmp_path, "a.txt", line)
    assert listed(read(tmp_path, "a.txt", line, format="yolo-pose"))[0][2:] == CAR[0][2:]
    assert listed(read(tmp_path, "a.txt", line, format="yolo-seg"))[0][2:] == (40, 40, 100, 60)


def test_a_yolo_split_is_what_its_settings_name(tmp_path):
    files = {f"set/{time}/train/images/{n}.jpg": None for time in ("day", "night") for n in "12"}
    files |= {f"set/{time}/train/labels/1.txt": BOX for time in ("day", "night")}
    files["set/more.txt"] = "./night/train/images/1.jpg"
    files["data.yaml"] = "path: set\ntrain: [day/train/images, more.txt]\nnames: [car]"
    found = read_boxes(write(tmp_path, files) / "data.yaml", split="train")
    sources = [picture.source.partition("/set/")[2] for picture in found.pictures]
    assert sources == [
        "day/train/images/1.jpg",
        "day/train/images/2.jpg",
        "night/train/images/1.jpg",
    ]
    assert found.boxes["picture"].tolist() == [0, 2]


@pytest.mark.parametrize(("labelled", "count"), [("01234", 5), ("19", 2), ("02468", 10)])
def test_photos_that_a_yolo_editor_never_reached_are_not_empty(tmp_path, labelled, count):
    files = {f"{n}.jpg": None for n in range(10)} | {f"{n}.txt": BOX for n in labelled}
    assert len(read_boxes(write(tmp_path, files)).pictures) == count
    assert len(read_boxes(write(tmp_path, {"data.yaml": "names: [car]"})).pictures) == 10


def mot(folder, *tails, frames=(1,), **options):
    lines = [f"{n},1,11,21,100,50,{tail}" for n in frames for tail in tails or ["1"]]
    file = write(folder, {"gt.txt": "\n".join(lines)}) / "gt.txt"
    return read_boxes(file, need_images=False, **options)


@pytest.mark.parametrize(
    ("boxed", "labelled"),
    [
        ([3, 4, 5, 8, 9], [3, 4, 5, 6, 7, 8, 9]),
        ([1, 6, 11, 21], [1, 6, 11, 16, 21]),
        ([1, 7, 12, 30], [1, 7, 12, 30]),
        ([2_999_999], [2_999_999]),
        ([1, 2_999_999], [1, 2_999_999]),
    ],
)
def test_only_frames_that_somebody_labelled_can_be_empty(tmp_path, boxed, labelled):
    assert [picture.frame + 1 for picture in mot(tmp_path, frames=boxed).pictures] == labelled


def tracks(folder, frames, header=""):
    """Return the labelled frames of a file with some tracks, all counted from 1."""
    lines = [f"{n},{track},11,21,100,50,1\n" for track in frames for n in frames[track]]
    file = write(folder, {"gt.txt": header + "".join(lines)}) / "gt.txt"
    return [picture.frame + 1 for picture in read_boxes(file, need_images=False).pictures]


EARLY, LATE = [*range(1, 11)], [*range(31, 41)]


@pytest.mark.parametrize("header", ["", "frame,id,x,y,w,h,conf\n"])
@pytest.mark.parametrize(
    ("frames", "labelled"),
    [
        ({1: EARLY + LATE}, EARLY + LATE),
        ({1: EARLY, 2: EARLY, 3: LATE}, EARLY + LATE),
        ({1: [*EARLY, 15, 20, 25]}, [*EARLY, 15, 20, 25]),
        ({1: [1, 2, 2_999_999]}, [1, 2, 2_999_999]),
        ({1: EARLY, 2: LATE}, [*range(1, 41)]),
        ({1: EARLY[:5], 2: EARLY, 3: LATE, 4: LATE[5:]}, [*range(1, 41)]),
    ],
)
def test_a_stretch_is_empty_only_if_the_objects_left(tmp_path, header, frames, labelled):
    assert tracks(tmp_path, frames, header) == labelled


def test_a_frame_range_selects_among_labelled_frames_by_number(tmp_path):
    write(tmp_path, {f"img1/{n:06}.jpg": None for n in range(1, 14)})
    found = read_boxes(
        write(tmp_path, {"gt/gt.txt": "\n".join(f"{n},1,1,1,9,9,1" for n in (1, 4, 7, 10))}),
        frames=slice(2, 12, 2),
    )
    assert stems(found) == ["000007"]


def test_millions_of_empty_frames_of_an_absent_clip_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"past the limit.*frame range"):
        tracks(tmp_path, {1: [1, 2], 2: [2_999_999]})
    with pytest.raises(InputError, match="past the limit"):
        read(
            tmp_path, "v.xml", cvat_video(cvat_task(1, "n.mp4", 0, 2_999_999, 1)), need_images=False
        )


@pytest.mark.parametrize(
    ("tails", "classes"),
    [
        (["1,1,0.5"], ["person"]),
        (["1,0,1", "1,2,1"], ["0", "2"]),
        (["0.9,2,-1,-1", "0.8,7,-1,-1"], ["2", "7"]),
        (["1,2,1"], "labels.txt"),
        (["1,1,3"], "ninth field"),
        (["1,40,7,0"], "a class or a place"),
    ],
)
def test_the_class_of_a_mot_line(tmp_path, tails, classes):
    if isinstance(classes, str):
        with pytest.raises(InputError, match=classes):
            mot(tmp_path, *tails)
    else:
        found = mot(tmp_path, *tails).for_classes(["car"])
        assert found.classes == classes and found.of_class("car", required=False).boxes.empty


def test_boxes_without_a_class_count_for_one_at_most(tmp_path):
    found = mot(tmp_path, "1,-1,-1,-1")
    assert found.for_classes(["car"]).classes == ["car"]
    assert found.for_classes(["car", "Person"]).of_class("car", required=False).boxes.empty
    with pytest.raises(InputError, match="cannot be of car, bus at once"):
        found.for_classes(["car", "bus"])


def sized(width, height, *sides):
    head = f"<size><width>{width}</width><height>{height}</height></size>"
    return voc_xml(voc_object("car", *sides), head=head)


@pytest.mark.parametrize(
    "text",
    [
        sized(400, 200, 21, 41, 220, 140),
        sized(100, 50, 6, 11, 55, 35),
        sized(600, 600, 31, 121, 330, 420),
        sized(100, 200, 11, 21, 110, 70),
        sized(200, 100, 0.05, 0.2, 0.55, 0.7),
        "<annotation><object><name>car</name><robndbox><cx>60</cx><cy>45</cy><w>50</w><h>100</h>"
        "<angle>1.570796</angle></robndbox></object></annotation>",
    ],
)
def test_boxes_follow_a_picture_that_was_resized(tmp_path, text):
    assert listed(read(tmp_path, "a.xml", text)) == CAR


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_on_a_sideways_photo_turn_with_it(tmp_path, orientation):
    image, exif = Image.new("L", (100, 200)), Image.Exif()
    image.paste(255, (10, 20, 40, 150))
    exif[0x112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    found = read_boxes(write(tmp_path, {"a.xml": sized(100, 200, 11, 21, 40, 150)}))
    with Image.open(tmp_path / "a.png") as stored:
        assert listed(found)[0][2:] == ImageOps.exif_transpose(stored).getbbox()


@pytest.mark.parametrize(
    ("there", "missing"),
    [
        (["cam1/2", "cam2/1", "cam2/3"], "cam1/1"),
        (["cam2/1", "cam2/3"], "cam1/1"),
        (["2024/cam/1", "2024/cam/3"], "2023/cam/1"),
    ],
)
def test_the_box_of_a_missing_photo_goes_to_no_namesake(tmp_path, there, missing):
    rows = "".join(f"{name}.jpg,car,1,1,9,9\n" for name in (missing, there[-1]))
    write(
        tmp_path,
        {f"{name}.jpg": None for name in there} | {"t.csv": f"image,label,x1,y1,x2,y2\n{rows}"},
    )
    assert [picture.name for picture in read_boxes(tmp_path).pictures] == [f"{there[-1]}.jpg"]


def test_namesakes_that_were_poured_into_one_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"x/a.jpg, y/a.jpg could each be"):
        read(tmp_path, "t.csv", "image,label,x1,y1,x2,y2\nx/a.jpg,car,1,1,9,9\ny/a.jpg,car,1,1,9,9")


@pytest.mark.parametrize(("labels", "photos"), [("labels", "images"), ("xml", "photos")])
def test_each_site_keeps_its_own_photos(tmp_path, labels, photos):
    files = {
        f"site{n}/{labels}/1.xml": voc_xml(voc_object(f"site{n}", 1, 1, 9, 9)) for n in range(4)
    }
    files |= {f"site{n}/{photos}/1.jpg": None for n in range(1, 5)} | {
        f"site0/{photos}/2.jpg": None
    }
    found = read_boxes(write(tmp_path, files))
    assert (
        found.classes
        == [picture.name[:5] for picture in found.pictures]
        == ["site1", "site2", "site3"]
    )
