"""The size of the report of a large classification run: ``python -m benchmarks.report_size``.

The features are made up. The run's rows then get file names and made-up photos, of noise at every
scale, which compresses worse than a real photo does.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import dkt
from dkt.io.tables import write_table
from dkt.report.classify import write_report
from dkt.report.runs import run_table

WIDTH, PHOTOS = 32, 16


def study(run: Path, classes: int, unseen: int, test_rows: int) -> None:
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(classes, WIDTH))
    names = np.array([f"class number {label:04}" for label in range(classes)])

    def rows(count: int) -> tuple[np.ndarray, np.ndarray]:
        labels = np.arange(count) % classes
        return rng.normal(centres[labels], 1.2).astype(np.float32), names[labels]

    traits = run.with_name("traits.csv")
    lines = [
        ",".join([name, *map(str, row)]) for name, row in zip(names, (centres > 0) * 1, strict=True)
    ]
    traits.write_text("\n".join([",".join(["class", *(f"t{n}" for n in range(WIDTH))]), *lines]))
    fixed = {"regularization": 1e-4, "step": 0.3, "balance": 4, "joined": True, "fast": False}
    dkt.run_classify_study(
        rows(5 * classes),
        run,
        test=rows(test_rows),
        withhold=unseen or None,
        knowledge=dkt.Knowledge(attributes=traits) if unseen else None,
        training=dkt.Training(epochs=1, **fixed),
    )


def add_photos(run: Path) -> None:
    rng = np.random.default_rng(0)
    files = np.array([str(run.with_name(f"{number}.jpg")) for number in range(PHOTOS)])
    for file in files:
        scales = [cv2.resize(rng.normal(0, 50, (3 * n, 4 * n, 3)), (400, 300)) for n in (2, 9, 40)]
        Image.fromarray((128 + sum(scales)).clip(0, 255).astype("u1")).save(file)
    for name, path, image in ("answers", "file", "image"), ("ranked", "image", "name"):
        if (run / f"tables/{name}.csv").exists():
            table = run_table(run, name)
            table[path] = rng.choice(files, len(table))
            table[image] = [f"{label}/IMG_{rng.bytes(6).hex()}.jpg" for label in table["label"]]
            write_table(table, run / f"tables/{name}.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--unseen", type=int, default=200)
    parser.add_argument("--test-rows", type=int, default=50_000)
    parser.add_argument("--keep", type=Path, help="A folder for the run, to look at its report.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = (options.keep or Path(scratch)).absolute() / "run"
        run.mkdir(parents=True, exist_ok=True)
        study(run, options.classes, options.unseen, options.test_rows)
        add_photos(run)
        start = time.process_time()
        size = write_report(run).stat().st_size
        print(f"report.html: {size / 1e6:.1f} MB, written in {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
