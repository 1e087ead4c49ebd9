"""A set of 300-pixel photos in 20 classes, cut from VOC2007's objects."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from benchmarks.timing import data_folder

PARTS = {
    "train": [("labelled/Annotations", "labelled/JPEGImages"), ("pool-truth", "pool")],
    "test": [("test/Annotations", "test/JPEGImages")],
}
SIDE, LEAST_SIDE, MARGIN, A_CLASS = 300, 100, 0.1, 80


def cut_objects(part: str, folder: Path) -> None:
    """Write objects that are not marked difficult, with a margin, as CLASS/PHOTO-NUMBER.jpg."""
    voc, objects, counts = data_folder() / "voc2007", [], Counter()
    for labels, photos in PARTS[part]:
        for file in sorted((voc / labels).glob("*.xml")):
            for node in ElementTree.parse(file).findall("object"):
                corners = ("xmin", "ymin", "xmax", "ymax")
                box = np.reshape([float(node.findtext(f"bndbox/{c}")) for c in corners], (2, 2))
                if node.findtext("difficult") != "1" and max(box[1] - box[0]) >= LEAST_SIDE:
                    objects.append((node.findtext("name"), voc / photos / f"{file.stem}.jpg", box))
    for number in np.random.default_rng(0).permutation(len(objects)):
        name, path, box = objects[number]
        counts[name] += 1
        if counts[name] <= A_CLASS:
            with Image.open(path) as photo:
                box = (box + MARGIN * (box - box[::-1])).clip(0, photo.size)
                size = np.rint((box[1] - box[0]) * SIDE / max(box[1] - box[0])).astype(int)
                crop = photo.resize(tuple(size), Image.Resampling.BICUBIC, tuple(box.ravel()))
            (folder / name).mkdir(parents=True, exist_ok=True)
            crop.save(folder / name / f"{path.stem}-{number}.jpg", quality=90)
