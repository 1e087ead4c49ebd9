import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkt.detect.neural.schedule import Schedule, ending


@given(st.integers(1, 20_000), st.none() | st.integers(1, 30), st.integers(1, 300))
def test_any_number_of_workers_sees_about_the_same_crops(tiles, epochs, workers):
    schedule, done, crops = Schedule.of(tiles, epochs), 0, 0
    while done < schedule.rounds:
        leg = schedule.leg(done, schedule.rounds, workers)
        assert leg.replicas <= workers
        assert ((leg.rates > 0) & (leg.rates <= 2)).all()
        done, crops = leg.until, crops + leg.replicas * leg.batch * len(leg.rates)
    assert 1 <= crops / (schedule.rounds * schedule.crops) <= 1.2
    if epochs:
        assert crops == pytest.approx(epochs * max(tiles, 160), rel=0.3)


def test_the_rate_warms_up_holds_and_cools_and_mosaics_end_early():
    schedule = Schedule.of(1000, 50)
    legs = [schedule.leg(done, schedule.rounds, 1) for done in range(schedule.rounds)]
    rates = np.concatenate([leg.rates for leg in legs])
    assert max(rates[0], rates[-1]) < 0.02
    assert (rates[100 : len(rates) * 2 // 3] == 1).all()
    assert legs[0].mosaics > legs[-1].mosaics == 0


def test_training_cools_early_only_once_it_has_learnt_and_stalled():
    assert ending([20, 30, 40, 41, 42, 43, 44], 35, 100) == 100
    assert ending([60, 96], 14, 100) == ending([96, 97], 14, 100, of_all_classes=False) == 100
    assert ending([96, 97], 14, 100) == 20
    assert ending([0, 0, 0, 0, 0, 0], 35, 100) == 100
    assert ending([20, 30, 40, 39, 40, 38, 39], 35, 100) == 50
    assert ending([20, 30, 40, 39, 40, 38, 39], 45, 50) == 50
