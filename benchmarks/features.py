"""Feature extraction from 300-pixel photos, beside VLFeat, scikit-image and faiss.

Needs Debian's libvlfeat-dev, and faiss-cpu. Both sides compute the same descriptors and the same
features from the same codebook, and the script prints how closely they agree.
"""

import tempfile
from pathlib import Path

import faiss
import numpy as np
from PIL import Image
from skimage.feature import fisher_vector as skimage_fisher_vector
from sklearn.mixture import GaussianMixture

from benchmarks.features_vlfeat import dense_sift
from benchmarks.timing import data_folder, print_ratios, race
from dkt.classify.encoders import codebook, sift, words
from dkt.classify.encoders.fisher import fisher_vector
from dkt.io.images import list_images, read_image

PHOTOS = 6
SAMPLING = sift.Sampling.suited_to(300)


def vlfeat_rgsift(image):
    scales = sift.scales(image, SAMPLING, colour=True)
    found = [dense_sift(planes, SAMPLING.step, size, 1.5) for size, planes in scales]
    descriptors, centres = map(np.concatenate, zip(*found, strict=True))
    np.sqrt(descriptors, out=descriptors)
    descriptors[:, sift.LENGTH :] *= SAMPLING.colour
    return descriptors, centres


def as_sklearn(mixture):
    gmm = GaussianMixture(len(mixture.weights), covariance_type="diag")
    gmm.weights_, gmm.means_, gmm.covariances_ = mixture.weights, mixture.means, mixture.variances
    gmm.precisions_cholesky_ = 1 / np.sqrt(mixture.variances)
    return gmm


def skimage_fisher(points, gmm):
    """scikit-image puts the weights' terms first, and negates the variances'."""
    vector = skimage_fisher_vector(points, gmm, improved=True)[gmm.n_components :]
    vector[len(vector) // 2 :] *= -1
    return vector / np.linalg.norm(vector)


def faiss_llc(points, centres, vocabulary, index):
    nearest = index.search(points, words.NEIGHBOURS)[1]
    z = vocabulary[nearest] - points[:, None]
    c = z @ z.transpose(0, 2, 1)
    c += words.RIDGE * np.trace(c, axis1=1, axis2=2)[:, None, None] * np.eye(5, dtype=np.float32)
    weights = np.linalg.solve(c, np.ones((len(c), 5, 1), np.float32))[..., 0]
    weights /= weights.sum(axis=1, keepdims=True)
    pooled = np.zeros(21 * len(vocabulary), np.float32)
    for cells in words.pyramid_cells(centres, ((1, 1), (2, 2), (4, 4))).T:
        np.maximum.at(pooled, (cells[:, None] * len(vocabulary) + nearest).ravel(), weights.ravel())
    return pooled / np.linalg.norm(pooled)


def cosines(a, b):
    a, b = np.atleast_2d(a), np.atleast_2d(b)
    return (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1) + 1e-30)


def compare(paths):
    photos = [read_image(path) for path in paths]
    described = [sift.describe(photo, SAMPLING, colour=True) for photo in photos]
    sample = (np.concatenate(arrays)[::2] for arrays in zip(*described, strict=True))
    arrays = codebook.fit_arrays(*sample, SAMPLING.position, seed=0)
    encoder = codebook.Codebook((), "fisher+llc", SAMPLING, arrays)
    mixture, vocabulary = encoder.mixture, arrays["words"]
    gmm, index = as_sklearn(mixture), faiss.IndexFlatL2(vocabulary.shape[1])
    index.add(vocabulary)

    def encode_by_peers(descriptors, centres):
        points = encoder.project(descriptors, centres)
        llc = faiss_llc(points[:, : index.d].copy(), centres, vocabulary, index)
        return np.concatenate([skimage_fisher(points, gmm), llc])

    def chain(path):
        return encode_by_peers(*vlfeat_rgsift(read_image(path)))

    points = [encoder.project(*found) for found in described]
    print(f"{len(photos)} photos, {np.mean([len(p) for p in points]):,.0f} descriptors each")
    ours, theirs = described[0][0], vlfeat_rgsift(photos[0])[0]
    agreement = {
        "rgSIFT (median)": np.median(cosines(ours.reshape(-1, 128), theirs.reshape(-1, 128))),
        "Fisher": cosines(fisher_vector(points[0], mixture), skimage_fisher(points[0], gmm))[0],
        "features": cosines(encoder.encode(photos[:1]), encode_by_peers(*described[0]))[0],
    }
    print("Cosine to the peers:", ", ".join(f"{k} {v:.5f}" for k, v in agreement.items()))

    def each(function, inputs):
        return lambda: [len(function(item)) for item in inputs]

    races = {
        "Dense rgSIFT": {
            "dkt": each(lambda photo: sift.describe(photo, SAMPLING, colour=True), photos),
            "VLFeat": each(vlfeat_rgsift, photos),
        },
        "Fisher encoding": {
            "dkt": each(lambda p: fisher_vector(p, mixture), points),
            "scikit-image": each(lambda p: skimage_fisher_vector(p, gmm, improved=True), points),
        },
        "JPEG file to 53,768 features": {
            "dkt": each(lambda path: encoder.encode([read_image(path)]), paths),
            "VLFeat, scikit-image, faiss": each(chain, paths),
        },
    }
    for title, jobs in races.items():
        seconds = {name: [t / len(paths) for t in times] for name, times in race(jobs).items()}
        print_ratios(f"{title}, a photo", seconds)


def main():
    faiss.omp_set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.jpg") for number in range(PHOTOS)]
        originals = list_images(data_folder() / "voc2007" / "labelled")
        for path, original in zip(paths, originals, strict=False):
            Image.fromarray(sift.rescale(read_image(original), SAMPLING)).save(path, quality=90)
        compare(paths)


if __name__ == "__main__":
    main()
