"""The demo's detection study, on a short clip of pedestrians (see pedestrians.LICENSE)."""

import logging
import shutil
from pathlib import Path

import pandas as pd

from dkt.detect.mentors.stored import read_boxes
from dkt.detect.model import load_detector
from dkt.detect.options import DetectOptions
from dkt.detect.study import Study
from dkt.io.drawing import write_drawn
from dkt.io.output import check_output
from dkt.runtime.plan import Plan
from dkt.runtime.workers import Resources

logger = logging.getLogger(__name__)

_SHIPPED = Path(__file__).parent
_CLIP = "pedestrians.mp4"


class DetectDemo:
    """Unpacks the sample into `out`, studies it in ``out/run``, draws ``out/apprentice.mp4``."""

    def __init__(self, out: Path) -> None:
        self.out, self.video = out, out / "apprentice.mp4"
        check_output(self.video, overwrite=False)
        self._shipped = self._study(_SHIPPED / _CLIP, _SHIPPED / "person-dpm.zarr")

    def plan(self, available: Resources) -> list[Plan]:
        return self._shipped.plan(available)

    def run(self) -> pd.DataFrame:
        logger.info(
            "dkt detect, on a clip of PETS 2009 (University of Reading). A part model labels its "
            "start, and a template learns from those boxes alone."
        )
        load_detector(_SHIPPED / "person-dpm.zarr").save(self.out / "person-dpm")
        for name in _CLIP, "pedestrians.LICENSE":
            if not (self.out / name).exists():
                shutil.copyfile(_SHIPPED / name, self.out / name)
        results = self._study(self.out / _CLIP, self.out / "person-dpm").run()
        found = read_boxes(self.out / "run" / "detections" / "apprentice.zarr")
        write_drawn(found.where(found.boxes["score"] >= found.thresholds["person"]), self.video)
        return results

    def _study(self, clip: Path, mentor: Path) -> Study:
        options, run = DetectOptions(curve_points=1), self.out / "run"
        typed = ["detect", "run", clip, "--class", "person", "--mentor", mentor, "--out", run]
        arguments = list(map(str, typed))
        return Study(clip, run, options, classes="person", mentors=mentor, arguments=arguments)
