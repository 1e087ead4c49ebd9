"""Opening a stored model of either job."""

from pathlib import Path
from typing import TYPE_CHECKING

from dkt.core.errors import InputError
from dkt.io.output import format_name
from dkt.io.remote import require_local
from dkt.store.format import check_root

if TYPE_CHECKING:
    from dkt.classify.model import Classifier
    from dkt.detect.model import Detector


def load(path: str | Path) -> "Classifier | Detector":
    """Read a stored model whole. It then predicts on arrays with no cluster and no disk."""
    path = Path(path)
    if not path.exists():
        require_local(path, "A model")
    match format_name(path):
        case "dkt-classifier":
            from dkt.classify.model import load_classifier

            return load_classifier(path)
        case "dkt-detector" | None:
            from dkt.detect.folders import is_detector
            from dkt.detect.model import load_detector

            if is_detector(path):
                return load_detector(path)
    check_root(path)
    cause = "is not a model of dkt's" if path.exists() else "does not exist"
    raise InputError(f"{path} {cause}. A run keeps its models in the folder models.")
