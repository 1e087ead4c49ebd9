import signal
import time

import pytest

from dkt.core.errors import InputError
from dkt.runtime.isolation import find_crashes
from dkt.runtime.stage import Stage, Unit
from dkt.runtime.workers import local_cluster


def fragile(names):
    for name in names:
        if name.startswith("crash"):
            signal.raise_signal(signal.SIGKILL)
        if name == "huge.jpg":
            _held = b"x" * 2**29
            time.sleep(600)
        if name == "odd.jpg":
            raise ValueError(name)
    return {"first": names[0], "names": names}


def test_crashes_and_memory_hogs_are_found_but_errors_are_not():
    items = ["crash.jpg", "a.jpg", "odd.jpg", "huge.jpg", "b.jpg"]
    assert find_crashes(fragile, 2**29, items) == [0, 3]


@pytest.mark.exhaustive
def test_a_crash_that_leaves_the_work_nothing_to_do_is_named(tmp_path):
    units = [Unit("clip", ["crash.mp4"], 0)]
    with (
        local_cluster(1),
        Stage("parse", tmp_path, None) as stage,
        pytest.raises(InputError, match=r"crash\.mp4 crashes its worker"),
    ):
        stage.map(fragile, units)


@pytest.mark.exhaustive
def test_a_crashing_item_is_left_out_and_named_on_every_run(tmp_path, caplog):
    units = [Unit(str(i), [f"{i}.jpg", "crash.jpg" if i == 1 else "b.jpg"], i) for i in range(4)]
    with local_cluster(2), caplog.at_level("WARNING"):  # Dask silences pytest's handler too
        for _ in range(2):
            caplog.clear()
            with Stage("features", tmp_path, None) as stage:
                assert [len(part["names"]) for part in stage.map(fragile, units)] == [2, 1, 2, 2]
            assert "Left out 1 picture (crashes its worker): crash.jpg" in caplog.text
    assert "one by one" not in caplog.text
