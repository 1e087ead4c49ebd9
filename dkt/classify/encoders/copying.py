"""Copying a whole feature store, in as many bits or fewer. Nothing is encoded again."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dkt.classify.encoders.writing import watched
from dkt.core.errors import InputError
from dkt.io.output import store_attrs
from dkt.learning.signatures import SKETCH, sketch
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.stage import Stage, Unit
from dkt.store import features as stores
from dkt.store.chunks import Layout, chunk_file, read_checked
from dkt.store.features import FeatureStore
from dkt.store.format import read_group
from dkt.store.places import Place


@dataclass(frozen=True)
class Copy:
    """Brings the store at `out` up to date with `store`, in so many `bits`."""

    store: FeatureStore
    out: Place
    bits: int

    def __post_init__(self) -> None:
        if (has := self.store.bits) not in (16, self.bits):
            why = "cannot be had" if self.bits > has else "would be rounded twice"
            raise InputError(
                f"{self.store.path} has {has}-bit features, from which {self.bits}-bit ones {why}. "
                "Omit --bits, or give the set that it was made from."
            )

    def plan(self) -> Plan:
        """Return what is left to do."""
        store, size = self.store, self._layout.row_bytes
        count, tasks = (0, 0) if self._finished() else (store.shape[0], store.n_chunks)
        memory = store.chunk_rows * (4 * store.shape[1] + 2 * size)
        disk = tasks * store.chunk_rows * size + count * SKETCH.itemsize * self._sketches

        def seconds() -> float:
            return tasks and tasks * seconds_of(lambda: self._packed(store.read_stored(0)))

        return Plan("copy", count, "rows", tasks, memory, disk, seconds)

    def write(self, *, overwrite: bool) -> FeatureStore:
        """Return the copy. Another store that is there stays whole until it is finished."""
        if finished := self._finished(verify=True):
            return finished
        store, out, draft = self.store, self.out, stores.draft_folder(self.out)
        encoder = read_group(store.path, "encoder")
        stores.begin_store(draft, store.rows, store.blocks, store.chunk_rows, encoder, self.bits)
        folder, sketches = stores.progress_folder(draft) / "chunks", store.sketches
        with Stage("copy", folder, (store.fingerprint, self.bits), noun="chunks") as stage:
            units = [
                Unit(f"chunk {i}", [i], i, watched(stage, i, chunk_file(draft, i)))
                for i in range(store.n_chunks)
            ]
            parts = stage.map(partial(self._write, draft, self._sketches), units)
            stores.await_chunks(draft, {i: int(part["checksum"]) for i, part in enumerate(parts)})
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
        return self.bits < self.store.bits == 16 and not self.store.has("signature")

    @property
    def _layout(self) -> Layout:
        return replace(self.store.layout, bits=self.bits)

    def _finished(self, *, verify: bool = False) -> FeatureStore | None:
        attrs = store_attrs(self.out)
        origin = attrs.get("settings", {}).get("copy of"), attrs.get("bits", 16)
        with suppress(InputError, OSError, ValueError):
            if origin == (self.store.fingerprint, self.bits):
                for index in range(self.store.n_chunks if verify else 0):
                    read_checked(chunk_file(self.out, index))
                return FeatureStore.open(self.out)
        return None

    def _packed(self, stored: np.ndarray) -> np.ndarray:
        return stored if self.bits == self.store.bits else self._layout.stored(stored.view("<f2"))

    def _write(self, draft: Place, sketches: bool, chunks: Sequence[int]) -> dict[str, Any]:
        stored = self.store.read_stored(index := chunks[0])
        part = {"checksum": self._layout.write(chunk_file(draft, index), self._packed(stored))}
        return {**part, "sketches": sketch(stored.view("<f2"))[:, None]} if sketches else part
