"""Make the demo's sample of Fashion-MNIST from Debian's dataset-fashion-mnist.

Usage: python scripts/fashion_sample.py /usr/share/datasets/fashion-mnist dkt/demo/fashion.npz
"""

import gzip
import sys
from pathlib import Path

import numpy as np

IMAGES_A_CLASS = {"train": ("train", 150), "test": ("t10k", 50)}


def first_of_each(folder: Path, prefix: str, count: int) -> np.ndarray:
    """Return uint8 (10, count, 28, 28): the first images of each class."""

    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    return np.stack([images[labels == label][:count] for label in range(10)])


if __name__ == "__main__":
    parts = {name: first_of_each(Path(sys.argv[1]), *part) for name, part in IMAGES_A_CLASS.items()}
    np.savez_compressed(sys.argv[2], **parts)
