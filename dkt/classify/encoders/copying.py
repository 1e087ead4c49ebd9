"""Copying a whole feature store, in as many bits or fewer. Nothing is encoded again."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dkt.core.errors import InputError
from dkt.io.output import store_attrs
from dkt.learning.signatures import SKETCH, sketch
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.stage import Stage, Unit
from dkt.store import features as stores
from dkt.store.features import FeatureStore
from dkt.store.format import read_group

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Copy:
    """Brings the store at `out` up to date with `store`, in so many `bits`."""

    store: FeatureStore
    out: Path
    bits: int

    def __post_init__(self) -> None:
        if self.bits > (has := self.store.bits):
            raise InputError(
                f"{self.store.path} has {has}-bit features, from which {self.bits} bits cannot be "
                "had. Omit --bits, or give the set that it was made from."
            )

    def plan(self) -> Plan:
        """Return what is left to do."""
        store, size = self.store, stores.row_bytes(self.bits, self.store.blocks)
        count, tasks = (0, 0) if self._finished() else (store.shape[0], store.n_chunks)
        memory = store.chunk_rows * (4 * store.shape[1] + 2 * size)
        disk = tasks * store.chunk_rows * size + count * SKETCH.itemsize * self._sketches

        def seconds() -> float:
            return tasks and tasks * seconds_of(partial(self._rows, 0))

        return Plan("copy", count, "rows", tasks, memory, disk, seconds)

    def write(self, *, overwrite: bool) -> FeatureStore:
        """Return the copy. Another store that is there stays whole until it is finished."""
        if finished := self._finished(verify=True):
            return finished
        store, out, draft = self.store, self.out, stores.draft_folder(self.out)
        if self.bits < store.bits < 16:
            logger.warning(
                "%s has %d-bit features, so they are rounded a second time. It is a little more "
                "accurate to give the set that it was made from.",
                *(store.path, store.bits),
            )
        encoder = read_group(store.path, "encoder")
        stores.begin_store(draft, store.rows, store.blocks, store.chunk_rows, encoder, self.bits)
        folder, sketches = stores.progress_folder(draft) / "chunks", store.sketches
        units = [
            Unit(f"chunk {index}", [index], index, [stores.chunk_file(draft, index)])
            for index in range(store.n_chunks)
        ]
        with Stage("copy", folder, (store.fingerprint, self.bits), noun="chunks") as stage:
            parts = stage.map(partial(self._write, draft, self._sketches), units)
            if self._sketches:
                sketches = np.concatenate([part["sketches"] for part in parts]).view(np.uint8)
        settings = store.settings | {"copy of": store.fingerprint}
        stores.finish_store(draft, store.good, store.digests, settings, store.signatures, sketches)
        is_another = store_attrs(out).get("settings", {}).get("copy of") != store.fingerprint
        copy = stores.publish_store(draft, out, keep_earlier=is_another and not overwrite)
        shutil.rmtree(stores.progress_folder(out), ignore_errors=True)
        return copy

    @property
    def _sketches(self) -> bool:
        """Whether the copy needs sketches of the rows, by which to find relatives."""
        return self.bits < self.store.bits == 16 and not (self.store.path / "signature").exists()

    def _finished(self, *, verify: bool = False) -> FeatureStore | None:
        with suppress(InputError):
            copy = FeatureStore.open(self.out)
            if (copy.settings.get("copy of"), copy.bits) == (self.store.fingerprint, self.bits):
                for index in range(copy.n_chunks if verify else 0):
                    stores.read_stored(self.out, index)
                return copy
        return None

    def _rows(self, index: int) -> np.ndarray:
        packing = stores.packing_of(self.bits, self.store.blocks)
        return stores.stored_rows(self.store.read_chunk(index), packing)

    def _write(self, draft: Path, sketches: bool, chunks: Sequence[int]) -> Arrays:
        (index,) = chunks
        stores.write_chunk(draft, index, self._rows(index))
        return {"sketches": sketch(self.store.read_chunk(index))[:, None]} if sketches else {}
