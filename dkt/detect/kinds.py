"""The kinds of detector, and what trains each."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from dkt.detect.model import Detector
    from dkt.io.annotations.box_set import BoxSet
    from dkt.runtime.plan import Plan

NO_LIMIT = sys.maxsize


class Family(NamedTuple):
    """What sets a trainer apart, known without importing it.

    Attributes
    ----------
    package
        Its ``trainer`` is a `Trainer`, and its ``detector`` has ``read(stores)``, which loads the
        stores of one class each as one `Detector`.
    teacher
        The kind that is trained as the mentor of a class that has none.
    options, defaults
        The options that only it takes, and its own defaults for the others.
    learns_pictures
        Whether it learns all classes at once from whole pictures, rather than each from windows.
    holds_out
        Whether it takes ``groups`` and ``signatures``, to choose its thresholds on unseen pictures.
    scans_sizes
        Whether its detectors search a range of sizes, which `Detector.from_height` sets freely.
    """

    package: str
    teacher: str
    options: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = {}
    learns_pictures: bool = False
    holds_out: bool = False
    scans_sizes: bool = False


_HOG = Family("hog", teacher="dpm", scans_sizes=True)
_NEURAL = Family(
    "neural",
    teacher="neural",
    options=("backbone", "epochs"),
    defaults={"max_added": NO_LIMIT, "curve_points": 0, "self_training": False},
    learns_pictures=True,
    holds_out=True,
)
KINDS = {"template": _HOG, "mixture": _HOG, "dpm": _HOG, "neural": _NEURAL}


class Trainer(Protocol):
    """The module that trains a kind. `examples` has, for each class, the boxes to learn it from.

    All in a picture that is outside the class's boxes is background. Boxes marked ``ignore`` are
    neither examples nor background. Checkpoints and finished models are kept in `folder`, which
    trainings may share and workers must see. By default it is a temporary one. `own` are the
    settings that only this kind has.
    """

    def plan(
        self,
        examples: Mapping[str, "BoxSet"],
        kind: str,
        *,
        folder: Path | None,
        seed: int,
        **own: Any,
    ) -> list["Plan"]:
        """Return what `fit` has still to do, or refuse a class that cannot be learnt."""

    def fit(
        self,
        examples: Mapping[str, "BoxSet"],
        kind: str,
        *,
        folder: Path | None,
        seed: int,
        **own: Any,
    ) -> "Detector":
        """Train on the current client, if there is one."""


def module_of(kind: str, name: str) -> Any:
    """Import a module of a kind's package."""
    return import_module(f"dkt.detect.{KINDS[kind].package}.{name}")


def trainer_of(kind: str) -> Trainer:
    """Return the trainer of a ``--kind``."""
    return module_of(kind, "trainer")
