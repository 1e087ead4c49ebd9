import io
import os
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkt.core.errors import InputError
from dkt.io.image_sets import read_image_set
from dkt.io.images import read_image
from dkt.io.labels import categories, without_marks
from dkt.io.namesakes import match_paths
from tests.io.photos import make_classes, save

CLEAN = {f"{name}/{i}.png": name for name in ("diagonal", "level", "upright") for i in (0, 1)}


def labelled(images):
    names = [*images.classes, None]
    return dict(zip(images.rows.names, np.array(names)[images.rows.labels], strict=True))


def pack(archive, folder, inside="."):
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w") as tar:
        tar.add(folder, inside)
    return archive


@pytest.fixture
def root(tmp_path):
    return make_classes(tmp_path / "train", 2)


def test_a_folder_a_class(root):
    assert labelled(read_image_set(root)) == CLEAN
    assert labelled(read_image_set(f"{root}/")) == CLEAN
    assert labelled(read_image_set(f"file://{root}")) == CLEAN


def test_empty_classes_and_loose_images_are_reported(root, caplog):
    (root / "empty").mkdir()
    save(root / "loose.png")
    assert labelled(read_image_set(root)) == CLEAN | {"loose.png": None}
    assert "no images: empty" in caplog.text
    assert "1 images are in no class's folder" in caplog.text


def test_names_that_are_not_text(tmp_path):
    save(tmp_path / os.fsdecode(b"caf\xe9/\xff.png"))
    images = read_image_set(tmp_path)
    assert labelled(images) == {r"caf\udce9/\udcff.png": r"caf\udce9"}
    assert read_image(images.refs[0]).shape == (28, 28, 3)


def test_tiny_imagenet_as_distributed(tmp_path):
    for name in ("train/n1/images/a", "train/n2/images/b", "val/images/v_0", "test/images/t_0"):
        save(tmp_path / f"{name}.JPEG")
    (tmp_path / "train/n1/n1_boxes.txt").write_text("a.JPEG\t0\t0\t9\t9\n")
    (tmp_path / "val/val_annotations.txt").write_text("v_0.JPEG\tn2\t0\t32\t44\t62\n")
    assert read_image_set(tmp_path, split="train").classes == ("n1", "n2")
    val = read_image_set(tmp_path, split="Val")
    assert (labelled(val), val.rows.groups) == ({"images/v_0.JPEG": "n2"}, None)
    assert labelled(read_image_set(tmp_path / "test")) == {"images/t_0.JPEG": None}
    with pytest.raises(InputError, match=r"holds splits \(test, train, val\)"):
        read_image_set(tmp_path)


def test_tar_files_are_read_in_place(root, tmp_path):
    for folder in root.iterdir():
        pack(tmp_path / "tars" / f"{folder.name}.tar", folder)
    nested = pack(tmp_path / "all.tar", tmp_path / "tars")
    for source in (tmp_path / "tars", nested, pack(tmp_path / "one.tar", root, "train")):
        images = read_image_set(source)
        assert labelled(images) == CLEAN
        for name, ref in zip(images.rows.names, images.refs, strict=True):
            assert np.array_equal(read_image(ref), read_image(root / name))


def test_a_cut_tar_file_is_named(root, tmp_path):
    archive = pack(tmp_path / "tars" / "level.tar", root / "level")
    archive.write_bytes(archive.read_bytes()[:4000])
    with pytest.raises(InputError, match=r"level\.tar is not a whole"):
        read_image_set(tmp_path / "tars")


def test_ilsvrc_validation_folder(tmp_path, data):
    for number in (2, 1, 3):
        save(tmp_path / "val" / f"ILSVRC2010_val_{number:08d}.JPEG")
    truth, meta = tmp_path / "truth.txt", data / "ilsvrc2010" / "meta.mat"
    truth.write_text("1\n1000\n1\n")
    named = labelled(read_image_set(tmp_path / "val", labels=truth, meta=meta))
    assert named["ILSVRC2010_val_00000001.JPEG"] == named["ILSVRC2010_val_00000003.JPEG"]
    assert named["ILSVRC2010_val_00000001.JPEG"] == "n07711080"
    shutil.copy(meta, tmp_path)
    assert labelled(read_image_set(tmp_path / "val", labels=truth)) == named
    truth.write_text("1\n2\n")
    with pytest.raises(InputError, match=r"has 2 labels, but .* has 3 images"):
        read_image_set(tmp_path / "val", labels=truth)


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("path,label\n", "{path},{label}\n"),
        ("", "{path},{label}\n"),
        ("", "{path} {label}\n"),
        ("Our photos\n\nSpecies;File Name\n", "{label};./{path}\r\n\r\n"),
        ("PATH\tCLASS\n", "{windows}\t {label}\n{windows}\t{label}\n"),
    ],
)
def test_tables_as_people_save_them(root, head, line):
    lines = [line.format(path=p, windows=p.replace("/", "\\"), label=c) for p, c in CLEAN.items()]
    (root / "list.csv").write_text(head + "".join(reversed(lines)))
    images = read_image_set(root / "list.csv")
    assert labelled(images) == CLEAN
    assert images.refs[0] == str(root / "diagonal/0.png")
    assert labelled(read_image_set(root, labels=root / "list.csv")) == CLEAN


def test_groups_and_splits(root):
    table = pd.DataFrame({"path": list(CLEAN), "label": list(CLEAN.values())})
    table = table.assign(camera=["a", "A1", "b", "", "b", "a"], split=["train"] * 5 + ["Test"])
    table.to_csv(root / "list.csv", index=False)
    expected = ["a", "A1", "b", "level/1.png", "b"]
    images = read_image_set(root / "list.csv", groups="Camera", split="train")
    assert images.rows.groups.tolist() == expected
    assert read_image_set(root, groups=root / "list.csv").rows.groups.tolist() == [*expected, "a"]
    with pytest.raises(InputError, match=r"no split 'val'. It has: Test, train"):
        read_image_set(root / "list.csv", split="val")
    with pytest.raises(InputError, match="no column named site"):
        read_image_set(root / "list.csv", groups="site")


def test_one_label_a_line(root, tmp_path):
    (tmp_path / "labels.txt").write_text("Class\nred kite\n\nbarn owl\n")
    images = read_image_set(root / "level", labels=tmp_path / "labels.txt")
    assert labelled(images) == {"0.png": "red kite", "1.png": "barn owl"}


def test_labels_find_images_by_their_bare_names(tmp_path, caplog):
    for name in ("x/A.JPG", "x/b.png", "x/c.png"):
        save(tmp_path / name)
    (tmp_path / "labels.csv").write_text("id,label\na,1.0\nb,1\nd,2\n")
    images = read_image_set(tmp_path, labels=tmp_path / "labels.csv")
    assert labelled(images) == {"x/A.JPG": "1", "x/b.png": "1"}
    assert "no image is called d" in caplog.text
    assert "(not in labels.csv): x/c.png" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nlevel/0.png,a\nlevel/0.png,b\n", "line 3: level/0.png already has another"),
        ("path,label\nelsewhere/0.png,a\n", "images that do not exist"),
        ("path,label\n", "holds no images"),
    ],
)
def test_faulty_tables(root, text, message):
    (root / "list.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_image_set(root / "list.csv")


@pytest.mark.parametrize(
    ("paths", "meant"),
    [
        (["cam1/1.png", "cam1/2.png"], [None, "cam1/2.png"]),
        (["cam3/1.png", "cam1/2.png"], [None, "cam1/2.png"]),
        (["cam1/1.png"], [None]),
        (["D:\\old\\cam3\\1.png", "D:\\old\\cam1\\2.png"], [None, "cam1/2.png"]),
        (["photos/CAM2/1.PNG", "../photos/cam1/2.png"], ["cam2/1.png", "cam1/2.png"]),
        (["raw/1.png", "raw/2.png"], ["cam2/1.png", "cam1/2.png"]),
        (["a/1.png", "b/1.png"], [None, None]),
        (["1", "2.png", "3.png", "1.jpg"], ["cam2/1.png", "cam1/2.png", None, None]),
        (["1.jpg", "2.jpg"], ["cam2/1.png", "cam1/2.png"]),
        (["café.png"], [os.fsdecode(b"caf\xe9.png")]),
    ],
)
def test_a_path_never_means_a_namesake(paths, meant):
    names = ["cam1/2.png", "cam1/3.png", "cam2/1.png", "cam2/3.png", os.fsdecode(b"caf\xe9.png")]
    assert match_paths(paths, names, "/data/photos") == meant


def test_a_name_that_fits_several_images_is_refused(root, tmp_path):
    save(root / "level/only.png")
    (tmp_path / "labels.csv").write_text("file,label\nonly.png,a\n0.png,b\n")
    with pytest.raises(InputError, match=r"several images are called 0\.png"):
        read_image_set(root, labels=tmp_path / "labels.csv")


def test_an_image_in_two_groups_is_refused(root, tmp_path):
    (tmp_path / "groups.csv").write_text("path,group\nlevel/0.png,a\nlevel/0.png,b\n")
    with pytest.raises(InputError, match=r"line 3: level/0\.png already has another group"):
        read_image_set(root, groups=tmp_path / "groups.csv")


def shard(path, files):
    with tarfile.open(path, "w") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))


def test_shards_are_labelled_by_their_samples(tmp_path):
    shard(tmp_path / "train-000000.tar", {"a.jpg": "", "a.seg.png": "", "a.cls": "3\n"})
    shard(tmp_path / "train-000001.tar", {"b.jpg": "", "b.json": '{"label": 4}', "c.jpg": ""})
    wanted = {"train-000000/a.jpg": "3", "train-000001/b.jpg": "4", "train-000001/c.jpg": None}
    assert labelled(read_image_set(tmp_path)) == wanted
    shard(tmp_path / "val-000000.tar", {"d.jpg": "", "d.json": '{"kind": "fox"}'})
    assert labelled(read_image_set(tmp_path, split="train")) == wanted
    assert read_image_set(tmp_path, split="val", label_column="kind").classes == ("fox",)
    with pytest.raises(InputError, match=r"holds splits \(train, val\)"):
        read_image_set(tmp_path)


@pytest.mark.parametrize(("name", "classes"), [("x-000000", ()), ("00007", ("00007",))])
def test_a_shard_is_no_class_but_a_class_may_be_a_number(tmp_path, name, classes):
    shard(tmp_path / f"{name}.tar", {"a.jpg": ""})
    assert read_image_set(tmp_path).classes == classes


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ([0, 1, 2, -1], ["0", "1", "2", ""]),
        ([0, 1, 2, -1, -999, -100], ["0", "1", "2", "", "", ""]),
        ([-9, -3, 3], ["-9", "-3", "3"]),
        (["fox", ".", "#NUM!", "UNID", "n.d."], ["fox", *[""] * 4]),
        ([-1.0, 1.0], ["-1", "1"]),
        ([-2, -1, 0], ["-2", "-1", "0"]),
        (["fox", "#N/A", "?", "NA", "Unknown", "-1", None], ["fox", *[""] * 6]),
        (list("abcdefghij?-"), list("abcdefghij?-")),
    ],
)
def test_marks_for_no_label_are_no_classes(labels, kept):
    assert without_marks(labels, "here").tolist() == kept


def test_spellings_of_one_class_are_joined():
    codes, names = categories(["Café.", "café", "cafe\u0301 ", None, 3.0, "3", " ", "a", "A"])
    assert names == ("3", "A", "a", "café")
    assert codes.tolist() == [3, 3, 3, -1, 0, 0, -1, 2, 1]


@given(st.lists(st.text("aAb .0", max_size=3)), st.randoms())
def test_classes_do_not_depend_on_the_order_of_rows(labels, random):
    order = random.sample(range(len(labels)), len(labels))
    codes, names = categories(labels)
    shuffled_codes, shuffled_names = categories([labels[i] for i in order])
    assert (shuffled_names, shuffled_codes.tolist()) == (names, codes[order].tolist())


def test_a_table_finds_names_with_odd_spaces_and_accents(tmp_path):
    names = ["two  spaces/ a.png", "at 9\N{NARROW NO-BREAK SPACE}AM.png", "e\u0301.png"]
    for name in names:
        save(tmp_path / name, np.zeros((4, 4, 3), np.uint8))
    pd.DataFrame({"path": names, "label": "fox"}).to_csv(tmp_path / "set.csv", index=False)
    assert set(read_image_set(tmp_path / "set.csv").refs) == {f"{tmp_path}/{n}" for n in names}
