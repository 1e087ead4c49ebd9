"""The demo's detection study, on a short clip of pedestrians (see pedestrians.LICENSE)."""

import logging
from pathlib import Path

import pandas as pd

from dkt.io.drawing import write_drawn
from dkt.store.detections import read_detections, read_thresholds
from dkt.study.detect import run_detect_study

logger = logging.getLogger(__name__)

CLIP = Path(__file__).with_name("pedestrians.mp4")
MENTOR = Path(__file__).with_name("person-dpm.zarr")


def run(out: Path) -> pd.DataFrame:
    """Study the clip in ``out/run``, and draw the apprentice's boxes in ``out/apprentice.mp4``."""
    logger.info(
        "dkt detect, on a clip of PETS 2009 (University of Reading). A part model labels its "
        "start, and a template learns from those boxes alone."
    )
    results = run_detect_study(CLIP, out / "run", classes="person", mentors=MENTOR, curve_points=1)
    store = out / "run" / "detections" / "apprentice.zarr"
    found = read_detections(store)
    sure = found.where(found.boxes["score"] >= read_thresholds(store)["person"])
    write_drawn(sure, out / "apprentice.mp4")
    return results
