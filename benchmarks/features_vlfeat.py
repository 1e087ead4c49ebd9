"""VLFeat's dense SIFT and Fisher vectors, through ctypes. Needs Debian's libvlfeat-dev."""

import ctypes
import ctypes.util

import numpy as np
from PIL import Image
from sklearn.cluster import KMeans

from dkt.classify.encoders.fisher import Mixture, fisher_vector


class DsiftFilter(ctypes.Structure):
    """The head of VLFeat's VlDsiftFilter, whose accessors are inline and so not exported."""

    _fields_ = (
        ("geometry", ctypes.c_int * 13),
        ("flat_window", ctypes.c_int),
        ("window_size", ctypes.c_double),
        ("count", ctypes.c_int),
        ("length", ctypes.c_int),
        ("frames", ctypes.POINTER(ctypes.c_double)),
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    )


vl = ctypes.CDLL(ctypes.util.find_library("vl"))
vl.vl_dsift_new_basic.restype = ctypes.POINTER(DsiftFilter)


def address(array):
    assert array.dtype == np.float32
    assert array.flags.c_contiguous
    return ctypes.c_void_p(array.ctypes.data)


def dense_sift(planes, step, size, window):
    """(n, 128 a plane) descriptors with a flat window, and their centres from 0 to 1."""
    height, width = planes[0].shape
    handle = vl.vl_dsift_new_basic(width, height, step, size)
    dsift = handle.contents
    dsift.flat_window, dsift.window_size = 1, window
    descriptors = np.empty((dsift.count, len(planes), 128), np.float32)
    for channel, plane in enumerate(planes):
        vl.vl_dsift_process(handle, address(plane))
        descriptors[:, channel] = np.ctypeslib.as_array(dsift.descriptors, (dsift.count, 128))
    centres = (np.ctypeslib.as_array(dsift.frames, (dsift.count, 4))[:, :2] + 0.5) / (width, height)
    vl.vl_dsift_delete(handle)
    return descriptors.reshape(len(descriptors), -1), centres.astype(np.float32)


def describe(photo):
    """(n, 130): grey SIFT with a step of 4 and cells of 8, at seven sizes, and then x and y."""
    grey, found = Image.fromarray(photo).convert("L").convert("F"), []
    for scale in 2 ** -np.arange(0, 3.5, 0.5):
        size = [int(np.ceil(side * scale)) for side in grey.size]
        if min(size) > 24:
            plane = np.asarray(grey.resize(size, Image.Resampling.BICUBIC)) / 255
            descriptors, centres = dense_sift([plane], 4, 8, 2.0)
            descriptors /= np.maximum(np.linalg.norm(descriptors, axis=1, keepdims=True), 1e-5)
            found.append(np.c_[descriptors, centres - 0.5])
    return np.concatenate(found)


def sample_of(photos):
    """256,000 descriptors, as many from each photo."""
    rng, each = np.random.default_rng(0), -(-256_000 // len(photos))
    return np.concatenate([d[rng.permutation(len(d))[:each]] for d in map(describe, photos)])


class Recipe:
    """The experiments of VLFeat's apps/recognition for Caltech-101: `fv`, or with `xy`, `fv-aug`.

    PCA to 80 dimensions, 256 Gaussians, and the improved Fisher vector. Debian's build is slow at
    posteriors, so those are dkt's, on points padded with zeros; `by_vlfeat` is there to check them.
    """

    def __init__(self, sample, *, xy):
        self.centre, self.width = sample[:, :128].mean(axis=0), 82 if xy else 80
        axes = np.linalg.eigh(np.cov(sample[:, :128].T)).eigenvectors
        self.projection = axes[:, :-81:-1].astype(np.float32)
        points = self.project(sample)
        means = KMeans(256, init="random", max_iter=10, random_state=0).fit(points).cluster_centers_
        floor = 1e-4 * points.var(axis=0).max()
        variances = np.tile(points.var(axis=0) / 2 + floor, (256, 1))
        self.mixture = Mixture(np.full(256, 1 / 256, np.float32), means, variances)
        for _ in range(30):
            share, first, second = self.mixture.moments(points)
            variances = np.maximum(second / share - (first / share) ** 2, floor)
            self.mixture = Mixture(share.ravel(), first / share, variances)

    def project(self, found):
        points = np.c_[(found[:, :128] - self.centre) @ self.projection, found[:, 128:]]
        return np.pad(points[:, : self.width], ((0, 0), (0, -self.width % 8)))

    def encode(self, found):
        vector = fisher_vector(self.project(found), self.mixture).reshape(512, -1)[:, : self.width]
        return vector.ravel() / np.linalg.norm(vector)

    def by_vlfeat(self, found):
        arrays = self.project(found), self.mixture.means, self.mixture.variances
        points, means, variances = (array[:, : self.width].copy() for array in arrays)
        vector, count, single, improved = np.empty(2 * means.size, "f"), ctypes.c_uint64, 1, 3
        mixture = address(means), count(self.width), count(256), address(variances)
        data = address(self.mixture.weights), address(points), count(len(points))
        vl.vl_fisher_encode(address(vector), single, *mixture, *data, improved)
        return vector
