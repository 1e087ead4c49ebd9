import numpy as np
import pytest
from scipy.stats import binomtest

from dkt.core.intervals import accuracy_interval, clearly_differ


def draw(rng, sizes, share, together):
    """Rows that each follow their group's fate with the probability `together`."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    own, shared = rng.random(len(groups)) < share, (rng.random(len(sizes)) < share)[groups]
    return np.where(rng.random(len(groups)) < together, shared, own), groups


@pytest.mark.parametrize("hits", [0, 170, 499, 500])
def test_unrelated_rows_get_wilsons_interval(hits):
    expected = binomtest(hits, 500).proportion_ci(method="wilson")
    found = accuracy_interval(np.arange(500) < hits, np.arange(500))
    assert found == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("sizes", [[10] * 30, [100] * 6, [1] * 100 + [40] * 5])
@pytest.mark.parametrize(("share", "together"), [(0.6, 1), (0.95, 1), (0.8, 0.5), (0.9, 0.8)])
def test_the_interval_covers_the_truth_where_relatives_err_together(sizes, share, together):
    rng = np.random.default_rng(0)
    ends = np.array([accuracy_interval(*draw(rng, sizes, share, together)) for _ in range(300)])
    assert np.mean((ends[:, 0] <= share) & (share <= ends[:, 1])) >= 0.92


def test_one_group_says_nothing():
    assert accuracy_interval(np.ones(50, bool), np.zeros(50)) == (0, 1)


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (5, 0), (6, 0), (30, 20), (40, 20), (3, 15)])
def test_unrelated_rows_differ_as_by_the_exact_sign_test(wins, losses):
    one = np.repeat([True, False, True], [wins, losses, 100])
    other = np.repeat([False, True, True], [wins, losses, 100])
    expected = bool(wins) and binomtest(wins, wins + losses).pvalue < 0.05
    assert clearly_differ(one, other, np.arange(len(one))) == expected


@pytest.mark.parametrize("tests", [1, 10])
def test_equal_methods_seldom_differ_on_bursts(tests):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        usual, groups = draw(rng, [10] * 40, 0.7, 1)
        rivals = (draw(rng, [10] * 40, 0.7, 1)[0] for _ in range(tests))
        alarms += any(clearly_differ(rival, usual, groups, tests) for rival in rivals)
    assert alarms <= 12
