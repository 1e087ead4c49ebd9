"""A trained classifier: how it answers, and how it is stored.

Loading one and predicting needs no Dask, scikit-learn or matplotlib: import none of them here.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dkt.classify.answers import (
    ANSWER,
    Predictor,
    check_answer_options,
    checked_rows,
    list_images,
    pixels,
)
from dkt.classify.encoders.base import Encoder, ImageEncoder, load_encoder
from dkt.classify.knowledge.facts import ClassKnowledge
from dkt.classify.knowledge.senses import match_names
from dkt.classify.methods.base import ClassifierTable, Form, Method, Scorer, Sum
from dkt.classify.methods.method_set import MethodSet
from dkt.classify.methods.scores import Scores, tie_break_keys
from dkt.classify.options import Names, find_classes, holds_examples, list_names
from dkt.classify.svm.columns import Linear, Training
from dkt.core.errors import InputError
from dkt.core.text import some
from dkt.io.image_sets import read_image_set
from dkt.io.labels import several_labels
from dkt.io.masks import masked, unmasked
from dkt.learning.heads import Head, add_classes, fit_head
from dkt.learning.rows import Rows
from dkt.store.chunks import Layout
from dkt.store.features import bits_of
from dkt.store.format import axis_names, read_group, reading
from dkt.store.models import FORMAT, StoredWeights

if TYPE_CHECKING:
    from dkt.classify.knowledge.sources import Gathering, Knowledge

DEFAULT = "default", "default"
_BATCH = 64


class Texts(NamedTuple):
    """A `mentor`'s name, and its `weights` for each class's text: (classes, its features)."""

    mentor: str
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class Matrices:
    """What a model has besides its table of classifiers. One of dkt 0.1 has none of it.

    Attributes
    ----------
    head, form
        Scores the known classes, and then the `added` ones, from that form of the scores.
    baseline
        The head as it would be without the pool.
    shares
        The factor of each method in ``default``. With none, that is ``one-vs-all``.
    added
        The classes that were added from example photos.
    named
        The known classes that only a mentor taught. They come last.
    labelled
        The digests of the labelled rows.
    """

    head: Head | None = None
    form: Form = "features"
    baseline: Method | None = None
    texts: Texts | None = None
    shares: Mapping[str, float] = field(default_factory=dict)
    added: Sequence[str] = ()
    named: Sequence[str] = ()
    labelled: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    def to_datasets(self) -> dict[str, xr.Dataset]:
        """Return the groups ``default``, ``head``, ``baseline`` and ``mentor``, if it has them."""
        groups, matrix = {}, ("class", "feature")
        if self.head:
            groups["head"] = xr.Dataset(self.head.arrays())
        if self.baseline:
            parts = {"weights": (matrix, self.baseline.weights)}
            groups["baseline"] = xr.Dataset(parts | {"bias": ("class", self.baseline.offset)})
        if self.texts:
            parts = {"weights": (matrix, self.texts.weights)}
            scheme, colon, name = self.texts.mentor.partition(":")
            groups["mentor"] = xr.Dataset(parts, attrs={"name": scheme + colon + masked(name)})
        attrs = {"form": self.form, "shares": dict(self.shares), "groups": list(groups)}
        attrs |= {"added": list(self.added), "named": list(self.named)}
        return groups | {"default": xr.Dataset({"digest": ("row", self.labelled)}, attrs=attrs)}

    @classmethod
    def read(cls, path: Path) -> "Matrices":
        """Undo `to_datasets`."""
        default = read_group(path, "default")
        attrs = dict(default.attrs)
        for name in attrs.pop("groups"):
            group = read_group(path, name)
            arrays: dict[str, Any] = {str(key): group[key].values[()] for key in group}
            if name == "head":
                attrs["head"] = Head(**arrays)
            elif name == "baseline":
                attrs["baseline"] = Method("features", arrays["weights"], arrays["bias"])
            else:
                scheme, colon, mentor = group.attrs["name"].partition(":")
                attrs["texts"] = Texts(scheme + colon + unmasked(mentor), arrays["weights"])
        return cls(**attrs, labelled=default["digest"].values)


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Recognises the classes that it was trained on, and new ones by photos or by what is known.

    Get one from `dkt.train_classifier` or `dkt.load`.

    Attributes
    ----------
    path
        Where it is stored.
    training
        The settings of its SVMs, the chosen ones included. With no SVMs they are left open.
    new_classes
        The classes that were added to its answers, as by `with_new_classes`.
    bits
        Those of the features that it was trained on, to which it rounds new ones.

    Examples
    --------
    >>> import dkt, numpy as np, pandas as pd
    >>> traits = pd.DataFrame(
    ...     {"swims": [1, 0, 0, 1], "flies": [0, 1, 0, 1]}, ["otter", "bat", "fox", "duck"]
    ... )
    >>> labels = np.repeat(["otter", "bat", "fox"], 20)
    >>> rows = np.random.default_rng(0).normal(traits.loc[labels], 0.1)
    >>> knowledge = dkt.Knowledge(attributes=traits)
    >>> model = dkt.train_classifier((rows, labels), "model", knowledge=knowledge)
    >>> model.predict([[1, 0], [0, 1]])["class"].tolist()
    ['otter', 'bat']
    >>> wider = model.with_new_classes(["duck"])
    >>> wider.new_classes
    ('duck',)
    >>> sorted(wider.explain("duck").query("source == 'attributes:table'")["item"])
    ['flies', 'swims']
    """

    path: Path
    training: Training
    encoder: Encoder | None
    linear: Linear
    weights: StoredWeights
    method_set: MethodSet
    matrices: Matrices = field(default_factory=Matrices)
    new_classes: tuple[str, ...] = ()
    bits: int = 16

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes that it was trained on."""
        return self.knowledge.known

    @property
    def knowledge(self) -> ClassKnowledge:
        """What it knows of its classes, and of others that it has been told about."""
        return self.method_set.facts

    @property
    def learnt(self) -> tuple[str, ...]:
        """The classes that have a classifier of their own: the known ones, and then the added."""
        return *self.classes, *self.matrices.added

    @property
    def told(self) -> tuple[str, ...]:
        """The `learnt` classes, and then those that only knowledge reaches."""
        return tuple(dict.fromkeys([*self.learnt, *self.knowledge.classes]))

    @property
    def multi_label(self) -> bool:
        """Whether it gives an image several labels."""
        return bool(self.matrices.head and self.matrices.head.multi_label)

    @property
    def validation_error(self) -> pd.DataFrame:
        """The top-1 error on held-out rows by epoch, in percent, of the mean and last weights."""
        epochs = pd.RangeIndex(1, len(self.linear.errors) + 1, name="epoch")
        return pd.DataFrame(self.linear.errors, epochs, ["mean", "last"])

    def with_new_classes(
        self,
        names: Names | Mapping[str, Any],
        knowledge: "Knowledge | None" = None,
        *,
        folder: str | Path | None = None,
    ) -> "Classifier":
        """Return a classifier that also answers with classes that it was not trained on.

        Parameters
        ----------
        names
            The classes, or a file that lists them. Or a few examples of each: a folder with a
            folder a class, or a mapping from each name to inputs such as `predict` takes.
        knowledge
            Their rows in a trait table or hierarchy. The model's own sources are used too.
        folder
            Keeps the work on corpora. On a cluster it is needed, and workers must see it.
        """
        if not (isinstance(names, Mapping) or holds_examples(names)):
            new = self.untrained(names)
            with tempfile.TemporaryDirectory() as scratch:
                wider = self.gathering(new, knowledge, Path(folder or scratch)).run()
            return self.extended(new, wider)
        if knowledge:
            raise InputError("Classes are added by photos or by knowledge. Give one of them.")
        if not isinstance(names, Mapping):
            found = read_image_set(str(names))
            names = {n: found.refs[found.rows.labels == i] for i, n in enumerate(found.classes)}
        self.check_addable(new := list(map(str, names)))
        none = np.empty((0, self.linear.weights.shape[1]), np.float32)
        rows = [np.vstack([none, *self._encoded(inputs)]) for inputs in names.values()]
        labels = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        return self.with_examples(new, Rows(np.vstack(rows)), labels)

    def predict(
        self,
        inputs: Any,
        *,
        top: int = 1,
        only_classes: Names | None = None,
        method: str | None = None,
        unknown: float | None = None,
    ) -> pd.DataFrame:
        """Recognise images here and now, with no cluster.

        Parameters
        ----------
        inputs
            An image, or a sequence of them. An image is a path, a file's bytes, a PIL image, or a
            uint8 array: grey (height, width), or RGB or RGBA (height, width, channels). A model
            that was trained on your own features takes their rows.
        top
            How many answers an image gets. A multi-label model adds every label that is likely.
        only_classes
            The classes to choose among; by default the known and the new ones.
        method
            One of the methods in the results, in place of ``default``.
        unknown
            The share of the images of unlisted classes that are to be answered ``unknown``.

        Returns
        -------
        A row for each answer: `image` (its place in `inputs`), `rank`, `class`, `score` and a
        calibrated `probability`. The last two of an ``unknown`` are those of the best class.
        """
        predictor = self.predictor(only_classes, method=method, top=top, unknown=unknown)
        parts, done = [np.empty((0, predictor.width), ANSWER)], 0
        for rows in self._encoded(inputs):
            keys = tie_break_keys(np.arange(done, done := done + len(rows)))
            parts.append(predictor(self.scores(rows), keys))
        return predictor.table(np.arange(done), np.concatenate(parts))

    def explain(self, name: str) -> pd.DataFrame:
        """Return the nodes, attributes and similar classes that a known or new class draws on."""
        found = find_classes([name], self.knowledge.classes, "The explanation")
        model = self.with_new_classes(found) if self.knowledge.is_blank else self
        return model.method_set.explain(found)

    def scores(self, rows: np.ndarray) -> Scores:
        """Return all that a method may take of some rows of features."""
        return self.method_set.scores(self.linear.block_scores(rows), rows)

    def untrained(self, names: Names) -> list[str]:
        """Return those of `names` that it was not trained on, as it spells them."""
        listed = list_names(names, "--new-classes")
        spelled = match_names(listed, self.told, "The model")
        return [spelled.get(name, name) for name in listed if spelled.get(name) not in self.learnt]

    def gathering(
        self, new: Sequence[str], sources: "Knowledge | None", folder: Path
    ) -> "Gathering":
        """Return the step that learns of `new` classes, and of its own if it knows none."""
        from dkt.classify.knowledge.sources import Knowledge

        if self.multi_label:
            raise InputError("A multi-label model takes new classes from example photos alone.")
        start = self.classes if self.knowledge.is_blank else self.knowledge
        return (sources or Knowledge()).prepare(start, new, folder)

    def extended(self, new: Sequence[str], knowledge: ClassKnowledge) -> "Classifier":
        """Return it with `new` classes among its answers, given `knowledge` that covers them."""
        from dkt.classify.methods.tuning import tuned_on_sample

        model = replace(self, new_classes=tuple(dict.fromkeys([*self.new_classes, *new])))
        if not self.knowledge.is_blank:
            return replace(model, method_set=replace(self.method_set, facts=knowledge))
        method_set, mix = self.method_set.informed(knowledge)
        linear, weights = self.linear.mixed(mix), replace(self.weights, mix=mix)
        return replace(
            model, method_set=tuned_on_sample(method_set), linear=linear, weights=weights
        )

    def check_addable(self, new: Sequence[str]) -> None:
        """Refuse examples of no class, or of one that it has."""
        if not new or several_labels(new):
            raise InputError("Examples of new classes go in a folder for each class.")
        if old := match_names(new, self.learnt, "The model"):
            raise InputError(
                f"The model has {some(old)} already. For more photos of a class, train again."
            )

    def with_examples(self, new: Sequence[str], rows: Rows, labels: np.ndarray) -> "Classifier":
        """Return it with the `new` classes of some `rows`, whose `labels` count among those."""
        if len(empty := np.setdiff1d(range(len(new)), labels)):
            raise InputError(f"There is no usable photo of {some(new[i] for i in empty)}. Add one.")
        spelled = match_names(new, self.told, "The model")
        new, head, form = [spelled.get(n, n) for n in new], self.matrices.head, self.matrices.form
        if head is None:  # SVMs alone: a class is then a pattern of the known classes' scores
            form, held_out = "leaves_standard", self.method_set.reference.leaves_standard
            truth, kin = self.method_set.sample_labels, self.method_set.sample_kin
            head = fit_head(held_out, truth, classes=len(self.classes), groups=kin)
        if form != "features":
            parts = Rows(rows.data, rows.index).map("examples", self.scores)
            rows = Rows(np.vstack([part.leaves_standard for part in parts]))
        head, added = add_classes(head, rows, labels), [*self.matrices.added, *new]
        matrices = replace(self.matrices, head=head, form=form, added=added)
        new_classes = tuple(dict.fromkeys([*self.new_classes, *new]))
        return replace(self, matrices=matrices, new_classes=new_classes)

    def methods(self, classes: Sequence[str]) -> dict[tuple[str, str], Scorer]:
        """Return the methods for a choice among `classes`, which are in the order of `told`."""
        own, places = self.matrices, self._places(classes)
        head = own.head and Method(own.form, own.head.weights, own.head.bias)
        if set(own.added).intersection(classes):
            return {DEFAULT: head.take(places)} if head and places is not None else {}
        found: dict[tuple[str, str], Any] = self.method_set.methods(classes)
        if places is not None:
            if head and own.form == "features" and self.training.complete:
                found["head", "default"] = head.take(places)
            if own.baseline and (baseline := own.baseline.take(places)).reached.any():
                found = {("baseline", "default"): baseline} | found
            if own.shares:
                terms = [(share, found[name, "default"]) for name, share in own.shares.items()]
                return {DEFAULT: Sum(terms)} | found
        usual = found.get((self.method_set.default(classes), "default"))
        return {DEFAULT: usual} | found if usual else {}

    def made_of(self, classes: Sequence[str]) -> list[str]:
        """Return the names of the methods that ``default`` is made of, among `classes`."""
        if set(self.matrices.added).intersection(classes):
            return ["head"]
        shares = self._places(classes) is not None and list(self.matrices.shares)
        return shares or [self.method_set.default(classes)]

    def temperature(self, classes: Sequence[str], name: str = "default") -> float:
        """Return what makes logits of a method's scores of `classes`."""
        if name == "default":
            (name, *_) = self.made_of(classes)
            if self.matrices.shares and self._places(classes) is not None:
                return 1.0
        is_head = name == "one-vs-all" and not self.training.complete
        if is_head or name in ("head", "baseline"):
            return 1.0
        return self.method_set.temperature(classes, name)

    def predictor(
        self,
        only_classes: Names | None = None,
        *,
        method: str | None = None,
        top: int = 1,
        unknown: float | None = None,
    ) -> Predictor:
        """Resolve the options of `predict`, or refuse them."""
        wanted = check_answer_options(self.told, only_classes, top, unknown)
        wanted = wanted or {*self.classes, *self.new_classes}
        classes, name = [c for c in self.told if c in wanted], (method or "default").lower()
        methods, places = self.methods(classes), self._places(classes)
        if not methods and wanted.intersection(self.matrices.added):
            raise InputError(
                "Classes that were added by photos cannot compete with those added by name. Train "
                "with --new-classes FOLDER, and then add the names."
            )
        self.method_set.check_choice(classes, name, methods)
        parts = methods[name, "default"], min(top, len(classes)), self.temperature(classes, name)
        predictor, head = Predictor(classes, *parts, self.multi_label), self.matrices.head
        if unknown is None:
            return predictor
        if head and places is not None:
            familiarity = partial(_familiarity, head, self.matrices.form, places)
            floor = head.unknown_floor(unknown, places)
            return replace(predictor, floor=floor, familiarity=familiarity)
        floor = self.method_set.unknown_floor(classes, predictor.method, unknown)
        return replace(predictor, floor=floor)

    def __repr__(self) -> str:
        return (
            f"<Classifier of {len(self.classes):,} known and {len(self.new_classes)} new classes, "
            f"on {self.linear.weights.shape[1]:,} features, from {self.path}>"
        )

    def _places(self, classes: Sequence[str]) -> np.ndarray | None:
        """Return the rows of `classes` in the head, or None unless they are all `learnt`."""
        places = pd.Index(self.learnt).get_indexer(classes)
        return places if places.min() >= 0 else None

    def _encoded(self, inputs: Any) -> Iterator[np.ndarray]:
        """Yield the features of images, or of the user's own rows, a batch at a time."""
        encoder, width = self.encoder, self.linear.weights.shape[1]
        layout = Layout(_BATCH, self.linear.blocks, self.bits)
        side = encoder.side if isinstance(encoder, ImageEncoder) else None
        items = list_images(inputs) if side else checked_rows(inputs, width, self.path)
        for start in range(0, len(items), _BATCH):
            batch = items[start : start + _BATCH]
            batch = [pixels(item, side) for item in batch] if side else batch
            rows = encoder.encode(batch) if encoder else np.asarray(batch, np.float32)
            if layout.packing:  # so that the answers are those for a store of the same inputs
                rows = layout.features(layout.stored(rows)).astype(np.float32)
            yield rows


def _familiarity(head: Head, form: Form, among: np.ndarray, scores: Scores) -> np.ndarray:
    return head.familiarity(getattr(scores, form), among)


def load_classifier(path: str | Path | Classifier) -> Classifier:
    """Read a stored classifier whole, or refuse it if a part is missing."""
    if isinstance(path, Classifier):
        return path
    path = Path(path).absolute()
    attrs = FORMAT.check(path)
    with reading(path):
        root = read_group(path, "")
        ends = root["block_end"].values.tolist()
        blocks = dict(zip(axis_names(root, "block"), map(slice, [0, *ends], ends), strict=True))
        weights, bias, errors = (root[n].values for n in ("weights", "bias", "validation_error"))
        kinds, names = (root[name].values.astype(object) for name in ("kind", "name"))
        table = ClassifierTable(kinds, names, root["target"].values)
        method_set = MethodSet.from_datasets(partial(_named_group, path), table)
        training = attrs["training"]
        training = Training(**training | {"balance": (b := training["balance"]) and float(b)})
        read_group(path, "encoder")  # to call a missing one damage, and not a wrong path
        return Classifier(
            path,
            training,
            load_encoder(path),
            Linear(weights, bias, blocks, errors),
            StoredWeights(path, attrs["fingerprint"], bias),
            method_set,
            Matrices.read(path) if attrs["format_version"] > 1 else Matrices(),
            tuple(attrs.get("new_classes", ())),
            bits_of(path),
        )


def model_groups(
    linear: Linear, method_set: MethodSet, matrices: Matrices, training: Training, **attrs: Any
) -> dict[str, xr.Dataset]:
    """Return the groups of a classifier's store, but for its encoder's."""
    table = method_set.table
    root = xr.Dataset(
        {
            "weights": (("column", "feature"), linear.weights),
            "bias": (("column", "block"), linear.bias),
            "target": (("class", "column"), table.targets),
            "validation_error": (("epoch", "estimate"), linear.errors),
        },
        {
            "class": table.names[: table.leaves],
            "kind": ("column", table.kinds),
            "name": ("column", table.names),
            "block": list(linear.blocks),
            "block_end": ("block", [block.stop for block in linear.blocks.values()]),
            "epoch": np.arange(1, len(linear.errors) + 1),
            "estimate": ["mean", "last"],
        },
        attrs | {"training": as_json(training)},
    )
    return {"": root} | method_set.to_datasets() | matrices.to_datasets()


def as_json(training: Training) -> dict[str, Any]:
    """Return settings as they are stored. JSON has no infinity."""
    return asdict(training) | {"balance": training.balance and str(training.balance)}


def _named_group(path: Path, name: str) -> xr.Dataset:
    """Read a group. Knowledge is looked up by name, so each of its axes must have its names."""
    group = read_group(path, name)
    for axis in set(group.dims) - {"edge"} if name.startswith("knowledge") else ():
        axis_names(group, axis)
    return group
