import errno
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from dkt.core.errors import InputError, counting_left_out, leave_out_unreadable
from dkt.detect.neural.tiles import Sizes, cut_tiles
from dkt.io import late
from dkt.io.late import arrives, is_shared, patiently
from dkt.io.output import atomic_write
from dkt.io.paths import read_bytes
from dkt.runtime import stage
from dkt.runtime.checkpoint import read_part, require_part, write_part
from dkt.store.detections import read_detections, write_detections
from dkt.store.format import write_store
from dkt.store.models import FORMAT, StoredWeights
from tests.detect.neural.test_crops import white_boxes
from tests.faults.hooks.late_files import Host


def write(path, text):
    with atomic_write(path) as draft:
        draft.write_text(text)


@pytest.fixture(params=["cto", "nocto"])
def host(request, tmp_path):
    """A host that asks again when it opens a folder, and one that has to be waited for."""
    nocto = request.param == "nocto"
    return Host(tmp_path, seconds=0.3 if nocto else 600, nocto=nocto)


def test_a_file_that_was_missed_is_found(tmp_path, host):
    file = tmp_path / "chunks" / "5" / "0"
    with host:
        assert not file.exists()
    write(file, "new")
    with host:
        assert not file.exists()
        assert patiently(file, file.read_text) == "new"


def test_a_replaced_file_is_not_read_as_it_was(tmp_path):
    write(file := tmp_path / "a", "old")
    with (host := Host(tmp_path, seconds=600)):
        file.read_text()
    write(file, "new")
    with host:
        assert file.read_text() == "old"
        assert patiently(file, file.read_text) == "new"


def test_a_replaced_folder_is_entered_anew(tmp_path, host):
    write(file := tmp_path / "store" / "a", "old")
    with host:
        file.read_text()
    with atomic_write(file.parent) as draft:
        write(draft / "a", "new")
    with host:
        with pytest.raises(OSError, match=f"Errno {errno.ESTALE}"):
            file.read_text()
        assert patiently(file, file.read_text) == "new"


def test_a_disk_of_this_machine_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    assert not arrives(tmp_path / "a")
    assert not any(pauses)


def test_patience_ends(tmp_path, host, monkeypatch):
    monkeypatch.setattr(late, "LATE_SECONDS", 0.1)
    with host:
        assert not arrives(tmp_path / "a")


def test_a_link_leads_to_the_file_system_of_its_target(tmp_path):
    (tmp_path / "nfs").mkdir()
    (tmp_path / "link").symlink_to("nfs")
    with Host(tmp_path / "nfs"):
        assert is_shared(tmp_path / "link" / "a")
        assert not is_shared(tmp_path / "a")


def test_a_folder_that_another_host_has_made_is_written_in(tmp_path, host):
    file = tmp_path / "chunks" / "5" / "0"
    with host:
        assert not file.exists()
    file.parent.mkdir(parents=True)
    with host:
        write(file, "new")
    assert file.read_text() == "new"


def test_a_part_that_was_missed_is_not_called_damaged(tmp_path, host):
    path = tmp_path / "a.part"
    with host:
        assert read_part(path) is None
    write_part(path, {"x": [1, 2]})
    with host:
        assert read_part(path) is None
        assert require_part(path).arrays["x"].tolist() == [1, 2]


def test_weights_are_read_from_the_store_that_replaced_another(tmp_path, host):
    for name, values in ("old", np.zeros((2, 3), "f4")), ("new", np.ones((2, 3), "f4")):
        root = xr.Dataset({"weights": (("column", "feature"), values)}, attrs={"fingerprint": name})
        write_store(tmp_path / "svms", FORMAT, {"": root})
        with host:
            ((weights, _),) = StoredWeights(tmp_path / "svms", name, np.zeros(2)).chunks()
        assert (weights == values).all()


def test_a_tile_is_waited_for_and_never_read_damaged(tmp_path, host):
    examples = white_boxes(tmp_path, (300, 200), [[50, 50, 100, 120]])
    (tile,) = cut_tiles(examples, Sizes.for_objects(examples).scale, tmp_path / "work")
    pixels, content = tile.read(), (pack := Path(tile.pack)).read_bytes()
    pack.write_bytes(content[:-9] + bytes(9))
    with pytest.raises(InputError, match="deleted or damaged"):
        tile.read()
    pack.unlink()
    with host:
        assert not pack.exists()
    pack.write_bytes(content)
    with host:
        assert (tile.read() == pixels).all()


def test_a_picture_that_a_worker_sees_late_is_not_left_out(tmp_path, host, monkeypatch):
    def commit(*arguments, real=stage._commit):
        with host:
            real(*arguments)

    def read(files):
        texts = []
        for file in files:
            try:
                texts.append(read_bytes(file))
            except InputError as error:
                leave_out_unreadable(file, error)
        return {"texts": texts}

    monkeypatch.setattr(stage, "_commit", commit)
    monkeypatch.setattr(late, "LATE_SECONDS", 1e6)  # what no host has is not waited for
    new, absent = tmp_path / "photos/new", tmp_path / "photos/absent"
    units = [stage.Unit(file.name, [file], file) for file in (new, absent)]
    with counting_left_out(), stage.Stage("read", tmp_path / "work", None) as reading:
        with host:
            assert not new.exists()
        write(new, "new")
        assert [part["texts"].tolist() for part in reading.map(read, units)] == [[b"new"], []]


def test_detections_are_read_from_the_store_that_replaced_another(tmp_path, host):
    for count in 1, 2:
        found = white_boxes(tmp_path, (30, 20), [[5, 5, 10, 12]] * count)
        write_detections(found, tmp_path / "found.zarr", settings={})
        with host:
            assert len(read_detections(tmp_path / "found.zarr").boxes) == count
