"""Top-n errors of classification, flat and hierarchical, as ILSVRC defines them (section 3.2).

`guesses` is ``int[images, n]``, each image's n best classes, with -1 where there is no answer;
`truth` is ``int[images]``. Errors are given image by image, to be averaged as the caller needs.
"""

import numpy as np


def flat_errors(guesses: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return ``bool[images]``: whether every guess is wrong."""
    return (guesses != truth[:, None]).all(axis=1)


def hierarchical_errors(guesses: np.ndarray, truth: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Return the least cost among each image's guesses; no answer costs as much as the worst."""
    return np.where(guesses < 0, costs.max(), costs[truth[:, None], guesses]).min(axis=1)
