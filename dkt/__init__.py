"""dkt: visual recognisers from scarce labels, on CPUs, with Dask.

The names in `__all__` are the public API; every module below this one is private. Each is imported
at its first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "BoxSet": "dkt.io.annotations.box_set",
    "Classifier": "dkt.classify.model",
    "Concept": "dkt.classify.knowledge.concepts",
    "Detector": "dkt.detect.model.detector",
    "InputError": "dkt.errors",
    "Knowledge": "dkt.classify.knowledge.sources",
    "MeanSGDClassifier": "dkt.classify.estimator",
    "Measure": "dkt.classify.knowledge.measures",
    "Mentor": "dkt.detect.apprentice.plugins",
    "Training": "dkt.classify.svm.settings",
    "detection_bag": "dkt.detect.apprentice.bags",
    "evaluate_classifier": "dkt.classify.evaluation",
    "evaluate_detections": "dkt.study.detect_steps",
    "extract_features": "dkt.classify.features.extract",
    "load": "dkt.loading",
    "plot_before_after": "dkt.report.detect_figures",
    "plot_boxes_added": "dkt.report.detect_figures",
    "plot_class_accuracy": "dkt.report.classify_figures",
    "plot_learning_curves": "dkt.report.classify_figures",
    "plot_mined_boxes": "dkt.report.detect_figures",
    "plot_overlaps": "dkt.report.detect_figures",
    "plot_precision_recall": "dkt.report.detect_figures",
    "plot_templates": "dkt.report.detect_figures",
    "plot_top_images": "dkt.report.classify_figures",
    "predict_boxes": "dkt.study.detect_steps",
    "predict_classes": "dkt.classify.prediction",
    "read_boxes": "dkt.detect.apprentice.box_files",
    "read_set": "dkt.classify.features.sets",
    "run_classify_study": "dkt.study.classify",
    "run_detect_study": "dkt.study.detect",
    "sweep_epochs": "dkt.study.sweeps",
    "sweep_features": "dkt.study.sweeps",
    "sweep_images": "dkt.study.sweeps",
    "train_classifier": "dkt.classify.training",
    "train_detectors": "dkt.study.detect_steps",
    "write_boxes": "dkt.io.annotations.formats",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dkt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
