from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.ndimage import correlate1d

from dkt.classify.encoders.sift import FAINT, Sampling, describe, smooth
from tests.io.photos import stripes


def slow_sift(plane, size, step, faint=FAINT):
    dy, dx = np.gradient(plane.astype(float))
    turn = np.arctan2(dy, dx)[..., None] * 4 / np.pi - np.arange(8)
    cells = np.hypot(dx, dy)[..., None] * np.maximum(1 - np.abs((turn + 4) % 8 - 4), 0)
    reach = np.arange(1 - size, size) / size
    for axis in (0, 1):
        cells = correlate1d(cells, (1 - np.abs(reach)) / size, axis, mode="nearest")
    window = [np.exp(-((i - 1.5 + reach) ** 2) / (2 * 1.5**2)).mean() for i in range(4)]
    for y in range(0, plane.shape[0] - 3 * size, step):
        for x in range(0, plane.shape[1] - 3 * size, step):
            patch = cells[y::size, x::size][:4, :4] * np.outer(window, window)[..., None]
            norm = np.linalg.norm(patch)
            capped = np.minimum(patch.ravel() / norm, 0.2)
            yield capped / np.linalg.norm(capped) * min(norm / faint, 1)


def slow_channels(image):
    rgb = image + np.float32(1)
    return rgb.sum(2) / 768, rgb[..., 0] / rgb.sum(2), rgb[..., 1] / rgb.sum(2)


@pytest.mark.parametrize(("step", "bins"), [(1, (2,)), (2, (3, 4)), (4, (4, 6, 8))])
def test_rgsift_equals_its_slow_twin(step, bins):
    image = stripes(2.5, step, (35, 43))
    slow = [
        np.hstack([[*slow_sift(smooth(plane, size), size, step)] for plane in slow_channels(image)])
        for size in bins
    ]
    descriptors, _ = describe(image, Sampling(43, step, bins, colour=1), colour=True)
    np.testing.assert_allclose(descriptors**2, np.vstack(slow), atol=1e-3)
    assert np.array_equal(
        describe(image, Sampling(43, step, bins), colour=False)[0], descriptors[:, :128]
    )


def test_photos_are_described_unblurred_and_in_smaller_copies_that_have_room():
    image, sampling = stripes(1, 0, (56, 72)) // 8, replace(Sampling.suited_to(300), side=72)
    rules = [(sampling.faint, 1), *[(FAINT, sampling.colour**2)] * 2]
    slow = []
    for size, shape in (4, (72, 56)), (8, (72, 56)), (8, (51, 40)), (8, (36, 28)):
        planes = (cv2.resize(p, shape, interpolation=cv2.INTER_AREA) for p in slow_channels(image))
        pairs = zip(planes, rules, strict=True)
        slow.append(np.hstack([w * np.array([*slow_sift(p, size, 4, f)]) for p, (f, w) in pairs]))
    descriptors, _ = describe(image, sampling, colour=True)
    np.testing.assert_allclose(descriptors**2, np.vstack(slow), atol=1e-3)


def test_centres_say_where_descriptors_are():
    image = np.zeros((64, 64, 3), np.uint8)
    image[8:12, 48:52] = 255
    descriptors, centres = describe(image, Sampling(64, 1, (2,)), colour=False)
    centre = np.average(centres, axis=0, weights=(descriptors**2).sum(axis=1))
    np.testing.assert_allclose(centre * 64, (50, 10), atol=0.05)


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (700, 2), (28, 28), (600, 800)])
@pytest.mark.parametrize("side", [1, 64, 4000])
def test_black_images_of_any_size_give_zeros(shape, side):
    descriptors, centres = describe(
        np.zeros((*shape, 3), "u1"), Sampling.suited_to(side), colour=True
    )
    assert 0 < len(descriptors) < 15_000
    assert (descriptors**2).max() < 1e-4
    assert ((centres > 0) & (centres < 1)).all()
