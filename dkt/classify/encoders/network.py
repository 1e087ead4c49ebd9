"""Features from a pretrained network, and a mentor that matches images with classes' names."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import xarray as xr

from dkt.classify.encoders.base import Encoder, ImageEncoder
from dkt.core.errors import InputError
from dkt.io.image_sets import ImageSet
from dkt.io.images import read_image
from dkt.io.masks import hidden_folder, masked, unmasked
from dkt.io.paths import FileRef, stamp
from dkt.networks import run
from dkt.networks.convert import embed_texts, in_int8, open_network, remembered
from dkt.networks.specs import Spec, find_spec, words_of

logger = logging.getLogger(__name__)

_PROBE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
_ALIKE = 0.995  # a cosine that leaves room for another processor or resizing library
_PRECISIONS = "float32", "int8"
MOST_NOISE = 0.01  # what `noise_share` may be for int8 to be chosen
_CHECKED_SHARE, _FEWEST_CHECKED, _MOST_CHECKED = 1 / 6, 4, 16  # few enough for int8 to repay it


@dataclass(frozen=True, eq=False)
class Network(ImageEncoder):
    """Encodes an image by the network that `spec` names, whose weights have `checksum`.

    Attributes
    ----------
    probe
        What it made of one fixed image in float32, which shows a change that the checksum does not
        cover, such as another preprocessing. dkt 0.1 stored none.
    held
        The network, unless it has yet to be found by its name.
    recorded
        The fingerprint that it was stored with, which a masked name would not give again.
    precision
        ``float32`` or ``int8``. Their features are close, but are never mixed.
    is_open
        Whether it is in float32 only until `suited` has seen some photos.
    """

    tag = "network"
    names = ("dinov2", "siglip", "hf:NAME", "hf:FOLDER")
    spec: Spec
    checksum: str
    columns: int
    probe: np.ndarray | None = None
    held: run.Network | None = None
    recorded: str | None = None
    precision: str = "float32"
    is_open: bool = False

    @classmethod
    def named(cls, name: str, image_size: int | None = None) -> Self | None:
        stem, _, precision = name.rpartition("@")
        is_given = (precision := precision.lower()) in _PRECISIONS
        spec = find_spec(stem if is_given else name, "states")
        if spec is None or spec.task == "boxes":
            return None
        exact = cls.of(spec if image_size is None else spec.at_size(image_size))
        return exact._at(precision) if is_given else replace(exact, is_open=True)

    @classmethod
    def of(cls, spec: Spec) -> Self:
        """Fetch and convert a network, unless that has been done."""
        if folder := hidden_folder(spec.name):
            if not Path(folder).is_dir():
                raise InputError(
                    f"The model was made with a network in a folder called {folder}, and does not "
                    "say where that is. Put it, or a link to it, in the current folder."
                )
            spec = replace(spec, name=str(Path(folder).resolve()))
        network = open_network(spec)
        # A copy runs, so that its memory is freed again.
        probe = remembered(network, _PROBE, lambda: replace(network)(_PROBE)[0])
        return cls((), spec, network.weights, len(probe), probe, network)

    def allows(self, other: Encoder) -> bool:
        precisions = _PRECISIONS if self.is_open else [self.precision]
        return any(replace(self, precision=p).fingerprint == other.fingerprint for p in precisions)

    def suited(self, images: ImageSet, earlier: str | None) -> Self:
        """Return it in int8 if that blurs a few of the `images` little. A store keeps its own."""
        from dkt.classify.encoders.sets import mixing_order  # a stored model needs no Dask

        if not self.is_open:
            return self
        exact = self._at("float32")
        if earlier == exact.fingerprint or not in_int8(self.network):
            return exact
        quick = self._at("int8")
        if earlier == quick.fingerprint:
            return quick
        count = int(np.clip(_CHECKED_SHARE * len(images.rows), _FEWEST_CHECKED, _MOST_CHECKED))
        refs = images.refs[mixing_order(images.rows, 0)[: 2 * count]].tolist()
        key = count, [(str(ref), stamp(ref)) for ref in refs]
        with suppress(InputError):
            noise = remembered(self.network, key, lambda: _measure(exact, quick, refs, count))
            chosen = quick if noise <= MOST_NOISE else exact
            logger.info(
                "%s runs in %s: on these photos, the noise of int8 is %.2f%%, and may be %.0f%%.",
                *(self.spec, chosen.precision, 100 * noise, 100 * MOST_NOISE),
            )
            return chosen
        return exact

    def _at(self, precision: str) -> Self:
        """Return one that was just opened, in float32, in the given precision for good."""
        if not (network := in_int8(self.network) if precision == "int8" else self.network):
            raise InputError(
                f"{self.spec} cannot run in int8, which is for transformers that convert to ONNX. "
                "Omit @int8."
            )
        return replace(self, held=network, precision=precision, is_open=False)

    @cached_property
    def network(self) -> run.Network:
        """What it runs."""
        if self.held:
            return self.held
        now = self.of(self.spec)
        assert now.probe is not None
        is_alike = self.probe is None or (
            now.width == self.width and self.probe @ now.probe > _ALIKE
        )
        if now.checksum != self.checksum or not is_alike:
            raise InputError(
                f"The weights or settings of {self.spec} have changed since the features were "
                "made. Restore them, or extract the features and train again."
            )
        return now._at(self.precision).network

    @cached_property
    def fingerprint(self) -> str:
        return self.recorded or super().fingerprint

    @property
    def cache_key(self) -> object:
        return self.fingerprint, None if self.probe is None else self.probe.round(3).tolist()

    @property
    def memory(self) -> int:
        return self.network.memory

    @property
    def side(self) -> int:
        return max(512, 2 * (self.spec.size or 0))

    @property
    def blocks(self) -> dict[str, slice]:
        return {"network": slice(0, self.columns)}

    def encode(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        rows = [features for (features,) in self.network.map(inputs)]
        return np.array(rows, np.float32).reshape(-1, self.columns)

    @contextmanager
    def placed(self, folder: Path) -> Iterator[Self]:
        with self.network.placed(folder) as network:
            yield replace(self, held=network)

    def check_exportable(self) -> None:
        if not self.network.file:
            raise InputError(
                f"{self.spec} cannot be converted to ONNX, so a model on it cannot be exported. "
                "Train with --encoder dinov2."
            )

    def to_onnx(self) -> bytes:
        self.check_exportable()
        return self.network.read()

    def belongings(self) -> dict[str, xr.Dataset]:
        spec = replace(self.spec, name=masked(self.spec.name))
        groups = {"encoder": self.to_dataset().assign_attrs(name=spec.name)}
        try:
            if self.network.file:
                groups[run.GROUP] = replace(self.network, spec=spec).to_dataset()
        except InputError as error:
            logger.warning("The model lacks its network, and needs it to encode images: %s", error)
        return groups

    def at_home(self, path: Path) -> Self:
        return replace(self, held=run.Network.held_by(path))

    def _parameters(self) -> xr.Dataset:
        attrs = {"name": self.spec.name, "checksum": self.checksum, "width": self.width}
        if self.spec != Spec(self.spec.name, "states"):
            attrs |= {"task": self.spec.task, "image_size": self.spec.size}
        if self.precision != "float32":
            attrs["precision"] = self.precision
        return xr.Dataset(attrs=attrs)

    def to_dataset(self) -> xr.Dataset:
        probe = {} if self.probe is None else {"probe": ("feature", self.probe)}
        return super().to_dataset().assign(probe)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        attrs, probe = dataset.attrs, dataset["probe"].to_numpy() if "probe" in dataset else None
        spec = Spec(unmasked(attrs["name"]), attrs.get("task", "states"), attrs.get("image_size"))
        if (precision := attrs.get("precision", "float32")) not in _PRECISIONS:
            raise InputError(f"{spec} was run in {precision}, which is unknown. Upgrade dkt.")
        recorded = attrs.get("fingerprint")
        return cls((), spec, attrs["checksum"], attrs["width"], probe, None, recorded, precision)


def noise_share(exact: np.ndarray, rounded: np.ndarray) -> float:
    """Return how far rows move by rounding, over how far each is from the nearest that differs.

    Distances are squared. So the more alike the photos, the less rounding they can take.

    >>> rows = np.array([[0.0], [1.0], [1.0]])
    >>> noise_share(rows, rows + 0.5), noise_share(rows[1:], rows[1:])
    (0.25, inf)
    """
    distances = np.square(exact[:, None] - exact).sum(axis=2)
    nearest = np.median(np.where(distances > 0, distances, np.inf).min(axis=1))
    noise = np.square(rounded - exact).sum(axis=1).mean()
    return float(noise / nearest) if np.isfinite(nearest) else np.inf


def _measure(exact: Network, quick: Network, refs: Sequence[FileRef], count: int) -> np.ndarray:
    """Return the `noise_share` of the first `count` readable photos."""
    networks = replace(exact.network), replace(quick.network)  # copies, to be freed again
    rows: list[list[np.ndarray]] = []
    for ref in refs:
        with suppress(InputError):  # the run itself reports it
            if len(rows) < count:
                image = read_image(ref, at_least=exact.side)
                rows.append([network(image)[0] for network in networks])
    if len(rows) < 2:
        raise InputError("There are too few photos to compare.")
    return np.array(noise_share(*np.swapaxes(rows, 0, 1)))


@dataclass(frozen=True)
class TextMentor:
    """An image-text model. Its logits are ``scale * image_rows @ class_rows.T + bias``.

    Attributes
    ----------
    images
        Encodes the images, to rows of unit length.
    """

    images: Network

    @classmethod
    def named(cls, name: str) -> Self:
        """Open ``siglip``, ``hf:NAME`` or ``hf:FOLDER``."""
        spec = find_spec(name, "embedding")
        if spec is None or spec.task != "embedding":
            raise InputError(
                f"{name} does not match images with text. Give --mentor siglip, or hf:NAME or "
                "hf:FOLDER for a model like CLIP."
            )
        return cls(Network.of(spec))

    @property
    def scale(self) -> float:
        """The inverse of its temperature."""
        return self.images.network.scale

    @property
    def bias(self) -> float:
        """The offset of a model that scores by sigmoids; otherwise 0."""
        return self.images.network.bias

    def classes(
        self, names: Sequence[str], descriptions: Mapping[str, str] | None = None
    ) -> np.ndarray:
        """Return float32 (len(names), width), of unit length, from names and any descriptions."""
        texts = [caption(name, (descriptions or {}).get(name, "")) for name in names]
        return embed_texts(self.images.spec, texts)


def caption(name: str, description: str = "") -> str:
    """Return the text that stands for a class.

    >>> caption("Arctic_fox/white-morph")
    'a photo of an arctic fox white morph.'
    >>> caption("RedFox", "Rusty, with a bushy tail.")
    'a photo of a red fox, rusty, with a bushy tail.'
    """
    words = ", ".join(filter(None, [words_of(name), words_of(description.lower())]))
    return f"a photo of {'an' if words.startswith(tuple('aeiou')) else 'a'} {words}."
