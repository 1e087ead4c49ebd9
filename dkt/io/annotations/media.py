"""Finding the photos and clips that labels refer to, after both have been moved or renamed."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from dkt.errors import InputError
from dkt.io.annotations.records import base_name, folder_of, stem_of
from dkt.io.images import is_clutter, is_image, is_url, list_files
from dkt.io.pictures import (
    Picture,
    absolute,
    is_clip,
    is_file,
    is_folder,
    list_folder,
    list_frames,
    natural_order,
    without_suffix,
)
from dkt.io.text import fold, some

_IMAGE_FOLDERS = ("jpegimages", "images", "img1", "imgs", "img", "frames", "videos")
_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")  # VOC's masks have the photos' names.


class Found(NamedTuple):
    """A photo or clip, and how many parts of its path agree with what the labels call it."""

    source: str
    name: str
    agreement: int = 0


class Media:
    """The photos and clips in `images`, if the user named that, or else near the `labels`."""

    def __init__(self, labels: str, images: str | None = None) -> None:
        self._labels, self._images = labels, images
        place = images or labels
        self._named_folder = is_folder(place)
        self.home = place if self._named_folder else folder_of(place)

    def find(self, names: Sequence[str]) -> Found | None:
        """Return the file whose path ends most like one of `names`, which are tried in order."""
        for given in names:
            name = given.replace("\\", "/")
            rooted = name.startswith("/") or is_url(name)
            path = absolute(name if rooted else f"{self.home}/{name}")
            parts = _parts(name)
            if self._may_use(path) and is_file(path) and (is_clip(path) or is_image(path)):
                inside = path.removeprefix(f"{self.home}/")
                return Found(path, base_name(path) if inside == path else inside, len(parts))
            for start in range(len(parts)):
                if candidates := self._endings.get(parts[start:]):
                    source = self._best(candidates, name)
                    return Found(source, self._files[source][1], len(parts) - start)
        return None

    def frames(self, names: Sequence[str], *, alone: bool) -> list[Picture] | None:
        """Return the frames of a clip, or the photos of a folder that stands for one.

        Labels of one clip `alone` need not name it, if there is no other.
        """
        if (found := self.find(names)) and is_clip(found.source):
            return list_frames(found.source, found.name)
        for name in names:
            if photos := self.photos_in(name):
                return photos
        clips = [source for source in self._files if is_clip(source)]
        if alone and len(clips) == 1:
            return list_frames(clips[0], self._files[clips[0]][1])
        if alone and self._images and not clips:
            return self._in_order(list(self._files)) or None
        return None

    def photos_in(self, folder: str) -> list[Picture]:
        """Return the photos that lie directly in a folder, in the order of their numbers."""
        return self._in_order(self._folders.get(folder, []))

    def _in_order(self, sources: Sequence[str]) -> list[Picture]:
        photos = [Picture(s, None, self._files[s][1]) for s in sources if not is_clip(s)]
        return sorted(photos, key=lambda photo: natural_order(photo.name))

    def _may_use(self, path: str) -> bool:
        """Labels never send dkt to another host, nor away from pictures that the user named."""
        if self._images:
            return f"{path}/".startswith(f"{self._images}/")
        return not is_url(path) or path.startswith(f"{self.home}/")

    def _best(self, candidates: list[str], name: str) -> str:
        hints = {*_parts(name), *_parts(self._labels)}

        def merit(source: str) -> tuple[int, int, bool]:
            same_name = base_name(source) == base_name(name)
            return -self._files[source][0], len(hints.intersection(_parts(source))), same_name

        top = max(map(merit, candidates))
        best = [source for source in candidates if merit(source) == top]
        if len({folder_of(source) for source in best}) > 1:
            raise InputError(
                f"{self._labels}: {name} could be any of {some(best)}. "
                "Give its folder in the labels, or name the folder of the images."
            )
        return best[0]

    @cached_property
    def _files(self) -> dict[str, tuple[int, str]]:
        """Each photo and clip, with the rank of the folder it was found in and its name there."""
        if self._images and not self._named_folder:
            return {self._images: (0, base_name(self._images))}
        listings = [] if self._images else [(self.home, list_folder(self.home))]
        listings += [(folder, list(list_files(folder))) for folder in self._likely_folders()]
        files: dict[str, tuple[int, str]] = {}
        for rank, (folder, paths) in enumerate(listings):
            for path in sorted(paths):
                name = path[len(folder) + 1 :]
                wanted = not (is_clutter(name) or base_name(folder_of(path)) in _MASK_FOLDERS)
                if wanted and path not in files and (is_clip(path) or is_image(path)):
                    files[path] = rank, name
        return files

    def _likely_folders(self) -> list[str]:
        """Folders with customary names in, beside and above `home`, the nearest first."""
        if self._images:
            return [self._images]
        stem = stem_of(self._labels)  # instances_val2017.json goes with val2017.
        customary = (fold(f"{stem}_images"), fold(stem.rpartition("_")[2]), *_IMAGE_FOLDERS)
        folders = []
        for place in self.home, folder_of(self.home), folder_of(folder_of(self.home)):
            inside = {fold(base_name(path)): path for path in list_folder(place)}
            folders += [inside[n] for n in customary if n in inside and is_folder(inside[n])]
            if place == self.home and self._named_folder:
                folders.append(place)
            if set(folders) - {self.home}:
                break
        return folders

    @cached_property
    def _endings(self) -> dict[tuple[str, ...], list[str]]:
        endings = defaultdict(list)
        for source in self._files:
            parts = _parts(source)
            for start in range(len(parts)):
                endings[parts[start:]].append(source)
        return endings

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for source in self._files:
            folders[folder_of(source)].append(source)
        return folders


def _parts(path: str) -> tuple[str, ...]:
    """The last few parts of a path, without case or extension."""
    parts = fold(without_suffix(path)).split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))[-5:]
