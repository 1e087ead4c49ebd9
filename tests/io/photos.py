"""Small synthetic photos, whose class is the direction of their stripes."""

import numpy as np
from PIL import Image

ANGLES = {"diagonal": np.pi / 4, "level": np.pi / 2, "upright": 0}


def stripes(angle, seed, shape=(28, 28)):
    rng = np.random.default_rng(seed)
    y, x = np.indices(shape)
    wave = np.sin(rng.uniform(0.6, 1) * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 6))
    pixels = 128 + wave[..., None] * rng.uniform(30, 90, 3) + rng.normal(0, 8, (*shape, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(stripes(0, 0) if pixels is None else pixels)
    image.save(path, **({"format": "PNG"} | options))
    return path


def make_classes(root, count, seed=0):
    for number, (name, angle) in enumerate(ANGLES.items()):
        for index in range(count):
            save(root / name / f"{index}.png", stripes(angle, [seed, number, index]))
    return root
