"""The neural apprentice's accuracy.

    python -m benchmarks.neural OUT [STUDY...] [--workers N]

The mentors' boxes and the models are kept in OUT, and everything resumes; only a fresh run
counts all its processor time. An AP is VOC2007's, at an
overlap of 0.5.
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

import dkt
from benchmarks.timing import data_folder
from dkt.io.annotations.box_set import BoxSet
from dkt.runtime.workers import local_cluster

VOC, CLIP = data_folder() / "voc2007", data_folder() / "pets2009" / "video.avi"
CLASSES = ["car", "person", "bicycle"]
POOL, TEST = slice(0, 400), slice(500, 795, 5)


def pets_truth() -> BoxSet:
    return dkt.read_boxes(CLIP, labels=CLIP.with_name("gt.txt"), frames=TEST)


def mentored(store: Path, mentor: str, inputs: Any, **options: Any) -> Path:
    """Return a store of a mentor's boxes, which is made once."""
    if not store.exists():
        dkt.predict_boxes(mentor, inputs, store, **options)
    return store


def ap(found: Any, truth: Any, classes: Any = "person") -> str:
    table = dkt.evaluate_detections(found, truth, classes=classes).query("metric == 'ap50'")
    each = ", ".join(f"{name} {value:.1f}" for name, value in table[["class", "value"]].to_numpy())
    return f"{table['value'].mean():.1f} AP ({each})"


def processor_minutes() -> float:
    """Those of this process and its workers so far."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes) / 60


def described(model: Path, minutes: float) -> str:
    training = dkt.load(model).models[0].training
    return (
        f"{training['epochs']:.0f} epochs at {training['input_size']} pixels, {minutes:.1f} CPU min"
    )


def voc(out: Path, *, taught: bool, epochs: int | None = None) -> None:
    model, extend = out / ("voc" if taught else "voc-labels"), []
    if taught:
        photos = [VOC / "pool", VOC / "labelled" / "JPEGImages"]
        extend = [mentored(out / "voc-detr.zarr", "detr", photos)]
    start = processor_minutes()
    sets = {"labelled": VOC / "labelled", "extend": extend}
    dkt.train_detectors(CLASSES, model, **sets, kind="neural", epochs=epochs)
    cost = described(model, processor_minutes() - start)
    found = dkt.predict_boxes(model, VOC / "test" / "JPEGImages", f"{model}-test.zarr")
    print(f"{model.name}: {ap(found, VOC / 'test', CLASSES)}; {cost}")


def pets(out: Path, mentor: str, *, step: int = 1, budget: int | None = None) -> None:
    """The mentor sees every `step`th frame of the pool, or the `budget` that dkt chooses."""
    name = f"pets-{mentor}"
    ask = partial(mentored, mentor=mentor, inputs=CLIP, classes="person")
    boxes = ask(out / f"{name}.zarr", frames=slice(POOL.start, POOL.stop, step))
    theirs = ap(ask(out / f"{name}-test.zarr", frames=TEST), pets_truth())
    run, start = out / (f"{name}-{budget}" if budget else name), processor_minutes()
    options = {"classes": "person", "pool_frames": POOL, "test": pets_truth(), "kind": "neural"}
    dkt.run_detect_study(CLIP, run, mentors=boxes, mentor_images=budget, **options)
    cost = described(run / "models/apprentice", processor_minutes() - start)
    ours = ap(run / "detections/apprentice.zarr", pets_truth())
    print(f"{run.name}: {ours}, the mentor {theirs}; {cost}")


STUDIES: dict[str, Callable[[Path], None]] = {
    "voc": partial(voc, taught=True),
    "voc-labels": partial(voc, taught=False, epochs=56),  # as many as "voc" has at most
    "pets": partial(pets, mentor="detr"),
    "pets-tenth": partial(pets, mentor="detr", budget=40),
    "pets-word": partial(pets, mentor="owlvit", step=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("study", nargs="*", help=f"of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dkt").setLevel(logging.INFO)
    with local_cluster(options.workers):
        for name in options.study or STUDIES:
            STUDIES[name](options.out.absolute())


if __name__ == "__main__":
    main()
