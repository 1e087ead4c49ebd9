import itertools

import numpy as np
import pytest

from dkt.detect.neural.crops import chances, crop
from dkt.detect.neural.graph import Scale
from dkt.detect.neural.held_out import hold_out, judge
from dkt.detect.neural.tiles import Objects, Sizes, Tile, cut_tiles
from dkt.io.annotations.box_set import BoxSet, concatenate
from tests.detect.neural.cells import white_boxes
from tests.detect.pictures import write_signs


def tile_of(*classes, picture=0):
    boxes = np.tile(np.float32([0, 0, 9, 9]), (len(classes), 1))
    return Tile(picture, "", 0, 0, 1, Objects(boxes, np.array(classes, int), boxes[:, 2] > 0))


@pytest.mark.parametrize(
    ("size", "side", "zoom", "relative"),
    [
        ((800, 800), 64, 0.5, True),
        ((1600, 1600), 1000, 0.16, True),
        ((200, 200), 8, 2, True),
        ((3000, 2000), 40, 0.8, False),
    ],
)
def test_the_scale_follows_the_small_objects(tmp_path, size, side, zoom, relative):
    scale = Sizes.for_objects(white_boxes(tmp_path, size, [[0, 0, side, side]])).scale
    assert (scale.zoom(size[0] * size[1]), scale.relative) == (pytest.approx(zoom), relative)


def test_a_picture_is_not_tiled_if_that_would_split_its_large_objects(tmp_path):
    examples = white_boxes(tmp_path, (4000, 3000), [[0, 0, 80, 80]] * 5 + [[0, 0, 1500, 1000]] * 5)
    assert Sizes.for_objects(examples).scale == Scale(896, True)


def test_a_rare_class_of_small_objects_stays_in_reach(tmp_path):
    examples = white_boxes(tmp_path, (4000, 3000), [[0, 0, 20, 20]] + [[0, 0, 900, 900]] * 30)
    examples.boxes.loc[0, "label"] = "seal"
    assert Sizes.for_objects(examples).scale == Scale(0.8, False)


@pytest.mark.parametrize(
    ("size", "sides", "are_chips"),
    [
        ((512, 512), [20, 40, 90], True),
        ((400, 300), [30, 32, 36], True),
        ((400, 300), [20, 40, 90], False),
        ((512, 512), [200, 300, 400], False),
    ],
)
def test_chips_are_told_from_whole_photos(tmp_path, size, sides, are_chips):
    examples = white_boxes(tmp_path, size, [[0, 0, side, side] for side in sides])
    assert Sizes.for_objects(examples).scale.chip == pytest.approx(are_chips * size[0] * size[1])


@pytest.mark.parametrize(("side", "relative"), [(32, False), (256, True)])
def test_a_survey_beside_its_chips_is_not_shrunk_but_a_finer_photo_is(tmp_path, side, relative):
    (tmp_path / "large").mkdir()
    chips = white_boxes(tmp_path, (256, 256), [[0, 0, 32, 32]] * 9)
    large = white_boxes(tmp_path / "large", (2048, 2048), [[0, 0, side, side]] * 3)
    scale = Sizes.for_objects(concatenate([chips, large])).scale
    assert (scale.relative, side * scale.zoom(2048**2)) == (relative, 32)


@pytest.mark.parametrize("size", [(700, 500), (2600, 1500)])
def test_boxes_stay_on_their_pixels_through_tiles_and_crops(tmp_path, size):
    corners = itertools.product(range(30, size[0] - 90, 210), range(50, size[1] - 90, 190))
    examples = white_boxes(tmp_path, size, [[x, y, x + 50, y + 70] for x, y in corners])
    tiles = cut_tiles(examples, Sizes.for_objects(examples).scale, tmp_path / "work")
    assert (len(tiles) > 1) == (size[0] > 2000)
    assert sum(tile.objects.sure.sum() for tile in tiles) >= len(examples.boxes)
    rng = np.random.default_rng(0)
    for mosaic in [False, True] * 10:
        pixels, objects = crop(
            (tiles[n] for n in rng.integers(len(tiles), size=4)), 256, mosaic, rng
        )
        grey, inside = pixels.mean(axis=2), np.zeros((256, 256), bool)
        for box, is_sure in zip(objects.boxes.round().astype(int), objects.sure, strict=True):
            x1, y1, x2, y2 = box
            assert not is_sure or (grey[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1] > 130).all()
            inside[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
        assert np.mean((grey > 190) & ~inside) < 0.005  # slivers at an edge have no box


def test_rare_classes_are_drawn_more_and_empty_tiles_do_not_take_over():
    odds = chances([tile_of(1), *[tile_of(0)] * 79, *[tile_of()] * 920])
    assert odds[0] / odds[1] == pytest.approx(4)
    assert odds[80:].sum() == pytest.approx(0.3)


def test_a_tenth_is_held_out_but_never_of_few_pictures_or_a_rare_class(tmp_path):
    signs = write_signs(tmp_path, 40)
    tiles = [tile_of(0, picture=n) for n in range(40)]
    learnt, held = hold_out(tiles, signs, {}, 0, tmp_path / "work")
    assert len(held) == 4
    assert sorted(tile.picture for tile in learnt + held) == list(range(40))
    assert hold_out(tiles[:20], signs.take(range(20)), {}, 0, tmp_path / "work") == (tiles[:20], [])
    lone = BoxSet(signs.pictures, signs.boxes.assign(label=[f"class {n}" for n in range(40)]))
    assert not hold_out(tiles, lone, {}, 0, tmp_path / "work")[1]


def test_a_sample_of_held_out_tiles_keeps_the_share_of_empty_ones(tmp_path):
    tiles = [tile_of(*[0] * (k < 10), picture=n) for n in range(40) for k in range(210)]
    _, held = hold_out(tiles, write_signs(tmp_path, 40), {}, 0, tmp_path / "work")
    assert (len(held), len(set(map(id, held)))) == (840, 240)


def test_a_threshold_parts_right_boxes_from_false_ones_given_enough_objects():
    tiles = [tile_of(0)] * 10 + [tile_of(1)]
    found = Objects(
        np.float32([[0, 0, 9, 9], [20, 20, 30, 30]]), np.array([0, 0]), np.ones(2, bool)
    )
    answers = [(found, np.array([0.3, 0.1]))] * 10 + [(tile_of(1).objects, np.array([0.9]))]
    figures = judge(answers, tiles, 3)
    np.testing.assert_allclose(figures["threshold"], [0.2, 0.3, 0.3])
    np.testing.assert_allclose(figures["ap50"], [100, 100, np.nan])
