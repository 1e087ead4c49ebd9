"""What all encoders share, and finding one by its name or in a store.

A stored model needs its encoder to predict, so no encoder imports Dask before it is fitted.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xarray as xr

from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.io.image_sets import ImageSet
from dkt.io.images import read_image
from dkt.io.paths import FileRef
from dkt.store.features import bits_of
from dkt.store.format import read_group, reading
from dkt.store.places import Place, place_of

ENCODERS = {
    "network": "dkt.classify.encoders.network:Network",  # first, as the next imports numba
    "codebook": "dkt.classify.encoders.codebook:Codebook",
    "scaling": "dkt.classify.encoders.scaling:Scaling",
}
"""Where each kind of encoder is defined, by the tag under which it is stored."""

DEFAULT_NAME = "fisher+llc"


@dataclass(frozen=True, eq=False)
class Encoder(ABC):
    """Turns images, or users' own features, into the rows that classifiers see.

    Attributes
    ----------
    tag
        Its key in `ENCODERS`.
    names
        What users may ask for, as a message lists it.
    sample_rows, sample_bytes
        The most rows that `fit` reads, and the disk that it needs meanwhile.
    classes
        The classes whose rows it was fitted on.
    """

    tag: ClassVar[str]
    names: ClassVar[tuple[str, ...]] = ()
    sample_rows: ClassVar[int] = 0
    sample_bytes: ClassVar[int] = 0
    classes: tuple[str, ...]

    @classmethod
    def named(cls, name: str, image_size: int | None = None) -> Self | None:
        """The encoder that `name` asks for, yet to be fitted; None if it is of another kind."""
        return None

    def fit(self, known: Any, seed: int = 0, folder: Path | None = None) -> Self:
        """Fit to the first rows of `known`, a mixed set. Long work is kept in `folder`."""
        return self

    def recall(self, known: Any, seed: int, folder: Path) -> Self | None:
        """What `fit` would return; None if it has long work to do. This writes nothing."""
        return self.fit(known, seed)

    @property
    def design(self) -> str:
        """Equal for two encoders that one name asks for, whatever they were fitted on."""
        return self.fingerprint

    def allows(self, other: "Encoder") -> bool:
        """Whether `other` is what the name that gave this one may come to."""
        return self.design == other.design

    def suited(self, images: ImageSet, earlier: str | None) -> Self:
        """Return it as it is best run on `images`, or on a store with the `earlier` fingerprint."""
        return self

    @property
    def cache_key(self) -> object:
        """What must be the same for rows that it made earlier to be used again."""
        return self.fingerprint

    @property
    def memory(self) -> int:
        """The bytes that a task needs in order to encode, besides the rows that it returns."""
        return 0

    @property
    @abstractmethod
    def blocks(self) -> dict[str, slice]:
        """The columns of each kind of feature. A row's part in each has a length of about 1."""

    @abstractmethod
    def encode(self, inputs: Any) -> np.ndarray:
        """float32 (len(inputs), width) for a sequence of RGB uint8 images, or of feature rows."""

    @abstractmethod
    def _parameters(self) -> xr.Dataset:
        """All that `encode` depends on."""

    @classmethod
    @abstractmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        """The inverse of `to_dataset`."""

    @property
    def width(self) -> int:
        """The number of features."""
        return max(block.stop for block in self.blocks.values())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two encoders if and only if they give the same features."""
        parameters = self._parameters()
        arrays = {name: array.to_numpy() for name, array in parameters.items()}
        return fingerprint(self.tag, parameters.attrs, arrays)

    def to_dataset(self) -> xr.Dataset:
        """The `encoder` group of a feature store or a model."""
        return self._parameters().assign_attrs(
            encoder=self.tag, classes=list(self.classes), fingerprint=self.fingerprint
        )

    def belongings(self) -> dict[str, xr.Dataset]:
        """The groups that a model holds and a feature store does not, or not in this form."""
        return {}

    def at_home(self, path: Path) -> Self:
        """Return it with the `belongings` that the store or model at `path` has."""
        return self

    def placed(self, folder: Path) -> AbstractContextManager[Self]:
        """Yield it for workers, with any file that they need in `folder`."""
        return nullcontext(self)

    def check_exportable(self) -> None:
        """Refuse an encoder that cannot be part of an ONNX file."""
        raise InputError(
            "Only a model on a pretrained network can be exported: ONNX has no SIFT or Fisher "
            "vectors, and your own features are made outside dkt. Train with --encoder dinov2."
        )

    def to_onnx(self) -> bytes:
        """Return the graph from ``image`` to ``features``, if it passes `check_exportable`."""
        raise NotImplementedError

    def export(
        self,
        path: Path,
        classes: Sequence[str],
        weights: np.ndarray,
        bias: np.ndarray,
        *,
        temperature: float = 1.0,
        multilabel: bool = False,
    ) -> None:
        """Write a classifier as ONNX. Its logits are (weights @ row + bias) / temperature.

        Its probabilities are their softmax, or with `multilabel` the sigmoid of each.
        """
        from dkt.networks.export import export_classifier

        self.check_exportable()
        head = weights / temperature, bias / temperature
        export_classifier(self.to_onnx(), path, classes, *head, multilabel=multilabel)


class ImageEncoder(Encoder):
    """An encoder of images."""

    @property
    @abstractmethod
    def side(self) -> int:
        """The pixels a side that it has use for: a larger image need not be decoded whole."""


class Item(NamedTuple):
    """An image as a stage takes it, with its `row`.

    If it was encoded `earlier`, that is the chunk's file, checksum and bits, and its place there.
    """

    row: int
    ref: FileRef
    earlier: tuple[Place, int, int, int] | None = None

    def __str__(self) -> str:
        return str(self.ref)


def nothing_readable(images: ImageSet) -> InputError:
    """Return what to raise when no image of a set could be read."""
    try:
        read_image(images.refs[0])
    except InputError as error:
        return InputError(f"{images.source}: its images cannot be read. The first is {error}")
    return InputError(f"{images.source}: its images cannot be read where the workers run.")


def find_encoder(name: str | None, image_size: int | None = None) -> Encoder:
    """Return the encoder of images that a user asks for, yet to be fitted."""
    names: list[str] = []
    for kind in map(pkgutil.resolve_name, ENCODERS.values()):
        if encoder := kind.named(name or DEFAULT_NAME, image_size):
            return encoder
        names += kind.names
    raise InputError(f"There are no {name!r} features. Choose one of: {', '.join(names)}.")


def load_encoder(path: str | Place) -> Encoder | None:
    """Return the encoder of a store or model, or None if its features were stored as they came."""
    path = place_of(path)
    if not (path / "encoder").exists():
        raise InputError(
            f"{path} has no codebook: it is damaged, or is neither a feature store nor a model of "
            "dkt classify. Give a whole one."
        )
    dataset = read_group(path, "encoder")
    if (tag := dataset.attrs.get("encoder")) is None:
        return None
    if tag not in ENCODERS:
        raise InputError(f"{path} has an unknown encoder, {tag}. Upgrade dkt.")
    with reading(path):
        encoder = pkgutil.resolve_name(ENCODERS[tag]).from_dataset(dataset)
        return encoder.at_home(path) if isinstance(path, Path) else encoder


def encoder_groups(path: Place) -> dict[str, xr.Dataset]:
    """Return the groups in which a model holds the encoder of the store or model at `path`."""
    encoder = load_encoder(path)
    groups = {"encoder": read_group(path, "encoder")} | (encoder.belongings() if encoder else {})
    return groups | {"encoder": groups["encoder"].assign_attrs(bits=bits_of(path))}
