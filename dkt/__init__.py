"""dkt: visual recognisers from scarce labels, on CPUs, with Dask.

The names in `__all__` are the public API; every module below this one is private. Each is imported
at its first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Classifier": "dkt.classify.model",
    "Detector": "dkt.detect.model.detector",
    "InputError": "dkt.errors",
    "Knowledge": "dkt.classify.knowledge.sources",
    "MeanSGDClassifier": "dkt.classify.estimator",
    "Training": "dkt.classify.svm.settings",
    "evaluate_classifier": "dkt.classify.evaluation",
    "extract_features": "dkt.classify.features.extract",
    "load": "dkt.loading",
    "predict_classes": "dkt.classify.prediction",
    "read_set": "dkt.classify.features.sets",
    "run_classify_study": "dkt.study.classify",
    "sweep_epochs": "dkt.study.sweeps",
    "sweep_features": "dkt.study.sweeps",
    "sweep_images": "dkt.study.sweeps",
    "train_classifier": "dkt.classify.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dkt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
