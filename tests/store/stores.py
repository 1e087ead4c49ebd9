import numpy as np
import xarray as xr

from dkt.io.labels import RowList
from dkt.store import features as stores


def write_features(
    path, features, labels, classes, *, blocks=None, good=None, chunk_rows=256, bits=16
):
    """Store rows as they are, with no encoder."""
    count, width = features.shape
    rows = RowList(tuple(classes), labels, np.arange(count).astype(str))
    blocks = blocks or {"features": slice(0, width)}
    stores.begin_store(path, rows, blocks, chunk_rows, xr.Dataset(), bits)
    for index, start in enumerate(range(0, count, chunk_rows)):
        stores.write_chunk(path, index, features[start : start + chunk_rows])
    digests = np.array([stores.digest_of(row) for row in features], np.uint64)
    return stores.finish_store(path, np.ones(count, bool) if good is None else good, digests, {})
