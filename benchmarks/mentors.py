"""How well the default thresholds of network mentors suit full, mixed and empty pools.

python -m benchmarks.mentors VOC [DETECTIONS]

OWL-ViT looks at every fourth photo of VOC, for one class at a time. DETECTIONS is what
`dkt detect predict detr` stored for VOC's photos.
"""

import sys

import numpy as np
import pandas as pd

import dkt
from dkt.core.boxes import CORNERS, clip
from dkt.core.metrics import all_point_ap, match, precision_recall
from dkt.detect.mentors.network import THRESHOLDS, in_a_photo, one_per_object
from dkt.detect.mentors.stored import covered, renamed
from dkt.detect.thresholds import above_strays
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import decode
from dkt.networks.convert import open_network, read_prompts
from dkt.networks.specs import SHORT_NAMES

NAMES = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}
COCO = {"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tv monitor"}
FEWEST = 4  # objects of a class whose accuracy counts


def ask_owlvit(truth: BoxSet) -> dict[str, pd.DataFrame]:
    """Return its boxes by bare names and by captions. No class competes with another."""
    network = open_network(SHORT_NAMES["owlvit"])
    asked = [(form, name) for form in ("name", "caption") for name in truth.classes]
    texts = [name if form == "name" else in_a_photo(name) for form, name in asked]
    queries, rows = read_prompts(network, texts), []
    for number, (_, frame, _) in enumerate(decode(truth.pictures)):
        shares, by_text = network.locate(frame, queries)
        boxes = clip(shares * (frame.shape[1::-1] * 2), *frame.shape[1::-1])
        for (form, name), scores in zip(asked, by_text.T, strict=True):
            likely = np.flatnonzero(scores > 0.02)
            kept = likely[one_per_object(boxes[likely], scores[likely], np.zeros(len(likely)))]
            rows += [(form, name, number, scores[row], *boxes[row]) for row in kept]
    table = pd.DataFrame(rows, columns=["form", "label", "picture", "score", *CORNERS])
    return dict(list(table.groupby("form")))


def compare(found: pd.DataFrame, truth: BoxSet, family: str, fixed: list[float]) -> pd.DataFrame:
    """Return the mean F1 of the classes in three pools, and the boxes taken from empty ones.

    A class's full pool has the photos that show it, its empty pool the others, and its mixed pool
    both. Its sparse pool is the full one together with all classes' empty pools.
    """
    count, labels = len(truth.pictures), dict(list(truth.boxes.groupby("label")))
    own = {name: found[found["label"] == name] for name in labels}
    shown = {name: own[name]["picture"].isin(labels[name]["picture"]) for name in labels}
    sizes = {name: labels[name]["picture"].nunique() for name in labels}
    strays = pd.concat(own[name][~shown[name]].assign(picture=-1) for name in labels)
    rows = []
    for name, objects in labels.items():
        full, size = own[name][shown[name]], sizes[name]
        pools = {
            "full": (full, size),
            "mixed": (own[name], count),
            "sparse": (pd.concat([full, strays]), size + sum(count - n for n in sizes.values())),
            "empty": (own[name][~shown[name]], count - size),
        }
        for pool, (boxes, pictures) in pools.items():
            default = above_strays(boxes["score"].to_numpy(), pictures, *THRESHOLDS[family])
            for rule, threshold in [("default", default), *zip(fixed, fixed, strict=True)]:
                curve = precision_recall(match(boxes[boxes["score"] >= threshold], objects))
                if pool == "empty":
                    rows.append((rule, "boxes in all empty pools", len(curve.hits) * len(labels)))
                elif curve.positives >= FEWEST:
                    f1 = 200 * curve.hits.max(initial=0) / (len(curve.hits) + curve.positives)
                    rows.append((rule, pool, f1))
    table = pd.DataFrame(rows, columns=["threshold", "pool", "value"]).astype({"threshold": str})
    return table.pivot_table("value", "threshold", "pool", sort=False).round()


def mean_ap(found: pd.DataFrame, truth: BoxSet) -> float:
    """Return the mean AP50 over all points, in percent."""
    curves = (
        precision_recall(match(found[found["label"] == name], objects))
        for name, objects in truth.boxes.groupby("label")
    )
    return 100 * float(np.mean([all_point_ap(c) for c in curves if c.positives >= FEWEST]))


def main(voc: str, detections: str | None = None) -> None:
    """Print a table for each mentor."""
    truth = renamed(dkt.read_boxes(voc), NAMES)
    sample = truth.take(range(0, len(truth.pictures), 4))
    by_form = ask_owlvit(sample)
    for form, found in by_form.items():
        print(f"owlvit, by {form}: {mean_ap(found, sample):.1f} AP")
    print(compare(by_form["caption"], sample, "owlvit", [0.1, 0.2, 0.5]))
    if detections:
        stored = covered(renamed(dkt.read_boxes(detections), COCO), truth.pictures)
        print(compare(stored.boxes, truth.on(stored.pictures), "detr", [0.5, 0.9]))


if __name__ == "__main__":
    main(*sys.argv[1:])
