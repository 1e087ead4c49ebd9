"""What a neural apprentice costs, on the models and boxes that benchmarks.neural left in OUT.

    python -m benchmarks.neural_speed OUT [frames|export|workers|memory...] [--bare PYTHON]

``frames`` needs Ultralytics on the path, and builds its networks with random weights. PYTHON is an
interpreter that has only onnxruntime and NumPy.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")

import argparse
import io
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import psutil

import dkt
from benchmarks.neural import CLIP, TEST, VOC, ap, pets_truth
from benchmarks.timing import print_ratios, race
from dkt.detect.mentors import open_mentor
from dkt.io.pictures import decode, list_pictures
from dkt.networks.run import start_session

MODEL = "pets-detr/models/apprentice"
BARE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
answers = {n: session.run(["boxes"], {"image": x})[0] for n, x in numpy.load(sys.argv[2]).items()}
numpy.savez(sys.argv[3], **answers)
"""


def test_frames() -> list[np.ndarray]:
    return [rgb for _, rgb, _ in decode(list_pictures(CLIP, TEST)[::15])]


def yolo(name: str, size: tuple[int, int]) -> Callable[[np.ndarray], object]:
    """Return a peer that resizes a frame and runs its network. It is spared suppression."""
    import torch
    import ultralytics

    ultralytics.settings.update({"sync": False})
    network = ultralytics.YOLO(f"{name}.yaml").model.fuse().eval()
    network.model[-1].export, network.model[-1].format = True, "onnx"
    example, file = torch.zeros(1, 3, *size[::-1]), io.BytesIO()
    torch.onnx.export(network, (example,), file, input_names=["image"], dynamo=False)
    run = start_session(file.getvalue())
    return lambda rgb: run(cv2.dnn.blobFromImage(rgb, 1 / 255, size))


def frames(out: Path, _: str) -> None:
    detector, some = dkt.load(out / MODEL), test_frames()
    sides = np.array(some[0].shape[1::-1])
    size = tuple(
        32 * round(side / 32) for side in sides * detector.models[0].scale.zoom(sides.prod())
    )
    finders = {"dkt": detector.detect} | {name: yolo(name, size) for name in ("yolo11n", "yolo26n")}
    for name, prompts in ("detr", None), ("owlvit", {"person": ["person"]}):
        finders[name] = open_mentor(name, {}, prompts=prompts)[0].detect
    quick = {name: partial(lambda find: [*map(find, some)], find) for name, find in finders.items()}
    slow = {name: partial(finders[name], some[0]) for name in ("dkt", "detr", "owlvit")}
    del quick["detr"], quick["owlvit"]
    print_ratios(f"{len(some)} frames at {size[0]} x {size[1]}", race(quick, repeats=9))
    print_ratios("One frame", race(slow, repeats=3))


def export(out: Path, python: str) -> None:
    detector, (frame, *_) = dkt.load(out / MODEL), test_frames()
    pictures = {
        "frame": frame,
        "wide": frame[130:330],
        "tall": np.vstack([frame] * 4),
        "panorama": np.hstack([frame] * 6),
        "large": cv2.resize(frame, (4000, 3000)),
        "tiny": cv2.resize(frame, (96, 72)),
        "pixel": frame[:1, :1],
        "empty": np.zeros_like(frame),
    }
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("model.onnx", "pictures.npz", "boxes.npz")]
        detector.export(files[0])
        np.savez(files[1], **pictures)
        subprocess.run([python, "-c", BARE, *files], check=True)
        print(f"\nThe export, of {files[0].stat().st_size / 1e6:.1f} MB, against detect")
        for name, boxes in np.load(files[2]).items():
            ours = detector.detect(pictures[name]).boxes
            assert boxes.shape == ours.shape, name
            apart = np.abs(boxes - ours).max(initial=0)
            print(f"  {name:10} {len(boxes):3} boxes, at most {apart:.3f} pixels apart")


def training(model: Path, *options: object, rounds: int = 0) -> Iterator[tuple[psutil.Popen, str]]:
    """Run `dkt detect train`, and yield it each second. Kill it all once `rounds` are saved."""
    command = [sys.executable, "-m", "dkt", "detect", "train", "--kind", "neural", "--out", model]
    with tempfile.NamedTemporaryFile("w+") as log:
        process = psutil.Popen(
            [*map(str, command), *map(str, options)], stderr=log, stdout=log, process_group=0
        )
        seen: set[Path] = set()
        while process.poll() is None:
            yield process, ""
            seen |= set(Path(f"{model}.work").glob("models/neural-*/*.part"))
            if rounds and len(seen) >= rounds:
                os.killpg(process.pid, signal.SIGKILL)
            time.sleep(1)
        assert process.returncode in (0, -signal.SIGKILL), Path(log.name).read_text()
        yield process, Path(log.name).read_text()


def workers(out: Path, _: str) -> None:
    options = "--class", "person", "--extend", out / "pets-detr.zarr", "--epochs", 10, "--workers"
    print("\n10 epochs of PETS")
    for name, count, rounds in ("one worker", 1, 0), ("two workers", 2, 0), ("two, killed", 2, 5):
        with tempfile.TemporaryDirectory(dir=out) as folder:
            model, start = Path(folder, "model"), time.monotonic()
            for until in dict.fromkeys([rounds, 0]):
                *_, (_, log) = training(model, *options, count, rounds=until)
            seconds, (*_, stage) = (
                time.monotonic() - start,
                re.findall(r"train: .* in \d+:\d+", log),
            )
            found = dkt.predict_boxes(model, CLIP, Path(folder, "found"), frames=TEST)
            print(
                f"  {name}: {ap(found, pets_truth())}, {seconds:.0f} s in all; {stage}", flush=True
            )


def memory(out: Path, _: str) -> None:
    photos, rng = (
        [rgb for _, rgb, _ in decode(list_pictures(VOC / "pool")[:100])],
        np.random.default_rng(0),
    )
    print("\nPeak memory in the first three rounds, on made-up pictures")
    for count in 1000, 10_000:
        folder, rows = Path(tempfile.mkdtemp(dir=out)), []
        for number in range(count):
            quarters = [
                cv2.resize(photos[n], (200, 150), None, 0, 0, 0) for n in rng.integers(100, size=4)
            ]
            rgb = np.vstack([np.hstack(quarters[:2]), np.hstack(quarters[2:])])
            for x, y in rng.integers(0, 240, (3, 2)).tolist():
                cv2.circle(rgb, (x + 30, y + 30), 27, (255, 255, 255), 6)
                rows.append((f"{number}.jpg", "ring", x, y, x + 60, y + 60))
            cv2.imwrite(str(folder / f"{number}.jpg"), rgb)
        table = pd.DataFrame(rows, columns=["image", "label", "x1", "y1", "x2", "y2"])
        table.to_csv(folder / "boxes.csv", index=False)
        options, peaks = (
            ("--class", "ring", "--labelled", folder / "boxes.csv", "--workers", 1),
            [0, 0],
        )
        for process, log in training(folder / "model", *options, rounds=3):
            if not log:
                own = [p.memory_info().rss for p in (process, *process.children(recursive=True))]
                peaks = np.maximum(peaks, [own[0], max(own[1:], default=0)])
        print(
            f"  {count:,}: driver {peaks[0] / 1e9:.2f} GB, worker {peaks[1] / 1e9:.2f} GB",
            flush=True,
        )
        shutil.rmtree(folder)


def main() -> None:
    parts = {part.__name__: part for part in (frames, export, workers, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("part", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--bare", default=sys.executable)
    options = parser.parse_args()
    for name in options.part or parts:
        parts[name](options.out.absolute(), options.bare)


if __name__ == "__main__":
    main()
