"""Fisher vectors (Perronnin, Sanchez and Mensink, 2010), and the Gaussian mixture behind them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dkt.classify.encoders.affine import Affine
from dkt.core.jit import kernel
from dkt.core.simd import LANES, any_greater, fma, largest, load, maximum, splat, store

NEGLIGIBLE = math.log(1e-5)
"""A Gaussian this much less likely than a descriptor's best one gets no share of it."""

_BLOCK = 240  # descriptors whose likelihoods stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Mixture:
    """Gaussians with diagonal covariance. Their number and dimension are multiples of 8.

    Attributes
    ----------
    weights
        (gaussians,)
    means, variances
        (gaussians, dimensions)
    """

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @cached_property
    def _log_density(self) -> Affine:
        """The map from [x, x^2] to log(weight * density), up to a constant."""
        means, precisions = self.means.astype(float), 1 / self.variances.astype(float)
        constant = np.log(self.weights) + (np.log(precisions) - means**2 * precisions).sum(1) / 2
        return Affine(np.hstack([means * precisions, -precisions / 2]).T, constant)

    def moments(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means over `points` of q, q x and q x^2, for each Gaussian's posterior q."""
        gaussians, dimensions = self.means.shape
        sums = np.zeros((gaussians, 2 * dimensions + 1), np.float32)
        points = np.ascontiguousarray(points, np.float32)
        for start in range(0, len(points), _BLOCK):
            powers = _powers(points[start : start + _BLOCK])
            _add_moments(self._log_density(powers), powers, sums)
        sums /= len(points)
        return sums[:, -1:], sums[:, :dimensions], sums[:, dimensions:-1]


def fisher_vector(points: np.ndarray, mixture: Mixture) -> np.ndarray:
    """The improved Fisher vector of (n, dimensions) points: 2 x gaussians x dimensions values.

    With posteriors q, weights p and z = (x - mean) / deviation, these are mean(q z) / sqrt(p)
    and then mean(q (z^2 - 1)) / sqrt(2 p), after a signed square root and L2 normalisation.
    """
    share, first, second = mixture.moments(points)
    weights, means, variances = mixture.weights[:, None], mixture.means, mixture.variances
    shift = first - means * share
    spread = (second - means * (first + shift)) / variances - share
    vector = np.concatenate([shift / np.sqrt(variances * weights), spread / np.sqrt(2 * weights)])
    size = np.abs(vector)
    return np.copysign(np.sqrt(size / size.sum()), vector).ravel()


def fit_mixture(points: np.ndarray, means: np.ndarray, *, rounds: int = 15) -> Mixture:
    """Fit a mixture by expectation maximisation, starting from the given means."""
    variance = points.var(axis=0)
    floor = 0.01 * variance + 1e-4 * variance.max()  # flat patches would collapse a Gaussian
    weights = np.full(len(means), 1 / len(means), np.float32)
    mixture = Mixture(weights, means, np.tile(variance / 2 + floor, (len(means), 1)))
    prior = np.float32(1 / len(points))  # one more point, which keeps an empty Gaussian in place
    for _ in range(rounds):
        share, first, second = mixture.moments(points)
        share = share + prior
        means = (first + prior * mixture.means) / share
        squares = (second + prior * (mixture.means**2 + mixture.variances)) / share
        mixture = Mixture(share.ravel() / share.sum(), means, np.maximum(squares - means**2, floor))
    return mixture


@kernel
def _powers(points: np.ndarray) -> np.ndarray:
    count, dimensions = points.shape
    powers = np.empty((count, 2 * dimensions), np.float32)
    for point in range(count):
        for d in range(0, dimensions, LANES):
            x, at = load(points, point * dimensions + d), point * powers.shape[1] + d
            store(powers, at, x)
            store(powers, at + dimensions, x * x)
    return powers


@kernel
def _add_moments(log_densities: np.ndarray, powers: np.ndarray, sums: np.ndarray) -> None:
    """Add each row of `powers`, and a 1, to the `sums` of the few Gaussians that share it."""
    gaussians, width = sums.shape
    likely, shares = np.empty(gaussians + 1, np.intp), np.empty(gaussians, np.float32)
    starts = np.empty(gaussians, np.uintp)
    for point in range(len(powers)):
        row = log_densities[point]
        highest = load(row, 0)
        for start in range(LANES, gaussians, LANES):
            highest = maximum(highest, load(row, start))
        best = largest(highest)

        # Listing the vectors first spares a branch that the processor could not predict.
        least, vectors, count = np.float32(best + NEGLIGIBLE), 0, 0
        for start in range(0, gaussians, LANES):
            starts[np.uintp(vectors)] = start
            vectors += any_greater(load(row, start), splat(least))
        for vector in range(vectors):
            for lane in range(LANES):
                gaussian = starts[vector] + np.uintp(lane)
                likely[np.uintp(count)] = gaussian
                count += row[gaussian] > least

        whole = np.float32(0)
        for i in range(count):
            shares[i] = np.exp(row[likely[i]] - best)
            whole += shares[i]
        for i in range(count):
            posterior, at = shares[i] / whole, likely[i] * width
            for j in range(0, width - 1, LANES):
                term = load(powers, point * (width - 1) + j)
                store(sums, at + j, fma(splat(posterior), term, load(sums, at + j)))
            sums[likely[i], width - 1] += posterior
