"""Finding the photos and clips that labels name, though they were moved or have namesakes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from dkt.core.errors import InputError
from dkt.core.text import fold, some
from dkt.io.annotations.records import Names, base_name, folder_of, stem_of
from dkt.io.images import is_image
from dkt.io.paths import absolute, is_file, is_folder, is_url, list_files, list_folder
from dkt.io.pictures import Picture, as_frames, is_clip, list_frames, without_suffix
from dkt.io.remote import is_remote

_IMAGE_FOLDERS = (
    *("jpegimages", "images", "img1", "imgs", "img", "frames", "videos", "media"),
    *("image_2", "image_02", "sequences"),
)
_ROLE_FOLDERS = {*_IMAGE_FOLDERS, "labels", "annotations", "label_2", "label_02", "", ".", ".."}
_MASK_FOLDERS = ("SegmentationClass", "SegmentationObject")  # VOC's masks have the photos' names.
_TELLING_FOLDERS = 4  # Those further up a path say where a set was kept, not which photo is meant.
_EXPORTED_FRAME = re.compile(r"frame_(\d{6})")


class Found(NamedTuple):
    """A photo or clip that labels refer to."""

    source: str
    name: str
    agreement: tuple[int, bool, int]
    """Higher for a more trusted name, then for its own extension, then for more of its path."""


class Media:
    """The photos and clips in `images`, or else near the `labels` that were found in `named`.

    Both may have been moved or renamed since. Pictures that are not near are sought `among` others.
    Only a file that `is_own`, written by dkt's review, may lead into an object store by itself.
    """

    def __init__(
        self,
        labels: str,
        named: str,
        images: str | None = None,
        among: Sequence[Picture] = (),
        *,
        is_own: bool = False,
    ) -> None:
        self._is_own = is_own
        self._labels, self._images, self._among = labels, images, among
        self._named_folder = next(filter(is_folder, [images] if images else [named, labels]), None)
        place = images or labels
        self.home = place if is_folder(place) else folder_of(place)

    def find(self, names: Names, *, clip: bool = False) -> Found | None:
        """Return the photo or `clip` whose path ends most like one of `names`, tried in order."""
        names = tuple(name.replace("\\", "/") for name in names)
        for place, name in enumerate(names):
            if is_url(name):
                path = name.partition("?")[0]
            else:
                path = name if name.startswith("/") else f"{self.home}/{name}"
                path = path if is_url(path) and not is_remote(path) else absolute(path)
            exists = is_file if is_url(path) else os.path.isfile
            if self._may_use(path) and exists(path) and (is_clip if clip else is_image)(path):
                relative = next((n for n in names if path.endswith(f"/{n}")), base_name(path))
                return Found(path, relative, (-place, True, _TELLING_FOLDERS + 1))
            name = without_host(name)
            if candidates := self._candidates(name, path, clip):
                source = self._best(candidates, name)
                own = without_suffix(name) == name or fold(source[-4:]) == fold(name[-4:])
                agreement = -place, own, _shared_ending(_parts(name), self._parts[source])
                return Found(source, self._files[source][1], agreement)
        return None

    def photos(self, wanted: Iterable[Names]) -> dict[Names, Picture]:
        """Return the photos that are found, for all the names in one set of labels."""
        finds = {names: found for names in dict.fromkeys(wanted) if (found := self.find(names))}
        return _without_strays(finds, self._labels)

    def frames(self, names: Names, *, alone: bool) -> dict[int, Picture] | None:
        """Return the frames of a clip, or the photos of a folder that stands for one, by number.

        Labels of one clip `alone` need not name it, if they were plainly put with it.
        """
        if found := self.find(names, clip=True):
            return dict(enumerate(list_frames(found.source, found.name)))
        namesakes = self._folders_named.get(fold(base_name(names[0])), [])
        own = namesakes if len(namesakes) == 1 and namesakes != [self.home] else []
        for folder in *(f"{name}/img1" for name in names), *own:
            if photos := self.photos_in(folder):
                return _numbered(photos)
        if not (alone and self._files):
            return None
        named = self._images or self._named_folder
        clips = [source for source in self._files if is_clip(source)]
        if len(clips) == 1 and (named or fold(stem_of(self._labels)) == "gt"):
            return dict(enumerate(list_frames(clips[0], self._files[clips[0]][1])))
        if not clips and (named or all(_EXPORTED_FRAME.match(stem_of(s)) for s in self._files)):
            return _numbered([Picture(s, None, name) for s, (_, name) in self._files.items()])
        return None

    def photos_in(self, folder: str) -> list[Picture]:
        """Return the photos that lie directly in a folder."""
        sources = self._folders.get(folder, [])
        return [Picture(s, None, self._files[s][1]) for s in sources if not is_clip(s)]

    def stand_in(self, names: Names) -> Picture:
        """Return a photo or clip that is not there, under the name that its labels give it."""
        name = without_host(names[0].replace("\\", "/").removeprefix(f"{self.home}/"))
        if name.startswith("/"):
            return Picture(name, None, base_name(name))
        return Picture(f"{self.home}/{name}", None, name)

    def _may_use(self, path: str) -> bool:
        """Labels never send dkt to another host, nor away from pictures that the user named."""
        if self._images:
            return f"{path}/".startswith(f"{self._images}/")
        is_near = not is_url(path) or path.startswith(f"{self.home}/")
        return is_near or (self._is_own and is_remote(path))

    def _candidates(self, name: str, path: str, clip: bool) -> list[str]:
        """Return the namesakes that lie in each folder of `name` that is here."""
        if not (self._files and (parts := _parts(name))):
            return []
        if mirrored := self._index.get((clip, *_parts(path))):
            return mirrored
        folders = [f for f in parts[-_TELLING_FOLDERS - 1 : -1] if f in self._folder_names]
        fewest = min(
            (self._index.get((clip, f, None, parts[-1]), []) for f in [*folders, None]), key=len
        )
        return [source for source in fewest if set(folders) <= set(self._parts[source][:-1])]

    def _best(self, candidates: list[str], name: str) -> str:
        if len(candidates) == 1:
            return candidates[0]
        parts, hints = _parts(name), {*fold(f"{name}/{self._labels}").split("/")}
        hints.update(_parts(self._labels))
        merits = {
            source: (
                _shared_ending(parts, self._parts[source]),
                -self._files[source][0],
                len(hints.intersection(fold(folder_of(source)).split("/"))),
                base_name(source) == base_name(name),
            )
            for source in candidates
        }
        top = max(merits.values())
        best = [source for source in candidates if merits[source] == top]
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
        listings = [] if self._images else [(self.home, [*filter(is_file, list_folder(self.home))])]
        listings += [(folder, list(list_files(folder))) for folder in self._likely_folders()]
        files: dict[str, tuple[int, str]] = {}
        for rank, (folder, paths) in enumerate(listings):
            for path in sorted(paths):
                wanted = path not in files and base_name(folder_of(path)) not in _MASK_FOLDERS
                if wanted and (is_clip(path) or is_image(path)):
                    files[path] = rank, path[len(folder) + 1 :]
        others = {p.source: p.name for p in self._among if p.source not in files}
        return files | {s: (len(listings), name) for s, name in others.items() if is_file(s)}

    def _likely_folders(self) -> list[str]:
        """Folders with customary names in, beside and above `home`, the nearest first."""
        if self._images:
            return [self._images]
        stem = stem_of(self._labels)  # instances_val2017.json goes with val2017.
        customary = (fold(f"{stem}_images"), fold(stem.rpartition("_")[2]), *_IMAGE_FOLDERS)
        for place in self.home, folder_of(self.home), folder_of(folder_of(self.home)):
            inside = {fold(base_name(path)): path for path in list_folder(place)}
            if place != self.home or not place:
                inside.pop("media", None)  # Further up, that is where systems mount their disks.
            if nearest := [inside[n] for n in customary if n in inside and is_folder(inside[n])]:
                break
        if self._named_folder is None:
            return nearest
        # What lies in the folder that the user named goes before anything outside it.
        folders = [*nearest, self._named_folder]
        return sorted(folders, key=lambda folder: not folder.startswith(str(self._named_folder)))

    @cached_property
    def _parts(self) -> dict[str, Names]:
        return {source: _parts(source) for source in self._files}

    @cached_property
    def _index(self) -> dict[tuple[object, ...], list[str]]:
        """The files by their whole path, by name and any one folder, and by name alone."""
        index: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for source, parts in self._parts.items():
            clip = is_clip(source)
            index[clip, *parts].append(source)
            for folder in {*parts[:-1], None}:
                index[clip, folder, None, parts[-1]].append(source)
        return index

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        folders = defaultdict(list)
        for source in self._files:
            folders[folder_of(source)].append(source)
        return folders

    @cached_property
    def _folders_named(self) -> dict[str, list[str]]:
        named = defaultdict(list)
        for folder in self._folders:
            named[fold(base_name(folder))].append(folder)
        return named

    @cached_property
    def _folder_names(self) -> set[str]:
        return {part for folder in self._folders for part in _parts(f"{folder}/_")[:-1]}


def _parts(path: str) -> Names:
    """A path's folders, less those that part pictures from labels, and its stem. Case is lost."""
    *folders, stem = fold(without_suffix(path)).replace("\\", "/").split("/")
    return (*(part for part in folders if part not in _ROLE_FOLDERS), stem) if stem else ()


def _shared_ending(name: Names, source: Names) -> int:
    """Return how many of the last parts of two paths agree. All of `name` counts the most."""
    pairs = zip(name[::-1][: _TELLING_FOLDERS + 1], source[::-1], strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), _TELLING_FOLDERS + 1)


def without_host(name: str) -> str:
    """Return the path of a URL, whose other parts may hold a password or a token."""
    return unquote(re.sub(r"^.*?://[^/]*/?|[?#].*", "", name)) if is_url(name) else name


def _numbered(photos: Sequence[Picture]) -> dict[int, Picture]:
    """Number photos as frames. Those that CVAT cut from a clip say theirs, from 0."""
    named = {int(m[1]): p for p in photos if (m := _EXPORTED_FRAME.fullmatch(stem_of(p.source)))}
    return named if len(named) == len(photos) else as_frames(photos)


def _without_strays(finds: dict[Names, Found], where: str) -> dict[Names, Picture]:
    """Keep the labels of a missing a/1.jpg off b/1.jpg, if the labels know b, or that photo."""
    known = {part for names in finds for part in _parts(names[0])[-_TELLING_FOLDERS - 1 : -1]}
    claims: dict[str, list[Names]] = defaultdict(list)
    for names, found in finds.items():
        place, _, shared = found.agreement
        theirs = _parts(found.source)[-shared - 1 : -shared] if shared <= _TELLING_FOLDERS else ()
        if not (theirs and theirs[0] in known and theirs[0] not in _parts(names[-place])):
            claims[found.source].append(names)
    owned: dict[Names, Picture] = {}
    for source, rivals in claims.items():
        top = max(finds[names].agreement for names in rivals)
        best = [names for names in rivals if finds[names].agreement == top]
        if top[2] <= _TELLING_FOLDERS and len({_parts(names[0]) for names in best}) > 1:
            raise InputError(
                f"{where}: {some(without_host(names[0]) for names in best)} could each be "
                f"{source}. Put the pictures back in their folders."
            )
        owned |= dict.fromkeys(best, Picture(source, None, finds[best[-1]].name))
    return owned
