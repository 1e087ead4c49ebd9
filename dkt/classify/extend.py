"""Steps that start from a stored classifier: giving it new classes, and exporting it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from dkt.classify.encoders.base import encoder_groups
from dkt.classify.encoders.extract import Extraction
from dkt.classify.encoders.sets import AnySet, read_set
from dkt.classify.evaluation import further_classes
from dkt.classify.knowledge.sources import Gathering, Knowledge
from dkt.classify.methods.base import Sum
from dkt.classify.model import Classifier, load_classifier, model_groups
from dkt.classify.options import ClassifyOptions, holds_examples
from dkt.classify.splits import relabel
from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.io.output import check_output, format_name, staged, work_folder
from dkt.learning.heads import ABSENT
from dkt.learning.rows import Rows
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.format import write_model
from dkt.store.models import FORMAT

logger = logging.getLogger(__name__)

_LINEAR = {"features", "raw", "standard", "leaves_standard", "by_block"}


def is_model(source: object) -> bool:
    """Whether `source` is a classifier, or the path of one."""
    is_path = isinstance(source, str | PathLike)
    return isinstance(source, Classifier) or (
        is_path and format_name(Path(str(source))) == FORMAT.name
    )


class Extension:
    """Gives a `model` new classes: from example photos, or from its knowledge and the `sources`.

    Attributes
    ----------
    new
        Their names.
    """

    def __init__(
        self, model: Classifier, names: Any, sources: Knowledge | None, work: Path
    ) -> None:
        self.model, self.new = model, list[str]()
        self._step: Extraction | Gathering | None = None
        if isinstance(names, Mapping):
            self.model = model.with_new_classes(names, sources)
        elif holds_examples(names):
            if sources:
                raise InputError("Classes are added by photos or by knowledge. Give one of them.")
            found, place = read_set(names), work / "examples.zarr"
            self.new = list(found.classes)
            model.check_addable(self.new)
            self._step = Extraction(found, place, codebook=model.path, overwrite=True)
        elif names is not None and (new := model.untrained(names)):
            self.new, self._step = new, model.gathering(new, sources, work / "knowledge")

    @classmethod
    def for_set(
        cls, model: Classifier, found: AnySet, sources: Knowledge | None, work: Path
    ) -> Self:
        """Return the one for the classes of a test set. `sources` may correct those it knows of."""
        extension, new = cls(model, None, None, work), further_classes(model, found)
        if new := new + (list(model.told[len(model.learnt) :]) if sources else []):
            extension.new, extension._step = new, model.gathering(new, sources, work / "knowledge")
        elif sources:
            logger.warning("Every class has training images, so no further knowledge is used.")
        return extension

    @property
    def explains(self) -> bool:
        """Whether the wider model has classes that draw on knowledge."""
        by_name = set(self.model.new_classes) - set(self.model.learnt)
        return bool(by_name) or isinstance(self._step, Gathering)

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the photos' features, or the work on corpora, need."""
        return self._step.plan(available) if self._step else []

    def run(self) -> Classifier:
        """Return the wider model."""
        if isinstance(self._step, Extraction):
            labels = relabel(store := self._step.run(), self.new)
            rows = np.flatnonzero(labels >= 0)
            model = self.model.with_examples(self.new, Rows(store, rows), labels[rows])
            labelled = np.union1d(model.matrices.labelled, store.digests[rows])
            return replace(model, matrices=replace(model.matrices, labelled=labelled))
        return self.model.extended(self.new, self._step.run()) if self._step else self.model


class Extend:
    """Stores a copy of a `model` with `new_classes` at `out`. Nothing is trained again."""

    def __init__(
        self,
        model: Classifier | str | Path,
        out: str | Path,
        options: ClassifyOptions,
        new_classes: Any,
        unused: Sequence[object] = (),
    ) -> None:
        model, self.out = load_classifier(model), Path(out).absolute()
        self.overwrite = options.overwrite
        others = *unused, options.mentor, options.encoder, options.kind, options.image_size
        others += (options.bits,)
        if new_classes is None or options.insists_on_svms or any(o is not None for o in others):
            raise InputError(
                f"{model.path} is a model, so it takes only --new-classes and their knowledge. "
                "To train again, give labelled photos as the SET."
            )
        check_output(out, store=FORMAT.name, overwrite=self.overwrite, inputs=[model.path])
        self.extension = Extension(model, new_classes, options.knowledge, work_folder(self.out))

    def plan(self, available: Resources) -> list[Plan]:
        """Return what the new classes need."""
        return self.extension.plan(available)

    def run(self) -> Classifier:
        """Write the wider model."""
        model = self.extension.run()
        parts = model.linear, model.method_set, model.matrices, model.training
        identity = fingerprint(model.weights.fingerprint, model.knowledge.fingerprint)
        groups = model_groups(*parts, fingerprint=identity, new_classes=list(model.new_classes))
        write_model(self.out, FORMAT, groups | encoder_groups(model.path), overwrite=self.overwrite)
        return load_classifier(self.out)


def export_classifier(
    model: Classifier | str | Path, out: str | Path, *, overwrite: bool = False
) -> Path:
    """Write a model on a pretrained network as one ONNX file, which needs only onnxruntime.

    Its input ``image`` is RGB ``uint8[height, width, 3]`` of any size, and its output is
    ``probabilities[class]`` by the default method. The metadata key ``classes`` is a JSON list.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> model = dkt.train_classifier((np.eye(2), ["cat", "dog"]), "model")
    >>> dkt.export_classifier(model, "model.onnx")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    dkt.core.errors.InputError: Only a model on a pretrained network can be exported: ...
    """
    return run_step(Export(model, out, overwrite=overwrite))


class Export:
    """The step behind `export_classifier`."""

    def __init__(self, model: Classifier | str | Path, out: str | Path, *, overwrite: bool) -> None:
        self.model, self.out, self.overwrite = load_classifier(model), Path(out), overwrite
        if self.model.encoder is None:
            raise InputError(f"{self.model.path} has no encoder. Train with --encoder dinov2.")
        self.encoder, self.predictor = self.model.encoder, self.model.predictor()
        self.encoder.check_exportable()
        method = self.predictor.method
        terms = [term for _, term in method.terms] if isinstance(method, Sum) else [method]
        if any(term.form not in _LINEAR for term in terms):
            raise InputError(
                "The classes that this model knows from a hierarchy multiply probabilities, and "
                "one linear layer cannot. Add them by example photos, or through a --mentor."
            )
        if self.out.is_dir():
            raise InputError(f"{out} is a folder. Give --out a name such as model.onnx.")
        check_output(out, overwrite=overwrite)

    def plan(self, available: Resources) -> list[Plan]:
        """Return the room that the file takes."""
        size = len(self.encoder.to_onnx()) + 4 * len(self.predictor.classes) * self.encoder.width
        return [Plan("export", 1, "file", 1, disk=size)]

    def run(self) -> Path:
        """Write the file. The method is linear, so its scores of unit rows are its weights."""
        width, predictor = self.encoder.width, self.predictor
        scores = predictor.method(self.model.scores(np.eye(width + 1, width, dtype=np.float32)))
        scores = np.where(predictor.method.reached, scores * predictor.temperature, ABSENT)
        weights, bias = (scores[:-1] - scores[-1]).T, scores[-1]
        with staged(self.out, overwrite=self.overwrite) as draft:
            classes, several = predictor.classes, predictor.multi_label
            self.encoder.export(draft, classes, weights, bias, multilabel=several)
        return self.out
