import numpy as np
import pytest
import zarr

from dkt.store.bits import Packing, PackingCodec

BLOCKS = {"signed": slice(0, 3001), "sparse": slice(3001, 5000)}


def made_up(count=6):
    random = np.random.default_rng(0)
    rows = random.normal(size=(count, 5000)) * np.geomspace(1e-2, 1e2, count)[:, None]
    rows[:, 3001:] = np.abs(rows[:, 3001:]) * (random.random((count, 1999)) < 0.2)
    return rows.astype(np.float16)


# Max (1960) gives 0.0115, 0.1188 and 0.3634 as the least errors of even levels for a Gaussian.
@pytest.mark.parametrize(("bits", "least_error"), [(4, 0.0115), (2, 0.1188), (1, 0.3634)])
def test_rows_come_back_as_near_as_even_levels_allow(bits, least_error):
    packing, rows = Packing(bits, BLOCKS), made_up().astype(float)
    back = packing.unpack(packing.pack(rows), np.float32)
    for block in BLOCKS.values():
        lengths = [np.linalg.norm(each[:, block], axis=1) for each in (rows, back)]
        cosines = (rows[:, block] * back[:, block]).sum(axis=1) / lengths[0] / lengths[1]
        np.testing.assert_allclose(*lengths, rtol=1e-5)
        assert (1 - cosines**2).mean() < 1.1 * least_error
    assert not back[rows == 0].any()


@pytest.mark.parametrize("bits", [4, 2, 1])
def test_a_row_is_packed_and_checked_alone(bits):
    packing, rows = Packing(bits, BLOCKS), made_up()
    rows[2] = 0
    packed = packing.pack(rows)
    assert np.array_equal(packing.pack(rows[4:5]), packed[4:5])
    assert not packing.unpack(packed)[2].any()
    packed[1, 7] ^= 1
    packed[3] = 0
    assert packing.sound(packed).tolist() == [True, False, True, False, True, True]


def test_zarr_reads_packed_rows_as_numbers(tmp_path):
    packing, rows = Packing(4, BLOCKS), made_up()
    codec = {"serializer": PackingCodec.of(packing), "compressors": None, "fill_value": np.nan}
    zarr.create_array(tmp_path, data=rows, chunks=(4, 5000), **codec)
    assert np.array_equal(zarr.open_array(tmp_path)[:], packing.unpack(packing.pack(rows)))
    assert (tmp_path / "c/0/0").read_bytes() == packing.pack(rows[:4]).tobytes()
