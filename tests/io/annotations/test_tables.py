import logging
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dkt.core.errors import InputError
from dkt.io.annotations.formats import read_boxes
from tests.io.annotations.samples import SCENE, listed, write


def read(folder, text, **options):
    return read_boxes(write(folder, {"a.jpg": None, "t.csv": text}) / "t.csv", **options)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x0,y0,x1,y1", "10,20,110,70"),
        ("width,height,x_min,y_min,x_max,y_max", "200,100,10,20,110,70"),
        ("width,height,xmin,ymin,xmax,ymax", "100,50,10,20,110,70"),
        ("width,height,xmin,ymin,xmax,ymax", "400,200,20,40,220,140"),
        ("width,height,bbox_x,bbox_y,bbox_w,bbox_h", "200,100,10,20,100,50"),
        ("top,left,height,width", "20,10,50,100"),
        ("X (px),Y (px),W (px),H (px)", "10,20,100,50"),
        ("x_center,y_center,w,h", "60,45,100,50"),
        ("x [center],y [center],Box Width,Box Height", "60,45,100,50"),
        ("cx,cy,w,h", "0.3,0.45,0.5,0.5"),
        ("bboxX,bboxY,bboxWidth,bboxHeight", "0.05,0.2,0.5,0.5"),
        ("x,y,w,h", "0.05,0.2,0.5,0.5"),
        ("left_pct,top_pct,right_pct,bottom_pct", "5,20,55,70"),
        ("xmin_norm,ymin_norm,xmax_norm,ymax_norm", "0.05,0.2,0.55,0.7"),
        ("x1,y1,x2,y2,x3,y3,x4,y4", "30,20,110,30,90,70,10,60"),
        ("x0,y0,x1,y1,x2,y2,x3,y3", "30,20,110,30,90,70,10,60"),
        ("tl_x,tl_y,tr_x,tr_y,br_x,br_y,bl_x,bl_y", "30,20,110,30,90,70,10,60"),
        ("p1_x,p1_y,p2_x,p2_y,p3_x,p3_y,p4_x,p4_y", "30,20,110,30,90,70,10,60"),
        ("centroid_x,centroid_y,width,height", "60,45,100,50"),
        ("x (0-1),y (0-1),w (0-1),h (0-1)", "0.05,0.2,0.5,0.5"),
        ("x,y,w,h,unit,orientation,world_x,world_y", "10,20,100,50,px,1,480,3"),
        ("x1,y1,x2,y2,x3,y3", "10,20,110,70,,"),
        ("x1,y1,x2,y2,w,h,cx,cy", "10,20,110,70,100,50,60,45"),
        ("x1,y1,x2,y2,angle,notes", "10,20,110,70,0,seen twice"),
    ],
)
def test_the_header_says_what_the_numbers_are(tmp_path, header, cells):
    assert listed(read(tmp_path, f"image,label,{header}\na.jpg,car,{cells}\n")) == SCENE[:1]


@pytest.mark.parametrize(
    ("text", "cause", "columns"),
    [
        ("class,species,x1,y1,x2,y2\nvehicle,car,10,20,110,70", "class, species", "label=species"),
        ("label,new_label,x1,y1,x2,y2\nbus,car,10,20,110,70", "new_label", "label=new_label"),
        ("class,animal,x1,y1,x2,y2\nAves,car,10,20,110,70", "class, animal", "label=animal"),
        ("name,species_code,x1,y1,x2,y2\nBob,car,10,20,110,70", "name, sp", "label=species_code"),
        ("type,Art,x1,y1,x2,y2\nRectangle,car,10,20,110,70", "label=Art", "label=Art"),
        ("label,width,height,x,y,bw,bh\ncar,200,100,10,20,100,50", "the picture's", "w=bw,h=bh"),
        ("label,width,height,x,y,B,L\ncar,200,100,10,20,100,50", "its picture's", "w=B,h=L"),
        ("label,cx,cy,w,h,orientation\ncar,60,45,50,100,90", "the angle", "angle=orientation"),
        ("Art,x1,y1,x2,y2\ncar,10,20,110,70", "whether Art holds the label", "label=Art"),
        ("label,x,y,w,h\ncar,.3,.45,.5,.5", "centre, as in YOLO", "cx=x,cy=y"),
        ("label,x,y,w,h,cx,cy\ncar,10,20,100,50,9,9", "one box by", {"x1": "x", "y1": "y"}),
        ("label,x1,y1,x2,y2,x3\ncar,10,20,110,70,5", "pair up", "x1=x1,y1=y1,x2=x2,y2=y2"),
        ("label,a,b,c,d\ncar,10,20,100,50", "needs the columns", "x1=a, y1=b, w=c, h=d"),
        ('label,bbox\ncar,"[10, 20, 100, 50]"', "xywh=bbox or xyxy=bbox", "xywh=bbox"),
        ("label,cx,cy,w,h,theta\ncar,60,45,50,100,90", "holds the angle", "angle=theta"),
        ("label,cx,cy,w,h,heading\ncar,60,45,50,100,90", "holds the angle", "angle=heading"),
        ("label,x1,y1,x2,y2,rot\ncar,10,20,110,70,3", "holds the angle", "angle="),
        ("label,x1,y1,x2,y2,conf,prob\ncar,10,20,110,70,.5,.6", "conf, prob", "score=prob"),
    ],
)
def test_a_doubt_is_named_and_the_option_settles_it(tmp_path, text, cause, columns):
    text = "image," + text.replace("\n", "\na.jpg,")
    with pytest.raises(InputError, match=f"t.csv.*{cause}.*-columns"):
        read(tmp_path, text)
    assert listed(read(tmp_path, text, columns=columns)) == SCENE[:1]


@pytest.mark.parametrize(
    ("header", "rows", "cause"),
    [
        ("label,x1,y1,x2,y2,deleted", ["car,1,1,9,9,0", "car,1,1,9,9,1"], "holds the ignore"),
        ("label,x1,y1,x2,y2,md_score", ["car,1,1,9,9,.1", "car,1,1,9,9,.9"], "holds the score"),
        ("label,x1,y1,x2,y2,flag", ["car,1,1,9,9,0", "car,1,1,9,9,1"], "holds the ignore"),
        ("label,x1,y1,x2,y2,status", ["car,1,1,9,9,ok", "car,1,1,9,9,Rejected"], "the ignore"),
        ("label,x1,y1,x2,y2,pred_conf", ["car,1,1,9,9,.1", "car,1,1,9,9,.9"], "holds the score"),
        ("label,x,y,w,h,units", ["car,5,5,9,9,percent"], "units says what"),
        ("label,x,y,w,h,bbox_format", ["car,5,5,9,9,cxcywh"], "bbox_format says what"),
        ("label,x (mm),y (mm),w,h", ["car,1,1,9,9"], "needs the columns"),
        ("label,x (%),y (%),w (px),h (px)", ["car,1,1,9,9"], "different units"),
        ("label,x1,y1,x2,y2", ["car,1,1,,9"], "line 2: x2 is missing"),
        ("label,x1,y1,x2,y2", ["NA,1,1,9,9"], "line 2 has no label"),
        ("label,x1,y1,x2,y2", ["car,1,1,9,9", "car,1,5,1,9,9"], "line 3"),
        ("label,x,y,w,h", ["car,180,80,40,40", "car,170,90,60,20"], "none if they are the centre"),
        ("label,x1,y1,x2,y2", 5 * ["car,150,80,400,200"], "5 of 5 boxes lie mostly outside"),
    ],
)
def test_what_could_change_the_result_is_not_dropped(tmp_path, header, rows, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "\n".join([f"image,{header}", *(f"a.jpg,{row}" for row in rows)]))


def test_one_line_says_how_a_table_was_read(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    text = "File,object,class_id,Species,p_det,x1,y1,x2,y2\na.jpg,1,7,fox,0.9,10,20,110,70"
    assert read(tmp_path, text, columns="score=p_det").boxes["score"].tolist() == [0.9]
    assert caplog.messages == [
        f"Read {tmp_path}/t.csv as csv (image=File, label=Species, score=p_det; points from x1, "
        "y1, x2, y2): 1 boxes (fox 1; 1 scored) on 1 pictures, 0 of them empty."
    ]


def test_a_row_with_a_class_and_no_box_is_not_an_empty_picture(tmp_path):
    write(tmp_path, dict.fromkeys(["b.jpg", "c.jpg"]))
    rows = "a.jpg,car,10,20,110,70\na.jpg,fox,,,,\nb.jpg,fox,NA,NA,NA,NA\nc.jpg,Empty,,,,"
    found = read(tmp_path, f"image,label,x1,y1,x2,y2\n{rows}")
    assert [picture.name for picture in found.pictures] == ["a.jpg", "c.jpg"]
    assert listed(found.where(found.boxes["crowd"])) == [("a", "fox", 0, 0, 200, 100)]


def test_a_folder_column_tells_namesakes_apart(tmp_path):
    write(tmp_path, dict.fromkeys(["north/1.jpg", "south/1.jpg"]))
    found = read(tmp_path, "File,RelativePath,label,x1,y1,x2,y2,seq_id\n1.jpg,south,car,1,1,9,9,s4")
    assert found.take([0]).bursts == {f"{tmp_path}/south/1.jpg": "s4"}


@pytest.mark.parametrize(
    ("text", "frame", "corners"),
    [
        ("frame,id,top,left,width,height\n3,1,21,11,100,50", 2, [10, 20, 110, 70]),
        ("# frame id cx cy w h\n3 1 61 46 100 50", 2, [10, 20, 110, 70]),
        ("frame,id,x,y,w,h,conf,wx,wy,wz\n3,1,1,1,9,9,1,-1,-1,-1", 2, [0, 0, 9, 9]),
        ("h,w,y,x,id,frame\n50,100,20,10,1,0", 0, [10, 20, 110, 70]),
        ("frame (from 1),x1,y1,x2,y2\n3,10,20,110,70", 2, [10, 20, 110, 70]),
        (
            "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n3,1,1,1,9,9,1,-1,-1,-1",
            2,
            [0, 0, 9, 9],
        ),
    ],
)
def test_a_trackers_header_counts(tmp_path, text, frame, corners):
    found = read_boxes(write(tmp_path, {"gt.txt": text}), need_images=False)
    assert [picture.frame for picture in found.pictures] == [frame]
    assert list(listed(found)[0][2:]) == corners
    assert found.nameless and found.boxes["score"].isna().all()


@pytest.mark.parametrize("place", range(6))
@pytest.mark.parametrize("frame", [0, 3])
def test_a_column_of_ids_moves_no_box(tmp_path, place, frame):
    header, cells = ["frame", "x", "y", "w", "h"], [str(frame), "10", "20", "100", "50"]
    header.insert(place, "id")
    cells.insert(place, "7")
    file = write(tmp_path, {"t.csv": f"{','.join(header)}\n{','.join(cells)}"}) / "t.csv"
    if frame:
        with pytest.raises(InputError, match=r"mot \(from 1\) or csv \(from 0\)"):
            read_boxes(file, need_images=False)
        found = read_boxes(file, need_images=False, format="mot")
        assert listed(found) == [("t_000002", "person", 9, 19, 109, 69)]
    found = read_boxes(file, need_images=False, format="csv" if frame else None)
    assert listed(found) == [(f"t_{frame:06}", "object", 10, 20, 110, 70)]


@pytest.mark.parametrize(
    ("more", "cells"),
    [("flag", "1"), ("conf,class,visibility", "1,1,1"), ("conf,a,b,c", "1,-1,-1,-1")],
)
def test_mots_own_fields_show_that_frames_count_from_1(tmp_path, more, cells):
    text = f"frame,id,left,top,w,h,{more}\n3,1,11,21,100,50,{cells}"
    assert listed(read(tmp_path, text, need_images=False)) == [
        ("t_000002", "person", 10, 20, 110, 70)
    ]


def test_a_frame_0_in_another_split_counts(tmp_path):
    text = "frame,id,x,y,w,h,split\n0,1,10,20,100,50,train\n3,1,10,20,100,50,val"
    found = read(tmp_path, text, need_images=False, split="val")
    assert listed(found) == [("t_000003", "object", 10, 20, 110, 70)]


def test_a_column_of_clips_moves_no_box(tmp_path):
    text = "frame,id,x,y,w,h,video\n3,1,11,21,100,50,v.mp4"
    with pytest.raises(InputError, match="may count from 1"):
        read(tmp_path, text, need_images=False)
    found = read(tmp_path, text, need_images=False, format="mot")
    assert listed(found) == [("v_000002", "person", 10, 20, 110, 70)]


@pytest.mark.parametrize(
    "header", ["frame,id,x,y,w,h,not_ignored", "<frame>, <id>, <x>, <y>, <w>, <h>, <conf>", None]
)
def test_mots_flag_counts_under_any_name(tmp_path, header):
    text = f"{header or 'frame,id,x,y,w,h,active'}\n1,1,1,1,9,9,1\n1,2,1,1,9,9,0"
    file = write(tmp_path, {"gt.txt": text}) / "gt.txt"
    if not header:
        with pytest.raises(InputError, match="flag=active"):
            read_boxes(file, need_images=False)
    found = read_boxes(file, need_images=False, columns=None if header else "flag=active")
    assert found.boxes["ignore"].tolist() == [False, True]


def test_a_very_wide_table_is_read(tmp_path):
    others = ",".join(f"f{n}" for n in range(24_000))
    rows = 2_000 * "a.jpg,car,10,20,110,70\n"
    assert len(read(tmp_path, f"image,label,x1,y1,x2,y2,{others}\n{rows}").boxes) == 2_000


GEOMETRIES = {
    ("x1", "y1", "x2", "y2"): lambda a, b, c, d: (a, b, c, d),
    ("xmin", "ymin", "xmax", "ymax"): lambda a, b, c, d: (a, b, c, d),
    ("x", "y", "width", "height"): lambda a, b, c, d: (a, b, c - a, d - b),
    ("cx", "cy", "w", "h"): lambda a, b, c, d: ((a + c) / 2, (b + d) / 2, c - a, d - b),
}
EXTRAS = """
    id name object type class category species label_id notes source file video frame width height
    w h x y z x0 y0 x3 y3 left top right bottom cx cy bbox_x bbox_y bbox_w bbox_h area angle conf
    probability quality date camera
"""


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return write(tmp_path_factory.mktemp("scene"), dict.fromkeys(["a.jpg", "b.jpg"]))


@settings(max_examples=150)
@given(st.sampled_from(list(GEOMETRIES)), st.integers(0, 999), st.integers(0, 6))
def test_shuffled_or_added_columns_never_give_another_result(scene, sides, seed, count):
    rng = random.Random(seed)
    table = {
        "image": [f"{row[0]}.jpg" for row in SCENE],
        "label": [row[1] for row in SCENE],
        "score": [0.9, 0.5, 0.25],
    }
    table |= zip(
        sides, zip(*(GEOMETRIES[sides](*row[2:]) for row in SCENE), strict=True), strict=True
    )
    for name in rng.sample(EXTRAS.split(), count):
        pool = rng.choice([range(300), [0.1, 0.5, 0.7], ["red", "blue", ""], [1]])
        table.setdefault(name, rng.choices(pool, k=len(SCENE)))
    names = rng.sample(list(table), len(table))
    rows = [names, *zip(*(table[name] for name in names), strict=True)]
    (scene / "t.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    try:
        found = read_boxes(scene / "t.csv")
    except InputError as error:
        assert count and "t.csv" in str(error)
    else:
        assert (listed(found), found.boxes["score"].tolist()) == (SCENE, table["score"])


def test_percentages_are_not_taken_for_pixels(tmp_path):
    Image.new("RGB", (400, 200)).save(tmp_path / "a.jpg")
    rows = "".join(f"a.jpg,car,{x},10.5,20,30\n" for x in (0, 30, 60))
    (file := tmp_path / "boxes.csv").write_text(f"image,label,x,y,w,h\n{rows}")
    with pytest.raises(InputError, match="may be percentages"):
        read_boxes(file)
    for unit, right in [("%", 320), ("px", 80)]:
        file.write_text(f"image,label,{','.join(f'{c} ({unit})' for c in 'xywh')}\n{rows}")
        assert read_boxes(file).boxes["x2"].max() == pytest.approx(right)
