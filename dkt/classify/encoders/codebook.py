"""The paper's features (Table 2): descriptors, projected by PCA, then coded and pooled."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from dkt.classify.encoders.affine import Affine
from dkt.classify.encoders.base import ImageEncoder, Item, nothing_readable
from dkt.classify.encoders.fisher import Mixture, fisher_vector, fit_mixture
from dkt.classify.encoders.sift import LENGTH, Sampling, describe
from dkt.classify.encoders.words import Pyramid, bag_of_words, count_cells, llc
from dkt.core.errors import InputError, leave_out_unreadable
from dkt.core.keys import fingerprint
from dkt.io.image_sets import ImageSet
from dkt.io.images import image_size, read_image
from dkt.io.paths import stamps

if TYPE_CHECKING:
    from dkt.runtime.stage import Stage

DIMENSIONS = 64
GAUSSIANS = 256
WORDS = 1000
WORD_DIMENSIONS = 32  # the leading ones, where the last two are a position
DESCRIPTORS_AN_IMAGE = 100
KINDS = ("fisher+llc", "fisher", "llc", "bow-spm", "bow")
"""The rows of Table 2. Each names its blocks; `bow` is on grey SIFT, the others on rgSIFT."""

_SAMPLE_UNIT = 128
_PYRAMIDS: dict[str, Pyramid] = {
    "llc": ((1, 1), (2, 2), (4, 4)),
    "bow-spm": ((1, 1), (2, 2), (1, 3)),
    "bow": ((1, 1),),
}
_DIMS = {
    "centre": ("descriptor",),
    "projection": ("descriptor", "dimension"),
    "words": ("word", "word_dimension"),
    "weights": ("gaussian",),
    "means": ("gaussian", "dimension"),
    "variances": ("gaussian", "dimension"),
}


@dataclass(frozen=True, eq=False)
class Codebook(ImageEncoder):
    """Encodes images as one of `KINDS`, once it has the `arrays` that `fit_arrays` returns."""

    tag = "codebook"
    names = KINDS
    sample_rows = 1024
    sample_bytes = sample_rows * DESCRIPTORS_AN_IMAGE * (3 * LENGTH * 2 + 8)
    kind: str
    sampling: Sampling
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def named(cls, name: str, image_size: int | None = None) -> Self | None:
        for kind in KINDS:
            if sorted(kind.split("+")) == sorted(name.lower().split("+")):
                if image_size is not None:
                    raise InputError("--image-size is for a network. Add --encoder dinov2.")
                return cls((), kind, Sampling.suited_to(300), {})
        return None

    def fit(self, known: ImageSet, seed: int = 0, folder: Path | None = None) -> Self:
        from dkt.runtime.stage import Unit

        suited, items = self._suit(known)
        each = max(DESCRIPTORS_AN_IMAGE, 10_000 // len(items))
        sample = partial(suited._sample, each, seed)

        def learn(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
            descriptors = np.concatenate([part["descriptors"] for part in parts])
            centres = np.concatenate([part["centres"] for part in parts])
            if not len(descriptors):
                raise nothing_readable(known)
            return fit_arrays(descriptors, centres, suited.sampling.position, seed)

        if folder is None:
            return replace(suited, arrays=learn([sample(items)]))
        with suited._stage(known, seed, folder) as stage:
            starts = range(0, len(items), _SAMPLE_UNIT)
            units = [Unit(f"sample {i}", items[i : i + _SAMPLE_UNIT], i) for i in starts]
            arrays = stage.step("arrays", lambda: learn(stage.map(sample, units)), count=0)
            for unit in units:
                stage.drop(unit.identity)
        return replace(suited, arrays=arrays)

    def recall(self, known: ImageSet, seed: int, folder: Path) -> Self | None:
        suited, _ = self._suit(known)
        arrays = suited._stage(known, seed, folder).saved("arrays")
        return replace(suited, arrays=arrays) if arrays else None

    def _suit(self, known: ImageSet) -> tuple[Self, list[Item]]:
        """Take the sampling that suits the median size of the first images, and list the sample."""
        sides = []
        for ref in known.refs[:_SAMPLE_UNIT]:
            with suppress(InputError):  # extraction names it
                sides.append(max(image_size(ref)))
        sampling = Sampling.suited_to(int(np.median(sides))) if sides else self.sampling
        items = [Item(row, ref) for row, ref in enumerate(known.refs[: self.sample_rows])]
        return replace(self, sampling=sampling), items

    def _stage(self, known: ImageSet, seed: int, folder: Path) -> "Stage":
        from dkt.runtime.stage import Stage

        names, refs = known.rows.names[: self.sample_rows], known.refs[: self.sample_rows]
        images = fingerprint(names, [s or str(r) for r, s in zip(refs, stamps(refs), strict=True)])
        return Stage("codebook", folder, [self.kind == "bow", self.sampling, seed, images])

    def _sample(self, each: int, seed: int, items: Sequence[Item]) -> dict[str, np.ndarray]:
        colour = self.kind != "bow"
        samples = [np.empty((0, 3 * LENGTH if colour else LENGTH), np.float16)]
        places = [np.empty((0, 2), np.float32)]
        for item in items:
            try:
                image = read_image(item.ref, at_least=self.side)
            except InputError as error:
                leave_out_unreadable(item, error)
                continue
            descriptors, centres = describe(image, self.sampling, colour=colour)
            chosen = np.random.default_rng([seed, item.row]).permutation(len(descriptors))[:each]
            samples.append(descriptors[chosen].astype(np.float16))
            places.append(centres[chosen])
        return {"descriptors": np.concatenate(samples), "centres": np.concatenate(places)}

    @property
    def design(self) -> str:
        return self.kind

    @property
    def memory(self) -> int:
        return 80 * 2**20  # a photo being decoded, its descriptors, and the compiled kernels

    @property
    def side(self) -> int:
        return self.sampling.side

    @property
    def blocks(self) -> dict[str, slice]:
        means, words = GAUSSIANS * DIMENSIONS, WORDS
        if self.arrays:
            means, words = self.arrays["means"].size, len(self.arrays["words"])
        blocks, start = {}, 0
        for name in self.kind.split("+"):
            width = 2 * means if name == "fisher" else count_cells(_PYRAMIDS[name]) * words
            blocks[name], start = slice(start, start + width), start + width
        return blocks

    @cached_property
    def mixture(self) -> Mixture:
        """The Gaussians of the Fisher vector."""
        return Mixture(self.arrays["weights"], self.arrays["means"], self.arrays["variances"])

    @cached_property
    def _components(self) -> Affine:
        projection = self.arrays["projection"]
        return Affine(projection, -(self.arrays["centre"] @ projection))

    def project(self, descriptors: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """The points that are coded: principal components, and then any position."""
        points = self._components(descriptors)[:, : self.mixture.means.shape[1]]
        return _with_position(points, centres, self.sampling.position)

    def encode(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        words, rows = self.arrays["words"], np.empty((len(inputs), self.width), np.float32)
        for row, image in zip(rows, inputs, strict=True):
            descriptors, centres = describe(image, self.sampling, colour=self.kind != "bow")
            points = self.project(descriptors, centres)
            for name, block in self.blocks.items():
                if name == "fisher":
                    row[block] = fisher_vector(points, self.mixture)
                else:
                    pool = llc if name == "llc" else bag_of_words
                    leading = np.ascontiguousarray(points[:, : words.shape[1]])
                    row[block] = pool(leading, centres, words, _PYRAMIDS[name])
        return rows

    def _parameters(self) -> xr.Dataset:
        values = {field: getattr(self.sampling, field.name) for field in fields(Sampling)}
        sampling = {field.name: value for field, value in values.items() if value != field.default}
        arrays = {name: (dims, self.arrays[name]) for name, dims in _DIMS.items()}
        attrs = {"kind": self.kind, **sampling, "bins": [*self.sampling.bins]}
        return xr.Dataset(arrays, attrs=attrs)

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> Self:
        attrs: dict[str, Any] = dataset.attrs | {"bins": tuple(dataset.attrs["bins"])}
        sampling = Sampling(**{f.name: attrs[f.name] for f in fields(Sampling) if f.name in attrs})
        arrays = {name: np.ascontiguousarray(dataset[name], np.float32) for name in _DIMS}
        return cls(tuple(attrs["classes"]), attrs["kind"], sampling, arrays)


def _with_position(points: np.ndarray, centres: np.ndarray, weight: float) -> np.ndarray:
    """Put x and y in the last two columns (Sanchez, Perronnin and de Campos, 2012)."""
    if weight:
        points[:, -2:] = (centres - 0.5) * weight
    return points


def fit_arrays(
    descriptors: np.ndarray, centres: np.ndarray, position: float, seed: int
) -> dict[str, np.ndarray]:
    """Fit the PCA, the words and the mixture to a sample, with the same result on any threads."""
    from sklearn.cluster import KMeans  # slow to import, and not needed to encode

    rng = np.random.default_rng(seed)
    order = rng.permutation(max(len(descriptors), 4 * WORDS)) % len(descriptors)
    sample, leading = descriptors[order], WORD_DIMENSIONS if position else DIMENSIONS
    centre = sample.mean(axis=0, dtype=float).astype(np.float32)
    sample = sample - centre
    with threadpool_limits(1):
        axes = np.linalg.eigh((sample.T @ sample).astype(float)).eigenvectors
        projection = np.ascontiguousarray(axes[:, : -DIMENSIONS - 1 : -1], np.float32)
        points = _with_position(sample @ projection, centres[order], position)
        # A trace of noise gives k-means enough distinct points, however plain the images are.
        points += 1e-3 * rng.standard_normal(points.shape, np.float32)
        kmeans = KMeans(WORDS, init=points[:WORDS, :leading], max_iter=10)
        words = means = kmeans.fit(points[:, :leading]).cluster_centers_
        if position:
            kmeans = KMeans(GAUSSIANS, init=points[:GAUSSIANS], max_iter=3)
            means = kmeans.fit(points).cluster_centers_
        mixture = fit_mixture(points, means[:GAUSSIANS])
    fitted = centre, projection, words, mixture.weights, mixture.means, mixture.variances
    return dict(zip(_DIMS, fitted, strict=True))
