import numpy as np
import xarray as xr

from dkt.io.labels import list_rows
from dkt.learning import rows as rows_module
from dkt.learning.rows import Rows, squares
from dkt.store.features import begin_store, finish_store, write_chunk


def test_workers_give_the_pieces_of_a_store_in_order(tmp_path, monkeypatch, client):
    monkeypatch.setattr(rows_module, "HELD_VALUES", 0)
    monkeypatch.setattr(rows_module, "_PIECE_VALUES", 0)
    values, path = np.random.default_rng(0).random((3000, 4)).astype("f2"), tmp_path / "rows.zarr"
    listed = list_rows(map(str, range(3000)), ["a"] * 3000)
    begin_store(path, listed, {"features": slice(0, 4)}, 1000, xr.Dataset())
    for index, chunk in enumerate(np.split(values, 3)):
        write_chunk(path, index, chunk)
    store = finish_store(path, np.ones(3000, bool), np.arange(3000, dtype="u8"), {})
    pieces = list(Rows(store, np.arange(1, 3000, 2), spread=True).map("squares", squares))
    assert len(pieces) == 6
    np.testing.assert_allclose(np.concatenate(pieces), squares(values[1::2].astype("f4")), 1e-6)
