"""Tiny inputs that still make several units of every long stage."""

import av
import cv2
import numpy as np

CLASSES = ("dog", "cat", "horse", "car", "truck", "chair")


def write_photos(folder, each, seed):
    """Write a folder for each class, of noisy stripes at an angle of its own."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:32, :32]
    for number, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for index in range(each):
            angle = (number + rng.normal(0, 0.4)) * np.pi / len(CLASSES)
            stripes = 60 * np.sin(x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, 6))
            pixels = 128 + stripes[..., None] + rng.normal(0, 25, (32, 32, 3))
            cv2.imwrite(str(folder / name / f"{index}.png"), pixels.clip(0, 255).astype(np.uint8))


def write_features(path, rows, seed, classes=CLASSES):
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(classes), size=rows)
    features = rng.normal(size=(rows, 32)) + 2 * np.eye(len(classes), 32)[labels]
    np.savez(path, features=features.astype(np.float32), labels=np.array(classes)[labels])


def scene(rng):
    """Return a picture of one ring among blots, and the ring's box."""
    pixels = rng.integers(90, 130, (96, 128, 3), dtype=np.uint8)
    for _ in range(3):
        cv2.line(pixels, *rng.integers(128, size=(2, 2)).tolist(), (30, 30, 30), 3)
    radius = int(rng.integers(20, 26))
    x, y = int(rng.integers(32, 96)), int(rng.integers(32, 64))
    cv2.circle(pixels, (x, y), radius - 4, (250, 250, 250), 5)
    return pixels, (x - radius, y - radius, x + radius, y + radius)


def write_scenes(folder, count, seed):
    """Write photos of rings, and their labels in ``boxes.csv``."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    rows = ["image,label,x1,y1,x2,y2"]
    for index in range(count):
        pixels, box = scene(rng)
        cv2.imwrite(str(folder / f"{folder.name}-{index}.png"), pixels)
        rows.append(",".join([f"{folder.name}-{index}.png", "ring", *map(str, box)]))
    (folder / "boxes.csv").write_text("\n".join(rows))


def write_clip(path, frames, seed):
    rng = np.random.default_rng(seed)
    with av.open(str(path), "w") as clip:
        stream = clip.add_stream("libx264", rate=25, options={"g": "16"})
        stream.width, stream.height = 128, 96
        for _ in range(frames):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(scene(rng)[0], "rgb24")))
        clip.mux(stream.encode(None))
