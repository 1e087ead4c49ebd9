"""The kinds of detector, and what trains each."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from dkt.detect.model import Detector
    from dkt.io.annotations.box_set import BoxSet
    from dkt.runtime.plan import Plan

KINDS = {"template": "hog", "mixture": "hog", "dpm": "hog", "neural": "neural"}
"""The package of each ``--kind``. Its ``trainer`` is a `Trainer`, and its ``detector`` has
``read(stores)``, which loads the stores of one class each as one `Detector`."""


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
    return import_module(f"dkt.detect.{KINDS[kind]}.{name}")


def trainer_of(kind: str) -> Trainer:
    """Return the trainer of a ``--kind``."""
    return module_of(kind, "trainer")
