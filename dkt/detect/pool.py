"""The pictures that a model is run on: listing, downloading, weak labels and budgets."""

import json
import logging
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from dkt.core.errors import InputError, collecting_left_out, leave_out, record_left_out
from dkt.core.keys import fingerprint
from dkt.core.text import fold, hide_secrets, some
from dkt.detect.budget import most_useful
from dkt.detect.mentors.stored import read_boxes
from dkt.detect.options import one_or_more
from dkt.io.download import LIST_SUFFIXES, DownloadLimits, Link, download, read_links
from dkt.io.output import atomic_write, written_files
from dkt.io.paths import Location, absolute, is_url
from dkt.io.pictures import EVERY_FRAME, Picture, list_pictures, select_frames
from dkt.io.tables import write_table
from dkt.runtime.plan import Plan
from dkt.runtime.progress import Progress

logger = logging.getLogger(__name__)

_BYTES_A_DOWNLOAD = 200_000
_FAILURE_COLUMNS = ["url", "cause", "retry", "file"]
_QUERY = ".query"  # the file that marks a folder as a search's downloads


@dataclass(frozen=True)
class Pool:
    """Photos, clips, folders of both, and lists of URLs, which are downloaded into `downloads`.

    With a `split`, the inputs are data sets, of which only that part's pictures are taken.
    """

    inputs: Location | Sequence[Location]
    downloads: Path
    frames: slice = field(default_factory=lambda: EVERY_FRAME)
    split: str | None = None
    queries: Collection[str] = ()
    uploaded_after: str | None = None
    _unlisted: list[str] = field(default_factory=list, init=False, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        """The pool as a run records it."""
        return {
            "pool": one_or_more(self.inputs),
            "pool frames": [self.frames.start, self.frames.stop, self.frames.step],
            "pool split": self.split,
            "queries": one_or_more(self.queries),
            "uploaded after": self.uploaded_after,
        }

    @cached_property
    def links(self) -> list[Link]:
        """What its lists of URLs name."""
        lists = [os.fspath(place) for place in one_or_more(self.inputs) if _is_url_list(place)]
        if not lists and (self.queries or self.uploaded_after):
            raise InputError("--query and --uploaded-after select from a list of URLs. Give one.")
        queries, after = one_or_more(self.queries), self.uploaded_after
        read = (read_links(path, queries=queries, uploaded_after=after) for path in lists)
        return list(dict.fromkeys(link for links in read for link in links))

    def present(self) -> list[Picture]:
        """Return the pictures that need no download."""
        if not (self.links or self._listed):
            raise InputError("There are no pictures. Name images, clips or a list of URLs.")
        paths = [path for link in self.links if (path := link.path(self._folder)).exists()]
        names = (path.relative_to(self._folder).as_posix() for path in paths)
        return self._listed + [Picture(f"{self._folder}/{name}", None, name) for name in names]

    def plan(self) -> list[Plan]:
        """Return what `fetch` needs."""
        count = len(self._missing(self._lasting_failures()))
        return [Plan("download", count, "URLs", 1, disk=count * _BYTES_A_DOWNLOAD)] if count else []

    def fetch(self) -> list[Picture]:
        """Download what is missing, and return all the pictures.

        That happens here and not on the workers, so that a larger cluster is no harder on a host.
        """
        if self.links:
            self._download()
            failed = [link.url for link in self._missing(())]
            if len(failed) == len(self.links):
                raise InputError(f"No URL could be downloaded. {self._failures} says why.")
            leave_out(failed, f"not downloaded; {self._failures} says why")
            for link in {link.query: link for link in self.links if link.query}.values():
                if (home := link.path(self._folder).parent).is_dir():
                    (home / _QUERY).write_text(link.query, encoding="utf-8")
        return self.present()

    def lost(self) -> list[Picture]:
        """Return a stand-in for each clip and URL that `fetch` could make no picture of."""
        sources = [*self._unlisted, *(hide_secrets(link.url) for link in self._missing(()))]
        return [Picture(source, None, source.rpartition("/")[2]) for source in sources]

    @property
    def _folder(self) -> Path:
        return Path(absolute(self.downloads))

    @property
    def _failures(self) -> Path:
        return self._folder / "failures.csv"

    @cached_property
    def _listed(self) -> list[Picture]:
        places = [place for place in one_or_more(self.inputs) if not _is_url_list(place)]
        if self.split is not None:
            sets = (read_boxes(place, split=self.split, frames=self.frames) for place in places)
            return list(dict.fromkeys(picture for boxes in sets for picture in boxes.pictures))
        with collecting_left_out() as broken:
            pictures = list_pictures(places)
        record_left_out(broken)
        self._unlisted.extend(clip.name for clip in broken)
        pictures = _without_outputs(pictures, places)
        if self.links:
            pictures = [p for p in pictures if not p.source.startswith(f"{self._folder}/")]
        return [pictures[place] for place in select_frames(pictures, self.frames)]

    def _missing(self, given_up: Collection[str]) -> list[Link]:
        paths = ((link, link.path(self._folder)) for link in self.links)
        return [link for link, path in paths if not (path.name in given_up or path.exists())]

    def _lasting_failures(self) -> dict[str, dict[str, str]]:
        """Return rows of the list of failures by their file, since a URL may lack its password."""
        if not self._failures.exists():
            return {}
        table = pd.read_csv(self._failures, dtype=str).query("retry == 'no'")
        if "file" not in table:
            table["file"] = [Link(url).path(self._folder).name for url in table["url"]]
            table["url"] = table["url"].map(hide_secrets)
        return {row["file"]: row for row in table.to_dict("records")}

    def _download(self) -> None:
        rows = self._lasting_failures()
        if not (wanted := self._missing(rows)):
            return
        progress = Progress("download", "URLs", len(wanted))
        outcomes = download(wanted, self._folder, DownloadLimits())
        for link, outcome in zip(wanted, outcomes, strict=True):
            if outcome.failure:
                file, retry = link.path(self._folder).name, "yes" if outcome.temporary else "no"
                cells = hide_secrets(link.url), outcome.failure, retry, file
                rows[file] = dict(zip(_FAILURE_COLUMNS, cells, strict=True))
            progress.advance(1)
        progress.close(finished=True)
        write_table(pd.DataFrame(rows.values(), columns=_FAILURE_COLUMNS), self._failures)


@dataclass(frozen=True)
class Budget:
    """The `count` pictures of a pool that a mentor sees. The choice is kept in the work `folder`.

    It takes no seed, so that a run with another one reuses the mentor's boxes.
    """

    count: int
    folder: Path

    def expected(self, pictures: Sequence[Picture]) -> list[Picture]:
        """Return about what `choose` will, for a plan: its last choice, and others to fill up."""
        last = set(json.loads(self._record.read_bytes())) if self._record.exists() else set()
        chosen = set(evenly([p for p in pictures if fingerprint(p.place) in last], self.count))
        chosen.update(evenly([p for p in pictures if p not in chosen], self.count - len(chosen)))
        return [picture for picture in pictures if picture in chosen]

    def choose(self, pictures: Sequence[Picture]) -> list[Picture]:
        """Return the most useful, in their order."""
        chosen = most_useful(pictures, self.count, self.folder / "signatures")
        if len(chosen) < len(pictures):
            with atomic_write(self._record) as draft:
                draft.write_text(json.dumps([fingerprint(picture.place) for picture in chosen]))
        return chosen

    @property
    def _record(self) -> Path:
        return self.folder / "mentor-images.json"


def evenly(pictures: Sequence[Picture], count: int) -> list[Picture]:
    """Return `count` of the pictures at even steps, or all if there are no more."""
    count = min(count, len(pictures))
    return [pictures[(2 * n + 1) * len(pictures) // (2 * count)] for n in range(count)]


def weakly_labelled(pool: Sequence[Picture], name: str) -> list[Picture]:
    """Return the pictures in which to look for a class.

    Where dkt has downloaded searches and some of them name the class, the others are left out.
    """
    queries = {folder: _query_of(folder) for folder in set(map(_folder_of, pool))}
    pattern = re.compile(rf"\b{re.escape(_words(name))}(e?s)?\b")
    matching = {query for query in queries.values() if query and pattern.search(_words(query))}
    others = set(queries.values()) - matching - {""}
    if not (matching and others):
        return list(pool)
    logger.info(
        "%r is sought in the downloads for %s, and not in those for %s.",
        *(name, some(sorted(matching)), some(sorted(others))),
    )
    return [picture for picture in pool if queries[_folder_of(picture)] not in others]


def _without_outputs(pictures: list[Picture], inputs: Sequence[Location]) -> list[Picture]:
    """Leave out the drawings and exports that dkt has put inside an input, unless that is all."""
    roots = {Path(absolute(place)) for place in inputs if not is_url(os.fspath(place))}
    paths = {Path(folder) for folder in set(map(_folder_of, pictures)) if not is_url(folder)}
    folders = {above for path in paths for above in (path, *path.parents)}
    inside = (folder for folder in folders if not roots.isdisjoint((folder, *folder.parents)))
    outputs = (
        record.with_name(record.name[1:].removesuffix(".dkt"))
        for folder in inside
        for record in folder.glob(".*.dkt")
    )
    named = roots | {above for root in roots for above in root.parents}
    written = {str(file) for out in outputs if out not in named for file in written_files(out)}
    own = [picture for picture in pictures if picture.source not in written]
    if own:
        leave_out(sorted(written & {p.source for p in pictures}), "drawn or exported by dkt")
    return own or pictures


def _is_url_list(place: Location) -> bool:
    return Path(place).suffix.lower() in LIST_SUFFIXES


def _folder_of(picture: Picture) -> str:
    return picture.source.rpartition("/")[0]


def _query_of(folder: str) -> str:
    marker = Path(folder, _QUERY)
    return marker.read_text(encoding="utf-8") if marker.is_file() else ""


def _words(text: str) -> str:
    return re.sub(r"[\W_]+", " ", fold(text)).strip()
