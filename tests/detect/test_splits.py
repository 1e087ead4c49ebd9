import shutil
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image

from dkt.core.errors import InputError
from dkt.detect.apprenticeship import Apprenticeship
from dkt.detect.options import DetectOptions
from dkt.detect.splits import (
    GAP,
    apart_from,
    assign_folds,
    hold_out,
    hold_out_pool,
    read_groups,
    split_off,
    split_study,
)
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture, decode, list_pictures
from dkt.learning.relatives import SplitRecord
from tests.detect.signs import box_set, photos, signs_in, write_clip
from tests.photos import ALTERATIONS, exif, scene, with_animal


def labelled(pictures):
    return box_set(pictures, [(n, 0, 0, 9, 9, np.nan) for n in range(len(pictures))])


def saved(folder, images, times=None):
    folder.mkdir()
    for n, image in enumerate(images):
        time = times and datetime(2024, 5, 1) + timedelta(seconds=times[n])
        image.save(folder / f"{n:03}.jpg", quality=90, exif=exif(time) if time else b"")
    return list_pictures(folder)


def number(picture):
    return int(picture.stem)


@pytest.fixture
def record():
    return SplitRecord()


@pytest.fixture
def split(tmp_path, record):
    def split(pool, test=None, labels=(), groups=None):
        labels = labels if isinstance(labels, BoxSet) else labelled(labels)
        given = labels, pool, test and labelled(test), ["sign"], groups or {}, 0
        return split_study(*given, tmp_path / "work", record)

    return split


@pytest.fixture
def pool(tmp_path):
    return saved(tmp_path / "pool", map(scene, range(900, 902)))


def frames(clips, count):
    return [Picture(f"/{c}.mp4", n, f"{c}.mp4") for c in range(clips) for n in range(count)]


@pytest.mark.parametrize("seed", range(3))
def test_each_fold_gets_its_share_of_a_rare_class(seed):
    boxes = box_set(photos(*map(str, range(50))), [(n, 0, 0, 1, 1, np.nan) for n in range(5)])
    folds = assign_folds(boxes, 5, {}, seed)
    assert sorted(folds[:5]) == [0, 1, 2, 3, 4]
    assert np.bincount(folds).tolist() == [10] * 5


def test_a_lone_clip_gives_its_end_and_one_of_many_stays_whole():
    held = hold_out(box_set(frames(1, 20), []), {}, 0)
    assert np.flatnonzero(held).tolist() == [16, 17, 18, 19]
    held = hold_out(box_set(frames(5, 20), []), {}, 0)
    assert sorted(held.reshape(5, 20).sum(axis=1)) == [0, 0, 0, 0, 20]


@pytest.mark.parametrize(("step", "gap"), [(1, 12), (5, 2), (20, 0)])
def test_the_stretches_of_a_cut_clip_do_not_touch(step, gap):
    boxes = box_set(frames(1, 300 * step)[::step], [])
    folds = assign_folds(boxes, 3, {}, 0).tolist()
    assert folds == [0] * (100 - gap) + [GAP] * gap + [1] * (100 - gap) + [GAP] * gap + [2] * 100
    rest, held = split_off(boxes, {}, 0, parts=10)
    assert np.flatnonzero(rest).tolist() == [*range(270 - gap)]
    assert np.flatnonzero(held).tolist() == [*range(270, 300)]


def test_gaps_spare_most_of_a_short_clip_and_all_of_a_whole_one():
    assert assign_folds(box_set(frames(1, 8), []), 2, {}, 0).tolist() == [0, 0, 0, GAP, 1, 1, 1, 1]
    assert GAP not in assign_folds(box_set(frames(5, 20), []), 5, {}, 0)
    rest, held = split_off(box_set(photos("a.jpg"), []), {}, 0)
    assert (rest.tolist(), held.tolist()) == ([True], [False])


def test_groups_of_files_and_folders_stay_together(tmp_path):
    (tmp_path / "groups.csv").write_text("File;Camera\nNorth/;a\nsouth\\1.JPG;A\n2;b\n3.jpg;b\n")
    pictures = photos("north/8.jpg", "north/9.jpg", "south/1.jpg", "south/2.jpg", "south/3.jpg")
    folds = assign_folds(box_set(pictures, []), 5, read_groups(tmp_path / "groups.csv"), 0)
    assert folds[0] == folds[1] == folds[2] != folds[3] == folds[4]
    with pytest.raises(InputError, match="lists none"):
        assign_folds(box_set(photos("x.jpg"), []), 5, read_groups(tmp_path / "groups.csv"), 0)


def test_one_picture_cannot_be_split():
    with pytest.raises(InputError, match="Nothing can be held out"):
        hold_out(box_set(photos("a.jpg"), []), {}, 0)


def test_numbered_photos_in_img1_are_a_clip():
    pictures = photos(*(f"img1/{number:06}.jpg" for number in range(1, 21)))
    for held in hold_out(box_set(pictures, []), {}, 0), hold_out_pool(pictures, {}):
        assert np.flatnonzero(held).tolist() == [16, 17, 18, 19]


@pytest.mark.parametrize(("pool", "unit"), [(photos(*map(str, range(201))), 1), (frames(21, 5), 5)])
def test_a_pool_that_grows_keeps_its_split(pool, unit):
    before, after = ({*np.flatnonzero(hold_out_pool(part, {}))} for part in (pool[:-unit], pool))
    assert len(before) == (len(pool) - unit) / 5
    assert len(before ^ after) <= 2 * unit


def test_altered_copies_of_test_photos_are_left_out(tmp_path, split, record):
    count = len(ALTERATIONS)
    test = saved(tmp_path / "test", map(scene, range(count)))
    copies = saved(tmp_path / "copies", (f(scene(n)) for n, f in enumerate(ALTERATIONS.values())))
    others = saved(tmp_path / "others", map(scene, range(50, 54)))
    found = split(others[:2] + copies, test, others[2:] + copies[:3])
    assert (found.pool, list(found.labelled.pictures)) == (others[:2], others[2:])
    assert record.sentences == [
        "Left out 3 of the labelled pictures, each a copy of a test picture.",
        f"Left out {count} of the pool's pictures, each a copy of a test picture.",
    ]


def test_resized_and_recompressed_copies_of_real_photos_are_left_out(data, tmp_path, split):
    test = list_pictures(data / "voc2007/test/JPEGImages")[:20]
    others = list_pictures(data / "voc2007/pool")[:20]
    images = (Image.open(picture.source) for picture in test)
    copies = saved(tmp_path / "copies", (image.resize((300, 300)) for image in images))
    assert split(others + copies, test).pool == others


def test_other_moments_of_a_fixed_camera_are_no_copies(data, tmp_path, split):
    frames = list_pictures(data / "pets2009/video.avi", slice(0, 20, 5))
    ((_, rgb, _),) = decode(frames[1:2])
    Image.fromarray(rgb).save(tmp_path / "still.jpg")
    kept = split(frames, list_pictures(tmp_path / "still.jpg")).pool
    assert [picture.frame for picture in kept] == [0, 10, 15]


def test_frames_within_the_test_range_are_left_out_of_a_copied_clip_too(tmp_path, split, record):
    clip = write_clip(tmp_path / "clip.mp4", 12)
    copy = list_pictures(shutil.copy(clip, tmp_path / "copy.mp4"), slice(0, 12, 2))
    found = split(copy, list_pictures(clip, slice(5, 10, 4)), copy)
    assert [picture.frame for picture in found.pool] == [0, 2, 4, 10]
    assert list(found.labelled.pictures) == found.pool


@pytest.mark.parametrize(("moving", "kept"), [(True, [0, 1, 2]), (False, [*range(6)])])
def test_another_encoding_of_the_test_clip_counts_unless_all_is_still(
    tmp_path, split, moving, kept
):
    test = list_pictures(write_clip(tmp_path / "a.mp4", 6, moving=moving), slice(3, 6))
    pool = list_pictures(write_clip(tmp_path / "b.mkv", 6, moving=moving))
    assert [picture.frame for picture in split(pool, test).pool] == kept


def test_sets_that_are_the_test_set_are_refused(tmp_path, split, pool):
    test = signs_in(tmp_path / "signs", 2, 0).pictures
    copies = signs_in(tmp_path / "copies", 2, 0).pictures
    with pytest.raises(InputError, match="Each of the pool's pictures is a copy of a test"):
        split(copies, test)
    with pytest.raises(InputError, match=r"Every labelled sign is on .* a copy"):
        split(pool, test, copies)


def test_photos_within_the_test_range_of_a_sequence_are_left_out(tmp_path, split):
    signs_in(tmp_path / "img1", 6, 0)
    pool = list_pictures(tmp_path / "img1")
    assert split(pool, [pool[2], pool[5]]).pool == pool[:2]


def test_the_pool_loses_the_groups_of_the_test_pictures(tmp_path, split):
    north, south = (saved(tmp_path / s, [scene(n), scene(n + 5)]) for n, s in enumerate("ns"))
    assert split([north[0], south[0]], south[1:], groups={"n": "a", "s": "b"}).pool == north[:1]


def test_without_relatives_the_names_decide(tmp_path, split, pool, record):
    pictures = saved(tmp_path / "photos", map(scene, range(20)))
    by_name = np.flatnonzero(hold_out(labelled(pictures), {}, 0)).tolist()
    assert [*map(number, split(pool, labels=pictures).test.pictures)] == by_name
    by_name = np.flatnonzero(hold_out_pool(pictures, {})).tolist()
    assert [*map(number, split(pictures).test.pictures)] == by_name
    assert record == SplitRecord()


@pytest.mark.parametrize("known_by", ["look", "time", "labels"])
def test_bursts_stay_whole_in_the_test_part_and_in_folds(tmp_path, split, pool, record, known_by):
    images = (
        with_animal(scene(n % 10 if known_by == "look" else n), 47 * n % 130, 9) for n in range(30)
    )
    times = [3600 * (n % 10) + n // 10 for n in range(30)] if known_by == "time" else None
    labels = labelled(saved(tmp_path / "photos", images, times))
    if known_by == "labels":
        bursts = {p.source: str(number(p) % 10) for p in labels.pictures}
        labels = BoxSet(labels.pictures, labels.boxes, labels.declared, bursts=bursts)
    tested = [number(p) % 10 for p in split(pool, labels=labels).test.pictures]
    assert (len(tested), len(set(tested)), record.related) == (6, 2, 30)
    method = Apprenticeship({"sign": labels}, DetectOptions(), tmp_path / "work")
    folds = method._folds(labels, 5).reshape(3, 10)
    assert (folds == folds[0]).all()
    assert np.bincount(folds[0]).tolist() == [2] * 5


def test_the_pool_loses_the_rest_of_a_held_out_burst(tmp_path, split):
    times = [3600 * (n // 2) + n % 2 for n in range(20)]
    pictures = saved(tmp_path / "photos", map(scene, range(20)), times)
    found = split(pictures[1::2], labels=pictures[::2])
    lost = set(pictures[1::2]) - set(found.pool)
    assert {number(p) - 1 for p in lost} == {*map(number, found.test.pictures)}


@pytest.mark.parametrize("has_labels", [True, False])
def test_numbered_frames_give_stretches_with_a_gap(tmp_path, split, pool, record, has_labels):
    pictures = saved(tmp_path / "f", (with_animal(scene(0), 2 * n, 40) for n in range(60)))
    found = split(pool, labels=pictures) if has_labels else split(pictures)
    test = np.array([*map(number, found.test.pictures)])
    train = np.array([*map(number, found.labelled.pictures if has_labels else found.pool)])
    assert 6 <= len(test) <= 20 < len(train)
    assert np.abs(test[:, None] - train).min() > 1
    assert "stretches of footage" in record.sentences[1]


def test_a_clip_loses_the_frames_before_its_held_out_end(tmp_path, split):
    found = split(list_pictures(write_clip(tmp_path / "clip.mp4", 40)))
    assert (found.pool[-1].frame, found.test.pictures[0].frame) == (29, 32)


def test_a_picture_is_the_same_through_a_link(tmp_path):
    signs = signs_in(tmp_path / "photos", 3, seed=0)
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    rest = apart_from(signs, list_pictures(tmp_path / "link")[:2])
    assert [picture.name for picture in rest.pictures] == ["002.png"]
