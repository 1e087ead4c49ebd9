"""How sure an accuracy is, and whether two differ, where related photos are not independent.

docs/methods/intervals.md has the equations.
"""

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

LEVEL = 0.95


def accuracy_interval(right: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Return Wilson's interval for the share that is `right`, at the effective number of rows.

    Rows with the same number in `groups` may be right or wrong together.
    """
    groups, share = pd.factorize(groups)[0], right.mean()
    sizes, hits = np.bincount(groups), np.bincount(groups, right)
    if len(sizes) < 2:
        return 0.0, 1.0
    pairs, unlike = sizes @ (sizes - 1), hits @ (sizes - hits)
    # Few groups may happen to hold none that fails whole, so allow for one that is a coin's toss.
    relatives = pairs / len(right)
    if_unrelated = pairs * share * (1 - share) + relatives * (relatives + 1) / 4
    correlation = max(0, 1 - unlike / if_unrelated) if unlike else 1
    count = len(right) / (1 + correlation * relatives)
    freedom = max(1, len(right) / (1 + relatives) - 1)
    slack = stdtrit(freedom, (1 + LEVEL) / 2) ** 2 / count
    middle, half = share + slack / 2, np.sqrt(slack * share * (1 - share) + slack**2 / 4)
    return max(0.0, (middle - half) / (1 + slack)), min(1.0, (middle + half) / (1 + slack))


def clearly_differ(one: np.ndarray, other: np.ndarray, groups: np.ndarray, tests: int = 1) -> bool:
    """Whether two methods, each right on some of the same rows, differ by more than noise.

    This is McNemar's test on whole `groups`, with Bonferroni's correction for so many `tests`.
    """
    gains = np.bincount(pd.factorize(groups)[0], one.astype(int) - other)
    if not (gains := gains[gains != 0]).size:
        return False
    deviate = (abs(gains.sum()) - np.abs(gains).mean()) / np.linalg.norm(gains)
    return bool(2 * ndtr(-deviate) * tests < 1 - LEVEL)
