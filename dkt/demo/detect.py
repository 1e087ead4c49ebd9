"""The demo's detection half: a person detector learnt from a part model's boxes on one clip."""

from pathlib import Path

import pandas as pd

from dkt.io.drawing import write_drawn
from dkt.store.detections import read_detections, read_thresholds
from dkt.study.detect import run_detect_study

DATA = Path(__file__).parent / "data"
CLIP, MENTOR = DATA / "pedestrians.mp4", DATA / "person-dpm"


def run(out: Path) -> pd.DataFrame:
    """Run the study in ``out/run``, and draw the apprentice's boxes into ``out/apprentice.mp4``."""
    results = run_detect_study(
        CLIP, out / "run", classes="person", mentors=MENTOR, min_size=64, curve_points=1
    )
    store = out / "run" / "detections" / "apprentice.zarr"
    found = read_detections(store)
    write_drawn(
        found.where(found.boxes["score"] >= read_thresholds(store)["person"]),
        out / "apprentice.mp4",
    )
    return results
